// The warp that moves A and B into the stages.
#pragma once
#include "hopper/pipeline.cuh"

// One operand's part of a stage. When two blocks share it, each loads half for both.
//
// TMA takes several times as long over a row past the tensor's edge as over a real one, so a tile with few live rows
// uses the map with the short box. Its other rows keep whatever the stage held, and reach only dead outputs.
template <int ROWS>
struct OperandLoad {
    const TensorMap* map;
    bool shared, wanted;
    int first_row, row, batch;
    int bytes;  // that land in this block

    DEVICE OperandLoad(const OperandMaps& maps, Boxes boxes, bool shared, Corner tile, int live_rows) : shared(shared) {
        const int box = shared ? ROWS / 2 : ROWS;
        const auto rows_loaded = [&](int live) {
            return live <= 0 ? 0 : live <= boxes.short_rows ? boxes.short_rows : box;
        };
        first_row = shared ? cluster_rank() * box : 0;
        row = tile.row + first_row, batch = boxes.batched ? tile.batch : 0;
        wanted = live_rows > first_row;
        map = rows_loaded(live_rows - first_row) == box ? &maps.full_box : &maps.short_box;
        bytes = (rows_loaded(live_rows) + (shared ? rows_loaded(live_rows - box) : 0)) * BLOCK_K;
    }

    DEVICE void prefetch(int k_block) const {
        if (wanted) tma_prefetch(*map, {k_block * BLOCK_K, row, batch});
    }

    DEVICE void start(u32 to, int k_block, u32 barrier, u64 policy) const {
        if (!shared && wanted) tma_load(to, *map, {k_block * BLOCK_K, row, batch}, barrier, policy);
        if (shared && wanted)
            tma_load_for_pair(to + first_row * BLOCK_K, *map, {k_block * BLOCK_K, row, batch}, barrier, policy);
    }
};

// The whole warp waits on each barrier, which keeps the loop on the uniform datapath.
template <class Shape>
DEVICE void load_operands(const Maps& maps, const Params& params) {
    const Staging& staging = params.staging;
    const bool share_tokens = Shape::MAY_SHARE && params.tiling.cluster_columns > 1;
    const bool share_weights = Shape::MAY_SHARE && params.tiling.cluster_rows > 1;
    StageRing<Shape> ring{staging};
    TileQueue queue;
    bool first_tile = true;
    for (Tile tile = queue.take(); tile.k_blocks; tile = queue.take(), first_tile = false) {
        const OperandLoad<Shape::ROWS> tokens(maps.a, staging.a, share_tokens, {0, tile.m0, tile.batch}, tile.rows);
        const OperandLoad<Shape::COLUMNS> weights(maps.b, staging.b, share_weights, {0, tile.n0, tile.group},
                                                  params.tiling.n - tile.n0);
        // A block past K, which only makes up the kernel's minimum, repeats the last one. Its scales are zero.
        const auto within_k = [&](int k) {
            return Shape::MIN_K_BLOCKS > 1 ? smaller(k, params.tiling.k_blocks - 1) : k;
        };
        const auto open_with_weights = [&](const StageRing<Shape>& stage, int k) {
            barrier_arrive_expecting(stage.full(), tokens.bytes + weights.bytes);
            weights.start(stage.operands() + Shape::A_BYTES, within_k(k), stage.full(), staging.weight_policy);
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
                    weights.prefetch(within_k(k));
            }
            __syncwarp();
        }
        const int first_load = first_tile ? tile.k_begin : -1;
#pragma unroll 1
        for (int k = tile.k_begin; k < k_end; ++k, ring.advance()) {
            if (k == first_load) {  // inside the loop, so that the compiler sets the loop up before the wait
                wait_for_prior_kernel();
                // One warp speaks for the block. Not before the wait, or kernels could run ahead without limit.
                if (!staging.late_trigger) let_next_kernel_start();
            }
            if (k >= first_reuse) ring.wait_until_empty();
            if (elect_one()) {
                if (k >= early_end) open_with_weights(ring, k);
                tokens.start(ring.operands(), within_k(k), ring.full(), staging.token_policy);
            }
            __syncwarp();
        }
    }
    if (!first_tile) let_next_kernel_start();

    // The peer's last releases must land before this block exits.
    if (share_tokens || share_weights)
        for (int i = 0; i < staging.stages; ++i, ring.advance()) ring.wait_until_empty();
}
