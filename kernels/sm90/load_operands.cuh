// The warp that moves A and B into the stages.
#pragma once
#include "sm90/tile_loads.cuh"

// While the prior kernel runs. Pulling weights into L2 is safe even if that kernel writes them.
template <class Shape>
DEVICE void ask_for_weights_early(const Params& params, const Work& tile, const typename Shape::Loads& loads) {
    const Pipeline& pipeline = params.pipeline;
    KCursor<typename Shape::Format> cursor(params, tile);
    int k = 0;
#pragma unroll 1
    for (; k < smaller(pipeline.early_blocks, tile.k_blocks); ++k, cursor.advance()) {
        const StageRing<Shape> stage{pipeline, k};
        barrier_arrive_expecting(stage.full(), loads.bytes);
        loads.for_weights(
            [&](const auto& box, bool for_pair) { box.start(for_pair, stage.operands(), cursor, stage.full()); });
    }
#pragma unroll 1
    for (; k < smaller(pipeline.prefetch_end, tile.k_blocks); ++k, cursor.advance())
        loads.for_weights([&](const auto& box, bool) { box.prefetch(cursor); });
}

// Those that the prior kernel wrote for a group along K.
DEVICE const InputMaps* acquire_group_maps(const Params& params, int group, const InputMaps* in_use) {
    const InputMaps* maps = (const InputMaps*)params.group_maps + group;
    if (maps == in_use) return maps;
    wait_for_prior_kernel();
    acquire_map(maps->a.full_box), acquire_map(maps->b.full_box);
    if (params.pipeline.a.short_rows) acquire_map(maps->a.short_box);
    if (params.pipeline.b.short_rows) acquire_map(maps->b.short_box);
    return maps;
}

// The whole warp waits on each barrier, which keeps the loop on the uniform datapath.
template <class Shape>
DEVICE void load_operands(const InputMaps* maps, const Params& params) {
    const Pipeline& pipeline = params.pipeline;
    StageRing<Shape> ring{pipeline};
    TileQueue queue;
    bool first_tile = true;
    for (Work tile = queue.take(); tile.k_blocks; tile = queue.take(), first_tile = false) {
        const int early_end = first_tile ? smaller(pipeline.early_blocks, tile.k_blocks) : 0;
        if (Shape::Format::SCALED && Shape::Format::GROUPS_ALONG_K && params.group_maps)
            maps = acquire_group_maps(params, tile.batch, maps);
        const typename Shape::Loads loads(*maps, params, tile, early_end);
        if (first_tile) {
            if (elect_one()) ask_for_weights_early<Shape>(params, tile, loads);
            __syncwarp();
        }
        KCursor<typename Shape::Format> cursor(params, tile);
        const int first_load = first_tile ? 0 : -1, first_reuse = first_tile ? pipeline.stages : 0;
        int k = 0;
        const auto load_until = [&]<bool SIMPLE>(int end) {
#pragma unroll 1
            for (; k < end; ++k, cursor.advance(), ring.advance()) {
                if (k == first_load) {  // inside the loop, so that the compiler sets the loop up before the wait
                    wait_for_prior_kernel();
                    // One warp speaks for the block. Not before the wait, or kernels could run ahead without limit.
                    if (!pipeline.late_trigger) let_next_kernel_start();
                }
                if constexpr (Shape::TOKEN_PRODUCERS > 0)
                    if (first_tile && k == Shape::HEAD_START) barrier_wait(shared_base() + control::PRODUCERS_BEGUN, 0);
                if (k >= first_reuse) ring.wait_until_empty();
                if (elect_one()) {
                    if (SIMPLE || k >= early_end) barrier_arrive_expecting(ring.full(), loads.bytes);
                    loads.template start<SIMPLE>(ring.operands(), k, cursor, ring.full());
                }
                __syncwarp();
            }
        };
        load_until.template operator()<false>(loads.is_simple() ? early_end : tile.k_blocks);
        if (loads.MAY_BE_SIMPLE) load_until.template operator()<true>(tile.k_blocks);
    }
    if (!first_tile) let_next_kernel_start();

    // The peer's last releases must land before this block exits.
    if (Shape::MAY_SHARE && params.tiling.sharing_blocks > 1)
        for (int i = 0; i < pipeline.stages; ++i, ring.advance()) ring.wait_until_empty();
}
