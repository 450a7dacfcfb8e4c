// Codes times scales, for any block size and any strides. `work` counts runs of four values, which go down the rows
// first if those are near.
#pragma once
#include "formats/quad.cuh"
#include "quantize/formats.cuh"

DEVICE void dequantize(const Cast& cast) {
    wait_for_prior_kernel();
    for (u32 index = blockIdx.x * AUXILIARY_THREADS + threadIdx.x; index < cast.work;
         index += gridDim.x * AUXILIARY_THREADS) {
        u32 inner = index, outer = cast.per_row.take_from(inner);
        const int batch = cast.per_batch.take_from(outer), row = cast.rows_are_near ? inner : outer;
        const int first = 4 * (cast.rows_are_near ? outer : inner);
        const u8* codes = (const u8*)cast.data.row(batch, row);
        float values[4], scale;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int column = smaller(first + i, cast.columns - 1);
            const float value = cast.data.dtype == E2M1
                                    ? widen_e2m1(codes[column / 2] >> column % 2 * 4)
                                    : widen_fp16(e4m3_pair_to_fp16(codes[column * cast.data.column_stride]));
            if (i == 0 || cast.block_columns.value % 4)
                scale =
                    load_scale(cast.scales, batch, cast.block_rows.quotient(row), cast.block_columns.quotient(column));
            values[i] = value * scale;
        }
        const QuadPlace at = {batch, row, first, cast.columns - first};
        if (cast.values.dtype == FP32)
            store_float_quad(cast.values, at, cast.vector, {values[0], values[1], values[2], values[3]});
        else
            store_16bit_quad(cast.values, at, cast.vector, {values[0], values[1], values[2], values[3]});
    }
}
