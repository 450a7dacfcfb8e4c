// A block's next 32 tiles, one in each lane. Loads and math can then walk them at their own pace, and the schedule
// holds no registers meanwhile. Each warp works the list out for itself.
#pragma once
#include "ptx/warm.cuh"
#include "ptx/warp.cuh"
#include "schedule/schedule.cuh"

template <class Shape>
struct TileList {
    using Format = typename Shape::Format;
    static constexpr int MOST = 32;
    Tile own = {};
    int count = 0;

    // It starts with the piece of work that has this number.
    DEVICE TileList(const Params& params, int first) {
        for_each_tile<Format, Shape::ROWS, 1, Shape::COLUMNS>(params, {first, int(gridDim.x), 0, MOST},
                                                              [&](const Tile& tile) {
                                                                  if (lane_index() == count++) own = tile;
                                                              });
    }

    // Only where it lies in the output.
    DEVICE Tile place(int index) const {
        const auto of = [&](int field) { return warp_broadcast(field, index); };
        return {of(own.batch), of(own.group), of(own.m0), of(own.n0), of(own.rows)};
    }

    // The tile's run of K, in elements. In a sum over batches, each batch takes whole blocks of it.
    DEVICE int2 run_of_k(const Params& params, int index) const {
        const bool has_groups = Format::GROUPS_ALONG_K && params.k_groups.kind != UNGROUPED;
        if (!has_groups && !sums_batches(params)) return {0, params.tiling.k_blocks ? params.tiling.k : 0};
        const int begin = has_groups && !Format::SCALED ? own.group : own.k_begin * Shape::BLOCK;
        return {warp_broadcast(begin, index),
                warp_broadcast(begin + own.k_blocks * Shape::BLOCK - own.k_shortfall, index)};
    }

    static DEVICE bool sums_batches(const Params& params) {
        return Format::GROUPS_ALONG_K && !Format::SCALED && params.tiling.summed_blocks;
    }
};

// The stages are idle while a schedule is read.
DEVICE u32 unread_shared_word() { return shared_base(); }
