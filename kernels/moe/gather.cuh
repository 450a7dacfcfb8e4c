// Copies each row's token, with its scales as FP32, for a first product that cannot gather them itself. A token that
// does not exist gives zeros.
#pragma once
#include "formats/indices.cuh"
#include "formats/scales.cuh"
#include "params/moe.cuh"
#include "ptx/thread.cuh"

template <class Bits>
DEVICE void copy_row(const char* from, i64 stride, char* to, int count) {
    constexpr int AT_ONCE = 4;
#pragma unroll 1
    for (int first = lane_index(); first < count; first += 32 * AT_ONCE) {
        Bits pieces[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (from && first + 32 * i < count) pieces[i] = *(const Bits*)(from + (first + 32 * i) * stride);
        // As a stream, so that the tokens stay in L2 for their other rows.
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (first + 32 * i < count) __stcs((Bits*)to + first + 32 * i, pieces[i]);
    }
}

// A warp takes a row.
DEVICE void gather(const Gather& params) {
    constexpr int WARPS = AUXILIARY_THREADS / 32;
    const View& data = params.data;
    wait_for_prior_kernel();
    for (u32 row = blockIdx.x * WARPS + warp_index(); row < params.rows; row += gridDim.x * WARPS) {
        const u32 token = load_index(params.sources, 0, row);
        const char* from = token < params.tokens ? data.row(0, token) : nullptr;
        char* to = params.data_to.row(0, row);
        if (params.vector)
            copy_row<uint4>(from, sizeof(uint4), to, params.columns / (data.dtype == E4M3 ? 16 : 8));
        else if (data.dtype == E4M3)
            copy_row<u8>(from, data.column_stride, to, params.columns);
        else
            copy_row<u16>(from, data.column_stride, to, params.columns);
#pragma unroll 1
        for (int i = lane_index(); i < params.scale_columns; i += 32)
            *(float*)(params.scales_to.row(0, row) + i * params.scales_to.column_stride) =
                token < params.tokens ? load_scale(params.scales, 0, token, i) : 0;
    }
}
