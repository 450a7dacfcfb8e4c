// The warp that moves A and B into the stages.
#pragma once
#include "hopper/pipeline.cuh"

// One operand's part of a stage. When two blocks share it, each loads half for both.
template <int ROWS>
struct OperandLoad {
    const TensorMap& map;
    bool shared;
    int first_row, row, batch;

    DEVICE OperandLoad(const TensorMap& map, const View& view, bool shared, int tile_row, int tile_batch)
        : map(map),
          shared(shared),
          first_row(shared ? cluster_rank() * (ROWS / 2) : 0),
          row(tile_row + first_row),
          batch(view.batch_stride ? tile_batch : 0) {}

    DEVICE Corner corner(int k_block) const { return {k_block * BLOCK_K, row, batch}; }
    DEVICE void start(u32 to, int k_block, u32 barrier, u64 policy) const {
        if (shared)
            tma_load_for_pair(to + first_row * BLOCK_K, map, corner(k_block), barrier, policy);
        else
            tma_load(to, map, corner(k_block), barrier, policy);
    }
};

template <class Shape>
DEVICE void load_operands(const Maps& maps, const Params& params) {
    const Staging& staging = params.staging;
    const auto weights_of = [&](const Tile& tile) {
        return OperandLoad<Shape::COLUMNS>(maps.b, params.b, Shape::MAY_SHARE && params.tiling.cluster_rows > 1, tile.n0, tile.group);
    };
    const auto open_with_weights = [&](const StageRing<Shape>& ring, const auto& weights, int k_block) {
        barrier_arrive_expecting(ring.full(), Shape::STAGE_BYTES);
        weights.start(ring.operands() + Shape::A_BYTES, k_block, ring.full(), staging.weight_policy);
    };
    TileQueue queue;
    Tile tile = queue.take();

    // While the prior kernel runs. Pulling weights into L2 is safe even if that kernel writes them.
    int early = smaller(staging.early_blocks, tile.k_blocks);
    if (elect_one()) {
        const auto weights = weights_of(tile);
        const int prefetch_end = smaller(staging.prefetch_end, tile.k_blocks);
#pragma unroll 1
        for (int k = 0; k < early; ++k) open_with_weights({staging, k}, weights, tile.k_begin + k);
#pragma unroll 1
        for (int k = early; k < prefetch_end; ++k) tma_prefetch(maps.b, weights.corner(tile.k_begin + k));
    }
    __syncwarp();
    wait_for_prior_kernel();
    // One warp speaks for the block. Not before the wait, or kernels could run ahead without limit.
    if (!staging.late_trigger) let_next_kernel_start();

    StageRing<Shape> ring{staging};
    for (; tile.k_blocks; tile = queue.take(), early = 0) {
        const OperandLoad<Shape::ROWS> tokens(maps.a, params.a, Shape::MAY_SHARE && params.tiling.cluster_columns > 1, tile.m0, tile.batch);
        const auto weights = weights_of(tile);
#pragma unroll 1
        for (int k = 0; k < tile.k_blocks; ++k, ring.advance()) {
            ring.wait_until_empty();
            if (elect_one()) {
                if (k >= early) open_with_weights(ring, weights, tile.k_begin + k);
                tokens.start(ring.operands(), tile.k_begin + k, ring.full(), EVICT_NORMAL);
            }
            __syncwarp();
        }
    }
    let_next_kernel_start();

    // The peer's last releases must land before this block exits.
    if (sharing_blocks(params.tiling) > 1)
        for (int i = 0; i < staging.stages; ++i, ring.advance()) ring.wait_until_empty();
}
