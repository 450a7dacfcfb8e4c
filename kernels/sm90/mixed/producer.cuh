// The warps that fill all of a stage but the weights. They take the stages in turn, and each waits for its own loads,
// so as many stages are under way as there are producers.
#pragma once
#include "sm90/mixed/fp4_scales.cuh"
#include "sm90/mixed/tokens.cuh"

template <class Shape>
DEVICE void produce_stages(const Params& params, int producer) {
    // With more, one could get two turns of the ring ahead, which a barrier's parity cannot tell from none.
    const int producers = smaller(Shape::TOKEN_PRODUCERS, params.pipeline.stages);
    StageRing<Shape> ring{params.pipeline, producer};
    TileQueue queue;
    int k = producer;  // counted from the tile's first block
    int lane = kept(lane_index());
    int has_begun = false;
    // See HEAD_START.
    const auto begin = [&] {
        if (!has_begun) arrive_for_warp(shared_base() + control::PRODUCERS_BEGUN);
        has_begun = true;
    };
    for (Work tile = queue.take(); tile.k_blocks; k -= tile.k_blocks, tile = queue.take()) {
        if (producer >= producers || k >= tile.k_blocks) {
            begin();
            continue;
        }
        tile.batch = tile.group;  // as it was, but now in one register
        const int k_begin = uniform(tile.k_begin);
        const WeightScaleProducer<Shape> weight_scales(rematerialized(params), tile, lane);
        TokenProducer<Shape> tokens(rematerialized(params), tile, lane);
        if (!has_begun) weight_scales.prefetch(rematerialized(params), k_begin + k);
        wait_for_prior_kernel();  // after the first tile it returns at once
#pragma unroll 1
        for (; k < tile.k_blocks; k += producers, ring.advance(producers)) {
            // Else all that follows from it would be kept in registers from stage to stage.
            pin<1>((u32*)&lane), lane &= 31;
            const auto scales = weight_scales.read(rematerialized(params), k_begin + k);
            ring.wait_until_empty();
            tokens.start(rematerialized(params), ring.operands(), ring.scales(), k_begin + k);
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
