// The shared memory of a Hopper kernel, and the two rings in it: tiles from the scheduling warp, and stages of
// operands from the loading warps. src/arch/sm90/memory.rs sizes it.
//
//   barriers and tile queue | scales of each stage | operands of each stage | scratch for the epilogue
#pragma once
#include "formats/operands.cuh"
#include "params/product.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"
#include "sm90/maps.cuh"
#include "sm90/work.cuh"

DEVICE bool all_scales_are_fp32(const Params& params) {
    return SPECIALIZED || (params.a_scales.dtype == FP32 && params.b_scales.dtype == FP32);
}

template <class Format_, int ROWS_, int COLUMNS_, int CONSUMER_WARPS_>
struct TileShape {
    using Format = Format_;
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, CONSUMER_WARPS = CONSUMER_WARPS_;
    // Wherever a tile starts, each run of this many columns lies in one block of weight scales.
    static constexpr int SCALE_RUN = common_divisor(COLUMNS, Format::WEIGHT_ROWS), SCALE_RUNS = COLUMNS / SCALE_RUN;
    static constexpr int A_BYTES = ROWS * BLOCK_K, STAGE_BYTES = (ROWS + COLUMNS) * BLOCK_K;
    // Each part of a stage has the tokens' scales, and then the weights'.
    static constexpr int PART_SCALE_BYTES = (ROWS + round_up(SCALE_RUNS, 4)) * sizeof(float);
    static constexpr int SCALE_BYTES = Format::PARTS * PART_SCALE_BYTES;
    static constexpr int TOKEN_PRODUCERS = 0;
    static constexpr bool GATED = false, TOKENS_BY_TMA = true, STORES_BY_TMA = false;

    // A stage is full after the operand warp, the copies of each lane of the scale warp, and that warp's own stores.
    static DEVICE int stage_arrivals(const Params& params) {
        return Format::SCALED ? 1 + 32 + !all_scales_are_fp32(params) : 1;
    }
};

namespace control {
constexpr int MAX_STAGES = 16, QUEUE_SLOTS = 4, SLOT_BYTES = 32;
constexpr int STAGE_FULL = 0, STAGE_EMPTY = 8 * MAX_STAGES;
constexpr int QUEUE_FULL = 16 * MAX_STAGES, QUEUE_EMPTY = QUEUE_FULL + 8 * QUEUE_SLOTS;
constexpr int MAILBOX_FULL = QUEUE_EMPTY + 8 * QUEUE_SLOTS, MAILBOXES_FREE = MAILBOX_FULL + 8,
              PRODUCERS_BEGUN = MAILBOXES_FREE + 8, UNREAD = PRODUCERS_BEGUN + 8;
constexpr int BYTES = 512, QUEUE = BYTES - QUEUE_SLOTS * SLOT_BYTES;
}  // namespace control

// One warp's place in the queue of tiles.
struct TileQueue {
    u32 position = 0;

    // The first tile is written while the barriers are still being set up. `join` is the block's opening barrier.
    template <class Join>
    DEVICE void push(const Work& tile, Join join) {
        if (position > 0) barrier_wait(at(control::QUEUE_EMPTY, 8), parity() ^ 1);
        __syncwarp();
        if (lane_index() == 0) {
            const u32 slot = at(control::QUEUE, control::SLOT_BYTES);
            store_shared_words(slot, {tile.batch, tile.m0, tile.n0, tile.rows});
            store_shared_words(slot + 16,
                               {tile.group, tile.k_begin, tile.k_blocks,
                                tile.share | tile.spare_blocks << 2 | tile.k_shortfall << 4 | tile.k_offset << 10});
            if (position > 0) barrier_arrive(at(control::QUEUE_FULL, 8));
        }
        __syncwarp();
        if (position++ == 0) join();
    }

    DEVICE Work take() {
        barrier_wait(at(control::QUEUE_FULL, 8), parity());
        const u32 slot = at(control::QUEUE, control::SLOT_BYTES);
        const int4 place = load_shared_words(slot), depth = load_shared_words(slot + 16);
        const int k_blocks = uniform(depth.z), rest = uniform(depth.w);
        __syncwarp();
        if (lane_index() == 0) barrier_arrive(at(control::QUEUE_EMPTY, 8));
        ++position;
        const Tile tile = {place.x, depth.x, place.y, place.z, place.w, Share(rest & 3)};
        return {tile, depth.y, k_blocks, rest >> 2 & 3, rest >> 10, rest >> 4 & 63};
    }

   private:
    DEVICE u32 at(int offset, int step) const {
        return shared_base() + offset + position % control::QUEUE_SLOTS * step;
    }
    DEVICE u32 parity() const { return position / control::QUEUE_SLOTS % 2; }
};

// One warp's place in the ring of stages.
template <class Shape>
struct StageRing {
    const Pipeline& pipeline;
    int stage = 0;
    u32 parity = 0;

    DEVICE u32 full() const { return shared_base() + control::STAGE_FULL + 8 * stage; }
    DEVICE u32 empty() const { return shared_base() + control::STAGE_EMPTY + 8 * stage; }
    DEVICE u32 operands() const { return shared_base() + pipeline.ring_offset + stage * Shape::STAGE_BYTES; }
    DEVICE u32 scales() const { return shared_base() + control::BYTES + stage * Shape::SCALE_BYTES; }

    DEVICE void wait_until_full() const { barrier_wait(full(), parity); }
    DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
    DEVICE void advance() {
        if (++stage == pipeline.stages) stage = 0, parity ^= 1;
    }
    // By no more than a turn of the ring.
    DEVICE void advance(int steps) {
        if ((stage += steps) >= pipeline.stages) stage -= pipeline.stages, parity ^= 1;
    }
};

// Hands a stage back to every block that writes into it. Lane i tells the i-th of them. It needs no proxy fence: only
// wgmma reads what TMA writes, and both are in the async proxy, while the scales stay in the generic one.
struct StageRelease {
    u32 first_barrier;
    bool signals;

    DEVICE explicit StageRelease(const Tiling& tiling) {
        const int peers = tiling.sharing_blocks;
        signals = lane_index() < peers;
        first_barrier = in_peer(shared_base() + control::STAGE_EMPTY, peers > 1 ? lane_index() % 2 : cluster_rank());
    }
    DEVICE void operator()(int stage) const {
        if (signals) barrier_arrive_in_cluster(first_barrier + 8 * stage);
    }
};
