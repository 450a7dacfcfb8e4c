// The warps that fill all of a stage but the weights. They take the stages in turn, and each waits for its own loads,
// so as many stages are under way as there are feeders.
#pragma once
#include "fed/fp4_scales.cuh"
#include "fed/tokens.cuh"

template <class Shape>
DEVICE void feed_stages(const Params& params, int feeder) {
    // With more, one could get two turns of the ring ahead, which a barrier's parity cannot tell from none.
    const int feeders = smaller(Shape::FEEDERS, params.staging.stages);
    StageRing<Shape> ring{params.staging, feeder};
    TileQueue queue;
    int k = feeder;  // counted from the tile's first block
    int lane = kept(lane_index());
    int has_begun = false;
    // See HEAD_START.
    const auto begin = [&] {
        if (!has_begun) arrive_for_warp(shared_base() + control::FEEDING);
        has_begun = true;
    };
    for (Tile tile = queue.take(); tile.k_blocks; k -= tile.k_blocks, tile = queue.take()) {
        if (feeder >= feeders || k >= tile.k_blocks) {
            begin();
            continue;
        }
        tile.batch = tile.group;  // as it was, but now in one register
        const int k_begin = uniform(tile.k_begin);
        const WeightScaleFeed<Shape> weight_scales(afresh(params), tile, lane);
        TokenFeed<Shape> tokens(afresh(params), tile, lane);
        if (!has_begun) weight_scales.prefetch(afresh(params), k_begin + k);
        wait_for_prior_kernel();  // after the first tile it returns at once
#pragma unroll 1
        for (; k < tile.k_blocks; k += feeders, ring.advance(feeders)) {
            // Else all that follows from it would be kept in registers from stage to stage.
            pin<1>((u32*)&lane), lane &= 31;
            const auto scales = weight_scales.read(afresh(params), k_begin + k);
            ring.wait_until_empty();
            tokens.start(afresh(params), ring.operands(), ring.scales(), k_begin + k);
            begin();
            weight_scales.store(params, ring.scales(), scales);
            finish_async_copies();
            __syncwarp();
            if constexpr (Shape::REORDERS) tokens.match_fp4_order(ring.operands(), params.b.dtype == REPACKED_E2M1);
            if constexpr (Shape::SHARES_SCALES) weight_scales.pass_common_scales_to_tokens(ring.scales());
            fence_for_tma();
            arrive_for_warp(ring.full());
        }
    }
}
