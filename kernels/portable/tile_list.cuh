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
    KRun own_run = {};
    int count = 0;

    // It starts with the piece of work that has this number.
    DEVICE TileList(const Params& params, int first) {
        for_each_tile<Format, Shape::ROWS, 1, Shape::COLUMNS>(params, {first, int(gridDim.x), 0, MOST},
                                                              [&](const Tile& tile, KRun run) {
                                                                  if (lane_index() == count++)
                                                                      own = tile, own_run = run;
                                                              });
    }

    // Only where it lies in the output.
    DEVICE Tile place(int index) const {
        const auto of = [&](int field) { return warp_broadcast(field, index); };
        return {of(own.batch), of(own.group), of(own.m0), of(own.n0), of(own.rows)};
    }

    DEVICE KRun run_of_k(const Params& params, int index) const {
        // These kernels have no clusters to split K in, which spares most formats the registers.
        if (!has_k_groups<Format>(params) && !sums_batches<Format>(params))
            return {0, params.tiling.k_blocks ? params.tiling.k : 0};
        return {warp_broadcast(own_run.begin, index), warp_broadcast(own_run.end, index)};
    }
};

// The stages are idle while a schedule is read.
DEVICE u32 unread_shared_word() { return shared_base(); }
