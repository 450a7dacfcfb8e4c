// Writes E2M1 codes as E4M3, which holds them all. `work` counts runs of 16, for which the output's rows have room.
#pragma once
#include "formats/fp4.cuh"
#include "params/cast.cuh"
#include "ptx/thread.cuh"

DEVICE void widen_fp4(const Cast& cast) {
    const Fp4Tables tables = Fp4Tables::lowered_by(FOLDED_TOP);
    wait_for_prior_kernel();
    for (u32 index = blockIdx.x * AUXILIARY_THREADS + threadIdx.x; index < cast.work;
         index += gridDim.x * AUXILIARY_THREADS) {
        u32 run = index, row = cast.per_row.take_from(run);
        const int batch = cast.per_batch.take_from(row), bytes = cast.columns / 2 - 8 * run;
        const u8* from = (const u8*)cast.data.row(batch, row) + 8 * run;
        uint2 codes = {};
        if (bytes >= 8 && u64(from) % 8 == 0) {
            codes = *(const uint2*)from;
        } else {
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if (i < bytes) (i < 4 ? codes.x : codes.y) |= from[i] << i % 4 * 8;
        }
        uint4 widened;
        tables.expand(codes.x, widened.x, widened.y), tables.expand(codes.y, widened.z, widened.w);
        ((uint4*)cast.values.row(batch, row))[run] = widened;
    }
}
