// What the Hopper kernels have in common: a persistent block whose math warps are fed by three helper warps, one for
// the schedule, one for the operands and one for the scales.
//
// `Math` is a TileShape with MIN_K_BLOCKS, MAY_SHARE (by multicast), MATH_REGISTERS and HELPER_REGISTERS (0 to keep the launch's share), Sum
// (its ClusterSum) and multiply_tiles.
#pragma once
#include "hopper/load_operands.cuh"
#include "hopper/load_scales.cuh"
#include "schedule/dense.cuh"

template <class Sum>
DEVICE Sum cluster_sum_of(const Params& params) {
    const int splits = params.tiling.splits;
    return {shared_base() + params.staging.scratch_offset, shared_base() + control::MAILBOX_FULL, splits,
            splits > 1 ? cluster_rank() : 0};
}

// A mailbox that lies over the ring is free only once every block has finished multiplying.
DEVICE bool mailbox_overlays_ring(const Staging& staging) { return staging.scratch_offset == staging.ring_offset; }

// A warp sets up barriers one at a time however many lanes ask, so the warps share them out.
template <class Math>
DEVICE void init_barriers(const Params& params, int warp) {
    constexpr int WARPS = Math::MATH_WARPS + 3;
    const u32 base = shared_base();
#pragma unroll 1
    for (int stage = warp; stage < params.staging.stages && warp < WARPS; stage += WARPS) {
        barrier_init(base + control::STAGE_FULL + 8 * stage, 1 + 32);
        barrier_init(base + control::STAGE_EMPTY + 8 * stage, Math::MATH_WARPS * sharing_blocks(params.tiling));
    }
    if (warp < control::QUEUE_SLOTS) {
        barrier_init(base + control::QUEUE_FULL + 8 * warp, 1);
        barrier_init(base + control::QUEUE_EMPTY + 8 * warp, Math::MATH_WARPS + 2);
    } else if (warp == WARPS - 1 && params.tiling.splits > 1) {
        const auto sum = cluster_sum_of<typename Math::Sum>(params);
        barrier_init(sum.barrier, 1);
        barrier_arrive_expecting(sum.barrier, sum.expected_bytes());
    }
    barrier_init_fence();
}

template <class Math>
DEVICE void schedule_tiles(const Params& params) {
    TileQueue queue;
    const Worker worker = {cluster_index(), cluster_count(), cluster_rank()};
    for_each_dense_tile<Math::ROWS, Math::COLUMNS>(params.tiling, worker, [&](Tile tile) {
        tile.k_blocks = max(tile.k_blocks, Math::MIN_K_BLOCKS);
        queue.push(tile);
    });
    queue.push({});
}

template <class Math>
DEVICE void run_hopper_kernel(const Maps& maps, const Params& params) {
    const int warp = uniform(threadIdx.x / 32), helper = warp - Math::MATH_WARPS;
    if (elect_one()) {
        if (helper == 0) prefetch_map(maps.b), prefetch_map(maps.a);
        if (helper == 1 && params.epilogue.tma_store) prefetch_map(maps.d);
        init_barriers<Math>(params, warp);
    }
    __syncthreads();
    if (sharing_blocks(params.tiling) > 1) cluster_arrive(), cluster_wait();
    // The math warps' matching wait comes just before the partial sums are sent.
    if (params.tiling.splits > 1 && (helper >= 0 || !mailbox_overlays_ring(params.staging))) cluster_arrive();

    if (helper >= 0) {
        if constexpr (Math::HELPER_REGISTERS > 0) give_up_registers<Math::HELPER_REGISTERS>();
        if (helper == 0) load_operands<Math>(maps, params);
        if (helper == 1) load_scales<Math>(params);
        if (helper == 2) schedule_tiles<Math>(params);
        // A warp that arrives and then exits without waiting hangs the barrier.
        if (params.tiling.splits > 1) cluster_wait();
    } else {
        if constexpr (Math::MATH_REGISTERS > 0) claim_registers<Math::MATH_REGISTERS>();
        wait_for_prior_kernel();
        Math::multiply_tiles(maps, params, warp);
    }
}
