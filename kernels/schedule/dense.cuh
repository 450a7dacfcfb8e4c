// The schedule of a dense product, batched or not. It reads no memory, so it may run ahead of the prior kernel.
#pragma once
#include "params/product.cuh"
#include "schedule/tile.cuh"

// All of K, or in a split this rank's share of its blocks.
DEVICE KRun share_of_k(const Tiling& t, int rank, int block_elements) {
    const int split = t.is_split() ? rank : 0, first = split * t.split_blocks + smaller(split, t.longer_splits);
    return {first * block_elements,
            smaller((first + t.split_blocks + (split < t.longer_splits)) * block_elements, t.k)};
}

// Calls visit(tile) for each of the worker's tiles. Raster groups keep blocks that run together on the same
// operands in L2.
template <int ROWS, int COLUMNS, class Visit>
DEVICE void for_each_dense_tile(const Tiling& t, Worker worker, Visit visit) {
    Tile tile = {};
    tile.share = t.cluster_rows > 1 ? WEIGHTS : t.cluster_columns > 1 ? TOKENS : NOTHING;
    for (u32 index = worker.cluster; index < t.work && worker.takes_another(); index += worker.clusters) {
        u32 rest = index;
        tile.batch = tile.group = t.per_batch.take_from(rest);
        const u32 raster_group = t.per_raster_group.take_from(rest);
        const Divisor height = raster_group < t.full_raster_groups ? t.raster_height : t.last_raster_height;
        const u32 step = height.take_from(rest), column = raster_group % 2 ? t.last_column - step : step;
        const u32 row = raster_group * t.raster_height.value + rest;
        tile.m0 = (row * t.cluster_rows + (t.cluster_rows > 1 ? worker.rank : 0)) * ROWS;
        tile.n0 = (column * t.cluster_columns + (t.cluster_columns > 1 ? worker.rank : 0)) * COLUMNS;
        tile.rows = tile.m0 < t.m ? smaller(t.m - tile.m0, ROWS) : 0;
        visit(tile);
    }
}
