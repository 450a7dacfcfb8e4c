// Picks a product's schedule. The main loops see only tiles.
#pragma once
#include "formats/operands.cuh"
#include "schedule/dense.cuh"
#include "schedule/grouped.cuh"

// Groups along K are the batches of a dense product, each with a run of K of its own. It may only move forward.
template <class Format>
struct KGroupPlacer {
    SegmentReader reader;
    Segment mine = {};

    DEVICE void place(Tile& tile) {
        if constexpr (Format::SCALED) {
            const int word = ((const int*)reader.groups.layout)[2 * tile.batch + lane_index() % 2];
            tile.k_begin = warp_broadcast(word, 0), tile.k_blocks = warp_broadcast(word, 1);
        } else {
            constexpr int BLOCK = BLOCK_ELEMENTS<Format>;
#pragma unroll 1
            while (reader.position <= tile.batch) mine = reader.next_ranges();
            const int size = warp_broadcast(mine.rows, tile.batch % 32);
            tile.group = warp_broadcast(mine.begin, tile.batch % 32);
            tile.k_blocks = (size + BLOCK - 1) / BLOCK, tile.k_shortfall = tile.k_blocks * BLOCK - size;
        }
    }
};

// Calls visit(tile) for each of the worker's tiles. A layout is read only after the kernel that wrote it has ended. The
// includer supplies wait_for_prior_kernel, see_earlier_writes and finish_async_copies.
template <class Format, int SLAB, int SLABS, int COLUMNS, class Visit>
DEVICE void for_each_tile(const Params& params, Worker worker, Visit visit) {
    const Tiling& t = params.tiling;
    if (VARIANT == GROUPED || params.groups.kind != UNGROUPED) {
        params.groups.written_early ? see_earlier_writes() : wait_for_prior_kernel();
        GroupedSchedule<SLAB, SLABS, COLUMNS>{t, params.groups, worker}.for_each_tile(visit);
        return finish_async_copies();
    }
    const bool along_k = Format::GROUPS_ALONG_K && params.k_groups.kind != UNGROUPED;
    if (along_k) wait_for_prior_kernel();
    KGroupPlacer<Format> k_groups{{params.k_groups, t.k}};
    for_each_dense_tile<SLAB * SLABS, COLUMNS>(t, worker, [&](Tile tile) {
        if (along_k) k_groups.place(tile);
        // In a sum over batches, K runs on through them all, and a batch of the output is one partial sum.
        if (!Format::SCALED && t.summed_blocks) {
            tile.k_begin = tile.batch * t.k_blocks;
            tile.k_blocks = smaller(t.k_blocks, t.summed_blocks - tile.k_begin);
        }
        visit(tile);
    });
    if (along_k) finish_async_copies();
}
