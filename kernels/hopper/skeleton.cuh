// What the Hopper kernels have in common: a persistent block whose math warps are served by four helper warps, for
// the operands, the scales, the schedule, and the padding that a grouped product zeroes. In a fed kernel, the one for
// the scales and four more are FEEDERS, which run `Math::feed`.
//
// `Math` is a TileShape with SLAB (see GroupedSchedule), MIN_K_BLOCKS, MAY_SHARE (by multicast), MATH_REGISTERS and
// HELPER_REGISTERS (0 to keep the launch's share), Loads, Sum (its ClusterSum) and multiply_tiles.
#pragma once
#include "epilogue/padding.cuh"
#include "hopper/load_operands.cuh"
#include "hopper/load_scales.cuh"
#include "ptx/warm.cuh"
#include "ptx/warp.cuh"
#include "schedule/schedule.cuh"

DEVICE u32 unread_shared_word() { return shared_base() + control::UNREAD; }

template <class Sum>
DEVICE Sum cluster_sum_of(const Params& params) {
    const Tiling& t = params.tiling;
    return {shared_base() + params.staging.scratch_offset, shared_base() + control::MAILBOX_FULL, t.splits,
            t.is_split() ? cluster_rank() : 0, t.split_reciprocal};
}

// A mailbox that lies over the ring is free only once all of its block's warps have finished multiplying.
DEVICE void wait_until_mailboxes_are_free(const Params& params) {
    if (params.staging.scratch_offset != params.staging.ring_offset) return;
    const u32 barrier = shared_base() + control::MAILBOXES_FREE;
    const int lane = lane_index_afresh();
    if (lane < params.tiling.splits) barrier_arrive_in_cluster(in_peer(barrier, lane));
    barrier_wait_for_peers(barrier, 0);
}

// A warp sets up barriers one at a time however many lanes ask, so the math warps share them out.
template <class Math>
DEVICE void init_stage_barriers(const Params& params, int warp) {
#pragma unroll 1
    for (int stage = warp; stage < params.staging.stages; stage += Math::MATH_WARPS) {
        barrier_init(shared_base() + control::STAGE_FULL + 8 * stage, stage_arrivals<Math>(params));
        barrier_init(shared_base() + control::STAGE_EMPTY + 8 * stage, Math::MATH_WARPS * params.tiling.sharing_blocks);
    }
    barrier_init_fence();
}

template <class Math>
DEVICE void init_other_barriers(const Params& params) {
#pragma unroll
    for (int slot = 0; slot < control::QUEUE_SLOTS; ++slot) {
        constexpr int READERS = Math::MATH_WARPS + 1 + (Math::FEEDERS ? Math::FEEDERS : Math::Format::SCALED);
        barrier_init(shared_base() + control::QUEUE_FULL + 8 * slot, 1);
        barrier_init(shared_base() + control::QUEUE_EMPTY + 8 * slot, READERS);
    }
    barrier_arrive(shared_base() + control::QUEUE_FULL);  // the opening barrier delivers the first tile
    if (Math::FEEDERS) barrier_init(shared_base() + control::FEEDING, Math::FEEDERS);
    if constexpr (Math::GATED) {
        Math::Store::init_barriers(params);
    } else if (params.tiling.is_split()) {
        const auto sum = cluster_sum_of<typename Math::Sum>(params);
        barrier_init(shared_base() + control::MAILBOXES_FREE, Math::MATH_WARPS * sum.splits);
        sum.init_barrier();
        barrier_init_fence();
    }
}

// Past this, the barriers are set up and the first tile is known. In a split launch, the caller owes a cluster_wait.
DEVICE void open_block(const Params& params) {
    block_sync();
    if (params.tiling.sharing_blocks > 1) cluster_arrive(), cluster_wait();
    if (params.tiling.is_split()) cluster_arrive();
}

template <class Math>
DEVICE void schedule_tiles(const Params& params) {
    TileQueue queue;
    const auto join = [&] { open_block(params); };
    const Worker worker = {cluster_index(), cluster_count(), cluster_rank()};
    const auto push = [&](Tile tile) {
        if (Math::GATED) take_share_of_k(tile, params.tiling, worker.rank);
        tile.spare_blocks = larger(Math::MIN_K_BLOCKS - tile.k_blocks, 0);
        tile.k_blocks += tile.spare_blocks;
        queue.push(tile, join);
    };
    for_each_tile<typename Math::Format, Math::SLAB, Math::ROWS / Math::SLAB, Math::COLUMNS>(params, worker, push);
    queue.push({}, join);
}

// The first read of each line of them misses the constant cache, which would hold up a short kernel's every step.
DEVICE void warm_parameters(const Params& params) {
    const int line = smaller(64 * lane_index(), sizeof(Params) - 4);
    store_shared(unread_shared_word(), *(const float*)((const char*)&params + line));
}

template <class Math>
DEVICE void run_helper(const Maps& maps, const Params& params, int helper) {
    if constexpr (Math::HELPER_REGISTERS > 0) give_up_registers<Math::HELPER_REGISTERS>();
    if (helper == 0) {
        if (elect_one()) {
            prefetch_map(maps.b.full_box);
            if (Math::TOKENS_BY_TMA) prefetch_map(maps.a.full_box);
            if (params.staging.b.short_rows) prefetch_map(maps.b.short_box);
            if (params.staging.a.short_rows) prefetch_map(maps.a.short_box);
            if (Math::STORES_BY_TMA && params.epilogue.store != BY_QUADS) prefetch_map(maps.d);
        }
        open_block(params);
        load_operands<Math>(&maps, params);
    } else if (helper == 1 || (Math::FEEDERS && helper > 3)) {
        if (helper == 1 && elect_one()) init_other_barriers<Math>(params);
        open_block(params);
        if constexpr (Math::FEEDERS > 0)
            Math::feed(params, helper == 1 ? Math::FEEDERS - 1 : helper - 4);
        else if constexpr (Math::Format::SCALED)
            load_scales<Math>(params);
    } else if (helper == 2) {
        schedule_tiles<Math>(params);
    } else {
        open_block(params);
        warm_parameters(params);
        if (params.groups.zero_padding) wait_for_prior_kernel(), zero_padding(params);
    }
    // A warp that arrives and then exits without waiting hangs the barrier.
    if (params.tiling.is_split()) cluster_wait();
}

template <class Math>
DEVICE void run_math(const Maps& maps, const Params& params, int warp) {
    if (elect_one()) init_stage_barriers<Math>(params, warp);
    open_block(params);
    if (params.tiling.is_split()) cluster_wait();
    if constexpr (Math::MATH_REGISTERS > 0) claim_registers<Math::MATH_REGISTERS>();
    wait_for_prior_kernel();
    Math::multiply_tiles(maps, params, warp);
}

template <class Math>
DEVICE void run_hopper_kernel(const Maps& maps, const Params& params) {
    const int warp = warp_index();
    if (warp >= Math::MATH_WARPS)
        run_helper<Math>(maps, params, warp - Math::MATH_WARPS);
    else
        run_math<Math>(maps, params, warp);
}
