// Zeroes the dead rows above and below a grouped tile, in its columns. One warp does it.
#pragma once
#include "params.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"
#include "schedule/tile.cuh"

template <class Bits, int UNROLL>
DEVICE void zero_column(char* to, i64 stride, int rows) {
#pragma unroll UNROLL
    for (int row = 0; row < rows; ++row, to += stride) {
        pin(to);  // adding, since a multiply would hold up the tensor core
        __stcs((Bits*)to, Bits{});
    }
}

template <int COLUMNS>
DEVICE void zero_rows(const Params& params, int first_row, int rows, int n0) {
    const View& d = params.epilogue.d;
    const int per_lane = params.epilogue.plain ? 8 : 1, end = smaller(n0 + COLUMNS, params.tiling.n);
#pragma unroll 1
    for (int column = n0 + lane_index() * per_lane; column < end; column += 32 * per_lane) {
        char* to = d.row(0, first_row) + column * d.column_stride;
        if (params.epilogue.plain)
            zero_column<uint4, 4>(to, d.row_stride, rows);
        else if (d.dtype == FP32)
            zero_column<u32, 1>(to, d.row_stride, rows);
        else
            zero_column<u16, 1>(to, d.row_stride, rows);
    }
    __syncwarp();
}

template <int COLUMNS>
DEVICE void zero_padding(const Params& params, const Tile& tile) {
    if (tile.zero_before > 0) zero_rows<COLUMNS>(params, tile.m0 - tile.zero_before, tile.zero_before, tile.n0);
    if (tile.zero_after > 0) zero_rows<COLUMNS>(params, tile.m0 + tile.rows, tile.zero_after, tile.n0);
}
