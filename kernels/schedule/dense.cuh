// The schedule of a dense product, batched or not. It reads no memory, so it may run ahead of the prior kernel.
#pragma once
#include "params.cuh"
#include "schedule/tile.cuh"

// Calls visit(tile) for each of the worker's tiles. Bands of rows keep blocks that run together on the same
// operands in L2.
template <int ROWS, int COLUMNS, class Visit>
DEVICE void for_each_dense_tile(const Tiling& t, Worker worker, Visit visit) {
    const u32 per_batch = t.grid_rows * t.grid_columns, per_band = t.band * t.grid_columns;
    const u32 split = t.splits > 1 ? worker.rank : 0;
    Tile tile;
    tile.k_begin = t.k_blocks * split / t.splits;
    tile.k_blocks = t.k_blocks * (split + 1) / t.splits - tile.k_begin;
    for (u32 index = worker.cluster; index < per_batch * t.batches; index += worker.clusters) {
        const u32 in_batch = index % per_batch, in_band = in_batch % per_band;
        const u32 top = in_batch / per_band * t.band, height = smaller(t.band, t.grid_rows - top);
        tile.batch = tile.group = index / per_batch;
        tile.m0 = ((top + in_band % height) * t.cluster_rows + (t.cluster_rows > 1 ? worker.rank : 0)) * ROWS;
        tile.n0 = (in_band / height * t.cluster_columns + (t.cluster_columns > 1 ? worker.rank : 0)) * COLUMNS;
        tile.rows = tile.m0 < t.m && tile.n0 < t.n ? smaller(t.m - tile.m0, ROWS) : 0;
        visit(tile);
    }
}
