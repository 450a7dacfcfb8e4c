// What the Hopper kernels have in common: a persistent block whose consumer warps are served by four producer warps,
// for the operands, the scales, the schedule, and the padding that a grouped product zeroes. Token producers run
// `Mainloop::produce`: the one for the scales, with that for the padding or with four more.
//
// `Mainloop` is a TileShape with SLAB (see GroupedSchedule), MIN_K_BLOCKS, MAY_SHARE (by multicast), CONSUMER_REGISTERS
// and PRODUCER_REGISTERS (0 to keep the launch's share), Loads, Sum (its ClusterSum) and multiply_tiles.
#pragma once
#include "epilogue/padding.cuh"
#include "ptx/warm.cuh"
#include "ptx/warp.cuh"
#include "schedule/schedule.cuh"
#include "sm90/load_operands.cuh"
#include "sm90/load_scales.cuh"

DEVICE u32 unread_shared_word() { return shared_base() + control::UNREAD; }

template <class Sum>
DEVICE Sum cluster_sum_of(const Params& params) {
    const Tiling& t = params.tiling;
    return {shared_base() + params.pipeline.scratch_offset, shared_base() + control::MAILBOX_FULL, t.splits,
            t.is_split() ? cluster_rank() : 0, t.split_reciprocal};
}

// A mailbox that lies over the ring is free only once all of its block's warps have finished multiplying.
DEVICE void wait_until_mailboxes_are_free(const Params& params) {
    if (params.pipeline.scratch_offset != params.pipeline.ring_offset) return;
    const u32 barrier = shared_base() + control::MAILBOXES_FREE;
    const int lane = rematerialized_lane();
    if (lane < params.tiling.splits) barrier_arrive_in_cluster(in_peer(barrier, lane));
    barrier_wait_for_peers(barrier, 0);
}

// A warp sets up barriers one at a time however many lanes ask, so the consumer warps share them out.
template <class Mainloop>
DEVICE void init_stage_barriers(const Params& params, int warp) {
#pragma unroll 1
    for (int stage = warp; stage < params.pipeline.stages; stage += Mainloop::CONSUMER_WARPS) {
        barrier_init(shared_base() + control::STAGE_FULL + 8 * stage, Mainloop::stage_arrivals(params));
        barrier_init(shared_base() + control::STAGE_EMPTY + 8 * stage,
                     Mainloop::CONSUMER_WARPS * params.tiling.sharing_blocks);
    }
    barrier_init_fence();
}

template <class Mainloop>
DEVICE void init_other_barriers(const Params& params) {
#pragma unroll
    for (int slot = 0; slot < control::QUEUE_SLOTS; ++slot) {
        constexpr int READERS = Mainloop::CONSUMER_WARPS + 1 +
                                (Mainloop::TOKEN_PRODUCERS ? Mainloop::TOKEN_PRODUCERS : Mainloop::Format::SCALED);
        barrier_init(shared_base() + control::QUEUE_FULL + 8 * slot, 1);
        barrier_init(shared_base() + control::QUEUE_EMPTY + 8 * slot, READERS);
    }
    barrier_arrive(shared_base() + control::QUEUE_FULL);  // the opening barrier delivers the first tile
    if (Mainloop::TOKEN_PRODUCERS) barrier_init(shared_base() + control::PRODUCERS_BEGUN, Mainloop::TOKEN_PRODUCERS);
    if constexpr (Mainloop::GATED) {
        Mainloop::Store::init_barriers(params);
    } else if (params.tiling.is_split()) {
        const auto sum = cluster_sum_of<typename Mainloop::Sum>(params);
        barrier_init(shared_base() + control::MAILBOXES_FREE, Mainloop::CONSUMER_WARPS * sum.splits);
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

template <class Mainloop>
DEVICE void schedule_tiles(const Params& params) {
    TileQueue queue;
    const auto join = [&] { open_block(params); };
    const Worker worker = {cluster_index(), cluster_count(), cluster_rank()};
    const auto push = [&](const Tile& tile, KRun run) {
        queue.push(Work::of<typename Mainloop::Format>(tile, run, Mainloop::MIN_K_BLOCKS), join);
    };
    for_each_tile<typename Mainloop::Format, Mainloop::SLAB, Mainloop::ROWS / Mainloop::SLAB, Mainloop::COLUMNS>(
        params, worker, push);
    queue.push({}, join);
}

// The first read of each line of them misses the constant cache, which would hold up a short kernel's every step.
template <class Parameters>
DEVICE void warm_parameters(const Parameters& params) {
    const int line = smaller(64 * lane_index(), sizeof(Parameters) - 4);
    store_shared(unread_shared_word(), *(const float*)((const char*)&params + line));
}

template <class Mainloop>
DEVICE void run_producer(const Maps& maps, const Params& params, int producer) {
    if constexpr (Mainloop::PRODUCER_REGISTERS > 0) give_up_registers<Mainloop::PRODUCER_REGISTERS>();
    constexpr int FIRST_SPARE = Mainloop::TOKEN_PRODUCERS > 2 ? 4 : 3;
    if (producer == 0) {
        if (elect_one()) {
            prefetch_map(maps.b.full_box);
            if (Mainloop::TOKENS_BY_TMA) prefetch_map(maps.a.full_box);
            if (params.pipeline.b.short_rows) prefetch_map(maps.b.short_box);
            if (params.pipeline.a.short_rows) prefetch_map(maps.a.short_box);
            if (Mainloop::STORES_BY_TMA && params.epilogue.store != BY_QUADS) prefetch_map(maps.d);
        }
        open_block(params);
        load_operands<Mainloop>(&maps, params);
    } else if (producer == 1 || (Mainloop::TOKEN_PRODUCERS && producer >= FIRST_SPARE)) {
        if (producer == 1 && elect_one()) init_other_barriers<Mainloop>(params);
        open_block(params);
        if constexpr (Mainloop::TOKEN_PRODUCERS > 0)
            Mainloop::produce(params, producer == 1 ? Mainloop::TOKEN_PRODUCERS - 1 : producer - FIRST_SPARE);
        else if constexpr (Mainloop::Format::SCALED)
            load_scales<Mainloop>(params);
    } else if (producer == 2) {
        schedule_tiles<Mainloop>(params);
    } else {
        open_block(params);
        warm_parameters(params);
        if (params.groups.zero_padding) wait_for_prior_kernel(), zero_padding<4>(params);
    }
    // A warp that arrives and then exits without waiting hangs the barrier.
    if (params.tiling.is_split()) cluster_wait();
}

template <class Mainloop>
DEVICE void run_consumer(const Maps& maps, const Params& params, int warp) {
    if (elect_one()) init_stage_barriers<Mainloop>(params, warp);
    open_block(params);
    if (params.tiling.is_split()) cluster_wait();
    if constexpr (Mainloop::CONSUMER_REGISTERS > 0) claim_registers<Mainloop::CONSUMER_REGISTERS>();
    wait_for_prior_kernel();
    Mainloop::multiply_tiles(maps, params, warp);
}

template <class Mainloop>
DEVICE void run_sm90_kernel(const Maps& maps, const Params& params) {
    const int warp = warp_index();
    if (warp >= Mainloop::CONSUMER_WARPS)
        run_producer<Mainloop>(maps, params, warp - Mainloop::CONSUMER_WARPS);
    else
        run_consumer<Mainloop>(maps, params, warp);
}
