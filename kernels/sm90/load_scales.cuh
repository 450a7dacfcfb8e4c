// The warp that puts each stage's scales beside it, as FP32, from any format and strides.
//
// It shares a scheduler with consumer warps, and a 64-bit multiply (IMAD.WIDE) there holds up the tensor core: three
// for each stage slow a 128x256 tile by 8%. So its loops only add.
#pragma once
#include "sm90/pipeline.cuh"
#include "sm90/scale_stream.cuh"

enum class ScalePath { QUADS, WORDS, WIDENED };

// The row of B's scales for the tile's run of columns with this number.
template <class Shape>
DEVICE const char* weight_scale_row(const Params& params, const Work& tile, int run) {
    return scale_row(params.b_scales, tile.group, smaller(tile.n0 + run * Shape::SCALE_RUN, params.tiling.n - 1));
}

// Dead rows keep whatever the stage held: a scale reaches only its own row, which is never stored.
template <class Shape, ScalePath PATH>
DEVICE void load_tile_scales(const Params& params, const Work& tile, StageRing<Shape>& ring) {
    constexpr int PARTS = Shape::Format::PARTS;
    constexpr bool TOKEN_QUADS = PATH == ScalePath::QUADS, WEIGHT_QUADS = TOKEN_QUADS && Shape::SCALE_RUN == 1;
    const View &a = params.a_scales, &b = params.b_scales;
    const char* token_row = a.row(tile.batch, tile.m0 + lane_index() * (TOKEN_QUADS ? 4 : 1));
    const char* weight_row = weight_scale_row<Shape>(params, tile, lane_index() * (WEIGHT_QUADS ? 4 : 1));
    const int runs = Shape::SCALE_RUN > 1 ? Shape::SCALE_RUNS : smaller(params.tiling.n - tile.n0, Shape::COLUMNS);
    ScaleStream<Shape::ROWS> tokens{a, token_row + scale_offset(a, tile.k_begin * PARTS), tile.rows};
    ScaleStream<Shape::SCALE_RUNS> weights{b, weight_row + scale_offset(b, tile.k_begin * PARTS), runs};
    const int k_end = tile.k_begin + tile.k_blocks - tile.spare_blocks;
    // As late as can be, with the addresses worked out. After the first tile it returns at once.
    pin(tokens.at), pin(weights.at);
    wait_for_prior_kernel();
#pragma unroll 1
    for (int k = tile.k_begin; k < k_end; ++k, ring.advance()) {
        ring.wait_until_empty();
#pragma unroll 1
        for (int part = 0; part < PARTS; ++part) {
            const u32 to = ring.scales() + part * Shape::PART_SCALE_BYTES,
                      weights_to = to + Shape::ROWS * sizeof(float);
            if constexpr (PATH == ScalePath::WIDENED) {
                tokens.copy_or_widen(to), weights.copy_or_widen(weights_to);
            } else {
                TOKEN_QUADS ? tokens.copy_quads(to) : tokens.copy_words(to);
                WEIGHT_QUADS ? weights.copy_quads(weights_to) : weights.copy_words(weights_to);
            }
            // A part past K holds zeros, and repeats the last scale.
            const int index = k * PARTS + part;
            if (PARTS > 1 && (index + 1) * (K_BLOCK_ELEMENTS<typename Shape::Format> / PARTS) >= params.tiling.k)
                continue;
            tokens.at += PATH == ScalePath::WIDENED ? scale_step(a, index) : a.column_stride;
            weights.at += PATH == ScalePath::WIDENED ? scale_step(b, index) : b.column_stride;
        }
        if (PATH == ScalePath::WIDENED) arrive_for_warp(ring.full());
        barrier_arrive_after_copies(ring.full());
    }
}

