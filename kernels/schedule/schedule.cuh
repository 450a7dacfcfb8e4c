// Picks a product's schedule. The main loops see only tiles.
#pragma once
#include "format/operands.cuh"
#include "schedule/dense.cuh"
#include "schedule/grouped.cuh"
#include "schedule/k_groups.cuh"

// Groups along K are the batches of a dense product, each with a run of K of its own.
template <class Format>
DEVICE void place_in_k_group(Tile& tile, const Tiling& t, const KGroup& group) {
    tile.k_blocks = group.blocks;
    if constexpr (Format::SCALED) {
        tile.k_begin = group.first_block;
    } else {
        tile.group = group.begin;
        tile.k_shortfall = group.blocks * BLOCK_ELEMENTS<Format> - group.size;
    }
}

// Calls visit(tile) for each of the worker's tiles. A layout is read only after the kernel that wrote it has ended. The
// includer supplies wait_for_prior_kernel, see_earlier_writes and finish_async_copies.
template <class Format, int SLAB, int SLABS, int COLUMNS, class Visit>
DEVICE void for_each_tile(const Params& params, Worker worker, Visit visit) {
    const Tiling& t = params.tiling;
    if (VARIANT == LEAN_GROUPED || params.groups.kind != UNGROUPED) {
        params.groups.settled ? see_earlier_writes() : wait_for_prior_kernel();
        GroupedSchedule<SLAB, SLABS, COLUMNS>{t, params.groups, worker}.for_each_tile(visit);
        return finish_async_copies();
    }
    const bool along_k = Format::GROUPS_ALONG_K && params.k_groups.kind != UNGROUPED;
    if (along_k) wait_for_prior_kernel();
    KGroupCursor<BLOCK_ELEMENTS<Format>> cursor{{params.k_groups, t.k}, t.k_blocks};
    for_each_dense_tile<SLAB * SLABS, COLUMNS>(t, worker, [&](Tile tile) {
        if (along_k) place_in_k_group<Format>(tile, t, cursor.of_group(tile.batch));
        // In a sum over batches, K runs on through them all, and a batch of the output is one partial sum.
        if (!Format::SCALED && t.summed_blocks) {
            tile.k_begin = tile.batch * t.k_blocks;
            tile.k_blocks = smaller(t.k_blocks, t.summed_blocks - tile.k_begin);
        }
        visit(tile);
    });
    if (along_k) finish_async_copies();
}
