// Zeroes the dead rows above and below a grouped tile, in its columns. One warp does it.
#pragma once
#include "params.cuh"
#include "ptx/thread.cuh"
#include "schedule/tile.cuh"

template <int COLUMNS>
DEVICE void zero_rows(const Params& params, int first_row, int rows, int n0) {
    const View& d = params.epilogue.d;
    const int per_lane = params.epilogue.plain ? 8 : 1, end = smaller(n0 + COLUMNS, params.tiling.n);
#pragma unroll 1
    for (int column = n0 + lane_index() * per_lane; column < end; column += 32 * per_lane) {
        char* to = d.row(0, first_row) + column * d.column_stride;
#pragma unroll 1
        for (int row = 0; row < rows; ++row, to += d.row_stride) {
            if (params.epilogue.plain)
                *(uint4*)to = {};
            else if (d.dtype == FP32)
                *(u32*)to = 0;
            else
                *(u16*)to = 0;
        }
    }
    __syncwarp();
}

template <int COLUMNS>
DEVICE void zero_padding(const Params& params, const Tile& tile, int before, int after) {
    if (before > 0) zero_rows<COLUMNS>(params, tile.m0 - before, before, tile.n0);
    if (after > 0) zero_rows<COLUMNS>(params, tile.m0 + tile.rows, after, tile.n0);
}