// For weights' scales of any type, and tokens' in FP32 or UE8M0X4. This lone warp's instructions bound small tiles, so
// one load brings the weights' for several blocks, and the tokens' for four. Each is asked for a round ahead.
template <class Shape, bool PACKED>
DEVICE void load_tile_short_scales(const Params& params, const Work& tile, StageRing<Shape>& ring) {
    constexpr int BLOCKS = Shape::SCALE_RUNS < 32 ? 32 / Shape::SCALE_RUNS : 1,
                  PER_LANE = ScaleStream<Shape::ROWS>::PER_LANE;
    const View &a = params.a_scales, &b = params.b_scales;
    const int lane = lane_index(), own_block = lane / Shape::SCALE_RUNS, run = lane % Shape::SCALE_RUNS;
    const int k_end = tile.k_begin + tile.k_blocks - tile.spare_blocks;
    const char* weight_row = weight_scale_row<Shape>(params, tile, run);
    const auto weight_bits = [&](int k) {
        return load_scale_bits(b.dtype, weight_row + scale_offset(b, smaller(k + own_block, k_end - 1)));
    };
    ScaleStream<Shape::ROWS> tokens{
        a, a.row(tile.batch, tile.m0 + lane) + (PACKED ? tile.k_begin / 4 : tile.k_begin) * a.column_stride, tile.rows};
    u32 words[PER_LANE] = {};
    wait_for_prior_kernel();
    u32 next_weight = weight_bits(tile.k_begin);
    if (PACKED) tokens.load_words(words);
#pragma unroll 1
    for (int k = tile.k_begin; k < k_end;) {
        const float weight = widen_scale(b.dtype, next_weight);
        const int own_k = k + own_block, round_end = smaller(k + BLOCKS, k_end);
        next_weight = weight_bits(round_end);
#pragma unroll 1
        for (; k < round_end; ++k, ring.advance()) {
            ring.wait_until_empty();
            PACKED ? tokens.store_bytes(ring.scales(), words, k % 4) : tokens.copy_words(ring.scales());
            if (k == own_k) store_shared(ring.scales() + (Shape::ROWS + run) * sizeof(float), weight);
            arrive_for_warp(ring.full());
            barrier_arrive_after_copies(ring.full());
            if (!PACKED || k % 4 == 3) tokens.at += a.column_stride;
            if (PACKED && k % 4 == 3 && k + 1 < k_end) tokens.load_words(words);
        }
    }
}

template <class Shape>
DEVICE void stage_spare_block(const Params& params, StageRing<Shape>& ring) {
    ring.wait_until_empty();
#pragma unroll 1
    for (int i = lane_index() * 4; i < Shape::SCALE_BYTES; i += 128) store_shared(ring.scales() + i, 0.0f);
    barrier_arrive(ring.full());
    if (!all_scales_are_fp32(params)) arrive_for_warp(ring.full());
    ring.advance();
}

template <class Shape>
DEVICE void load_scales(const Params& params) {
    const int lane = lane_index();
    TileQueue queue;
    Work tile = queue.take();
    if (Shape::SCALE_RUN > 1 && lane < tile.k_blocks - tile.spare_blocks)
        prefetch_to_l2(weight_scale_row<Shape>(params, tile, lane % Shape::SCALE_RUNS) +
                       scale_offset(params.b_scales, (tile.k_begin + lane) * Shape::Format::PARTS));

    for (StageRing<Shape> ring{params.pipeline}; tile.k_blocks; tile = queue.take()) {
        if constexpr (Shape::Format::GROUPS_ALONG_K || Shape::Format::PARTS > 1) tile.k_begin = uniform(tile.k_begin);
        constexpr bool HAS_FEW = Shape::Format::PARTS == 1 && Shape::SCALE_RUN > 1;
        if (HAS_FEW && !all_scales_are_fp32(params) && params.a_scales.dtype == FP32)
            load_tile_short_scales<Shape, false>(params, tile, ring);
        else if (HAS_FEW && !all_scales_are_fp32(params) && params.a_scales.dtype == UE8M0X4)
            load_tile_short_scales<Shape, true>(params, tile, ring);
        else if (!all_scales_are_fp32(params))
            load_tile_scales<Shape, ScalePath::WIDENED>(params, tile, ring);
        else if (Shape::ROWS > 32 && params.pipeline.scale_quads && uniform(tile.m0) % 4 == 0)
            load_tile_scales<Shape, ScalePath::QUADS>(params, tile, ring);
        else
            load_tile_scales<Shape, ScalePath::WORDS>(params, tile, ring);
#pragma unroll 1
        for (int i = 0; i < tile.spare_blocks; ++i) stage_spare_block(params, ring);
    }
}
