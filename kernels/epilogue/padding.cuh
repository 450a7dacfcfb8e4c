// Zeroes a grouped product's padding. One warp of each block takes whole rows, apart from the tiles.
#pragma once
#include "ptx/warm.cuh"
#include "ptx/warp.cuh"
#include "schedule/padding.cuh"

template <class Bits, int UNROLL>
DEVICE void zero_row(const View& d, int row, int n, int per_store) {
    char* to = d.row(0, row) + lane_index() * per_store * d.column_stride;
    const i64 step = 32 * per_store * d.column_stride;
#pragma unroll UNROLL
    for (int column = 0; column < n; column += 32 * per_store, to += step) {
        pin(to);  // adding, since a multiply would hold up the tensor core
        if (column + lane_index() * per_store < n) __stcs((Bits*)to, Bits{});
    }
}

DEVICE void zero_padding(const Params& params) {
    const View& d = params.epilogue.d;
    for_each_padding_row(params.groups, params.tiling.m, blockIdx.x, gridDim.x, [&](int row) {
        if (params.epilogue.plain)
            zero_row<uint4, 2>(d, row, params.tiling.n, 8);
        else if (d.dtype == FP32)
            zero_row<u32, 1>(d, row, params.tiling.n, 1);
        else
            zero_row<u16, 1>(d, row, params.tiling.n, 1);
    });
    finish_async_copies();
}
