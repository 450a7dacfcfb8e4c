// The warp that moves A and B into the stages.
#pragma once
#include "hopper/pipeline.cuh"

// One TMA load of each stage. The loop's pace bounds small tiles, so all that can be is worked out once a tile.
struct BoxLoad {
    static constexpr int NEVER = 1 << 30;
    const TensorMap* map;
    u64 policy;
    int offset, row, batch;
    int first_k;  // the main loop issues it from this K block on

    DEVICE Corner corner(int k_block) const { return {k_block * BLOCK_K, row, batch}; }
    DEVICE void start(bool for_pair, u32 stage, int k_block, u32 barrier) const {
        if (for_pair)
            tma_load_for_pair(stage + offset, *map, corner(k_block), barrier, policy);
        else
            tma_load(stage + offset, *map, corner(k_block), barrier, policy);
    }
};

// One operand's part of a tile: a box, or two of half the height.
//
// TMA takes several times as long over a row past the tensor's edge as over a real one, so a box with few live rows
// uses the map with the short box. Its other rows keep whatever the stage held, and reach only dead outputs.
struct OperandPart {
    const OperandMaps* maps;
    Boxes boxes;
    u64 policy;
    int offset, row, batch, live_rows, first_k;

    DEVICE int rows_loaded(int box) const {
        const int live = live_rows - box * boxes.rows;
        return live <= 0 ? 0 : live <= boxes.short_rows ? boxes.short_rows : boxes.rows;
    }
    DEVICE BoxLoad load(int box) const {
        return {rows_loaded(box) == boxes.rows ? &maps->full_box : &maps->short_box,
                policy,
                offset + box * boxes.rows * BLOCK_K,
                row + box * boxes.rows,
                boxes.batched ? batch : 0,
                rows_loaded(box) ? first_k : BoxLoad::NEVER};
    }
};

// When two blocks share an operand, each loads half of it for both.
template <class Shape>
struct TileLoads {
    Share share;
    BoxLoad first, second, for_pair;
    int bytes;  // that land in this block

    // The weights of the K blocks before `early_end` are left to `for_each_weight_box`.
    DEVICE TileLoads(const Maps& maps, const Params& params, const Tile& tile, int early_end)
        : share(Shape::MAY_SHARE ? Share(uniform(tile.share)) : NOTHING) {
        const Staging& s = params.staging;
        const int columns = smaller(params.tiling.n - tile.n0, Shape::COLUMNS);
        const OperandPart a = {&maps.a, s.a, s.token_policy, 0, tile.m0, tile.batch, tile.rows, 0};
        const OperandPart b = {&maps.b, s.b, s.weight_policy, Shape::A_BYTES, tile.n0, tile.group, columns, early_end};
        bytes = (a.rows_loaded(0) + b.rows_loaded(0)) * BLOCK_K;
        first = b.load(0), second = a.load(0), for_pair = {.first_k = BoxLoad::NEVER};
        if (share == NOTHING) return;
        const OperandPart own = share == TOKENS ? b : a, common = share == TOKENS ? a : b;
        bytes += (a.rows_loaded(1) + b.rows_loaded(1)) * BLOCK_K;
        first = own.load(0), second = own.load(1), for_pair = common.load(cluster_rank());
    }

    DEVICE void start(u32 stage, int k, int k_block, u32 barrier) const {
        if (k >= first.first_k) first.start(false, stage, k_block, barrier);
        if (k >= second.first_k) second.start(false, stage, k_block, barrier);
        if (Shape::MAY_SHARE && k >= for_pair.first_k) for_pair.start(true, stage, k_block, barrier);
    }

    // Only a dense product loads early, and it never cuts up an operand that is not shared.
    template <class Visit>
    DEVICE void for_each_weight_box(Visit visit) const {
        if (share != WEIGHTS && first.first_k != BoxLoad::NEVER) visit(first, false);
        if (share == WEIGHTS && for_pair.first_k != BoxLoad::NEVER) visit(for_pair, true);
    }
};

// The whole warp waits on each barrier, which keeps the loop on the uniform datapath.
template <class Shape>
DEVICE void load_operands(const Maps& maps, const Params& params) {
    const Staging& staging = params.staging;
    // A block past K, which only makes up the kernel's minimum, repeats the last one. Its scales are zero.
    const auto within_k = [&](int k) { return Shape::MIN_K_BLOCKS > 1 ? smaller(k, params.tiling.k_blocks - 1) : k; };
    StageRing<Shape> ring{staging};
    TileQueue queue;
    bool first_tile = true;
    for (Tile tile = queue.take(); tile.k_blocks; tile = queue.take(), first_tile = false) {
        const int k_end = tile.k_begin + tile.k_blocks;
        const int first_reuse = first_tile ? tile.k_begin + staging.stages : 0;
        const int early_end = smaller(tile.k_begin + (first_tile ? staging.early_blocks : 0), k_end);
        const TileLoads<Shape> loads(maps, params, tile, early_end);
        if (first_tile) {
            // While the prior kernel runs. Pulling weights into L2 is safe even if that kernel writes them.
            if (elect_one()) {
#pragma unroll 1
                for (int k = tile.k_begin; k < early_end; ++k) {
                    const StageRing<Shape> stage{staging, k - tile.k_begin};
                    barrier_arrive_expecting(stage.full(), loads.bytes);
                    loads.for_each_weight_box([&](const BoxLoad& box, bool for_pair) {
                        box.start(for_pair, stage.operands(), within_k(k), stage.full());
                    });
                }
#pragma unroll 1
                for (int k = early_end; k < smaller(tile.k_begin + staging.prefetch_end, k_end); ++k)
                    loads.for_each_weight_box(
                        [&](const BoxLoad& box, bool) { tma_prefetch(*box.map, box.corner(within_k(k))); });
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
                if (k >= early_end) barrier_arrive_expecting(ring.full(), loads.bytes);
                loads.start(ring.operands(), k, within_k(k), ring.full());
            }
            __syncwarp();
        }
    }
    if (!first_tile) let_next_kernel_start();

    // The peer's last releases must land before this block exits.
    if (Shape::MAY_SHARE && params.tiling.sharing_blocks > 1)
        for (int i = 0; i < staging.stages; ++i, ring.advance()) ring.wait_until_empty();
}
