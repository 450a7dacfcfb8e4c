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

// The whole warp waits on each barrier. Were one lane to spin alone, the others could run ahead into the closing
// cluster barrier and stall it for good.
template <class Shape>
DEVICE void load_operands(const Maps& maps, const Params& params) {
    const Staging& staging = params.staging;
    const bool share_tokens = Shape::MAY_SHARE && params.tiling.cluster_columns > 1;
    const bool share_weights = Shape::MAY_SHARE && params.tiling.cluster_rows > 1;
    StageRing<Shape> ring{staging};
    TileQueue queue;
    bool first_tile = true;
    for (Tile tile = queue.take(); tile.k_blocks; tile = queue.take(), first_tile = false) {
        const OperandLoad<Shape::ROWS> tokens(maps.a, params.a, share_tokens, tile.m0, tile.batch);
        const OperandLoad<Shape::COLUMNS> weights(maps.b, params.b, share_weights, tile.n0, tile.group);
        const auto open_with_weights = [&](const StageRing<Shape>& stage, int k) {
            barrier_arrive_expecting(stage.full(), Shape::STAGE_BYTES);
            weights.start(stage.operands() + Shape::A_BYTES, k, stage.full(), staging.weight_policy);
        };
        const int k_end = tile.k_begin + tile.k_blocks;
        const int first_reuse = first_tile ? tile.k_begin + staging.stages : 0;
        const int early_end = smaller(tile.k_begin + (first_tile ? staging.early_blocks : 0), k_end);
        if (first_tile) {
            // While the prior kernel runs. Pulling weights into L2 is safe even if that kernel writes them.
            if (elect_one()) {
#pragma unroll 1
                for (int k = tile.k_begin; k < early_end; ++k) open_with_weights({staging, k - tile.k_begin}, k);
#pragma unroll 1
                for (int k = early_end; k < smaller(tile.k_begin + staging.prefetch_end, k_end); ++k)
                    tma_prefetch(maps.b, weights.corner(k));
            }
            __syncwarp();
            wait_for_prior_kernel();
            // One warp speaks for the block. Not before the wait, or kernels could run ahead without limit.
            if (!staging.late_trigger) let_next_kernel_start();
        }
#pragma unroll 1
        for (int k = tile.k_begin; k < k_end; ++k, ring.advance()) {
            if (k >= first_reuse) ring.wait_until_empty();
            if (elect_one()) {
                if (k >= early_end) open_with_weights(ring, k);
                tokens.start(ring.operands(), k, ring.full(), EVICT_NORMAL);
            }
            __syncwarp();
        }
    }
    if (!first_tile) let_next_kernel_start();

    // The peer's last releases must land before this block exits.
    if (share_tokens || share_weights)
        for (int i = 0; i < staging.stages; ++i, ring.advance()) ring.wait_until_empty();
}
