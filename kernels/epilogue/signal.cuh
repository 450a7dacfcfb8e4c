// Tells other kernels which rows of a masked product are in memory.
#pragma once
#include "params/product.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"
#include "schedule/tile.cuh"

// Each of the four warps that stored 64 rows of the tile calls this. Their shares add up to the live columns.
template <int COLUMNS>
DEVICE void signal_stored(const Params& params, const Tile& tile, int warp) {
    const int share = (clamped(params.tiling.n - tile.n0, COLUMNS) + warp % 4) / 4;
    __syncwarp();
    if (lane_index() == 0 && share > 0)
        add_and_release(
            (int*)params.epilogue.signal + i64(tile.batch) * ((params.tiling.m + 63) / 64) + tile.m0 / 64 + warp / 4,
            share);
    __syncwarp();
}
