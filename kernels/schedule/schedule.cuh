// Picks a product's schedule. The main loops see only tiles and runs of K.
#pragma once
#include "formats/operands.cuh"
#include "schedule/dense.cuh"
#include "schedule/grouped.cuh"

// Groups along K are the batches of a dense product, each with a run of K of its own. It may only move forward.
template <class Format>
struct KGroupRuns {
    SegmentReader reader;
    Segment mine = {};

    DEVICE KRun of(int group) {
        if constexpr (Format::SCALED) {
            const int word = ((const int*)reader.groups.layout)[2 * group + lane_index() % 2] * BLOCK_K;
            const int begin = warp_broadcast(word, 0);
            return {begin, begin + warp_broadcast(word, 1)};
        }
#pragma unroll 1
        while (reader.position <= group) mine = reader.next_ranges();
        return {warp_broadcast(mine.begin, group % 32), warp_broadcast(mine.begin + mine.rows, group % 32)};
    }
};

template <class Format>
DEVICE bool has_k_groups(const Params& params) {
    return Format::GROUPS_ALONG_K && params.k_groups.kind != UNGROUPED;
}

// Each batch of the output is then one partial sum.
template <class Format>
DEVICE bool sums_batches(const Params& params) {
    return Format::GROUPS_ALONG_K && !Format::SCALED && params.tiling.summed_blocks;
}

// Calls visit(tile, run) for each of the worker's tiles. A layout is read only after the kernel that wrote it has
// ended. The includer supplies wait_for_prior_kernel, see_earlier_writes and finish_async_copies.
template <class Format, int SLAB, int SLABS, int COLUMNS, class Visit>
DEVICE void for_each_tile(const Params& params, Worker worker, Visit visit) {
    constexpr int BLOCK = K_BLOCK_ELEMENTS<Format>;
    const Tiling& t = params.tiling;
    if (VARIANT == GROUPED || params.groups.kind != UNGROUPED) {
        params.groups.written_early ? see_earlier_writes() : wait_for_prior_kernel();
        GroupedSchedule<SLAB, SLABS, COLUMNS>{t, params.groups, worker}.for_each_tile(
            [&](const Tile& tile) { visit(tile, share_of_k(rematerialized(params).tiling, worker.rank, BLOCK)); });
        return finish_async_copies();
    }
    if (has_k_groups<Format>(params)) wait_for_prior_kernel();
    KGroupRuns<Format> k_groups{{params.k_groups, t.k}};
    for_each_dense_tile<SLAB * SLABS, COLUMNS>(t, worker, [&](const Tile& tile) {
        const int first = tile.batch * t.k_blocks;
        visit(tile, has_k_groups<Format>(params) ? k_groups.of(tile.batch)
                    : sums_batches<Format>(params)
                        ? KRun{first * BLOCK, smaller(first + t.k_blocks, t.summed_blocks) * BLOCK}
                        : share_of_k(t, worker.rank, BLOCK));
    });
    if (has_k_groups<Format>(params)) finish_async_copies();
}
