// The warp that puts each stage's scales beside it, as FP32, from any format and strides.
//
// It shares a scheduler with math warps, and a 64-bit multiply (IMAD.WIDE) there holds up the tensor core: three for
// each stage slow a 128x256 tile by 8%. So its loops only add.
#pragma once
#include "format/scales.cuh"
#include "hopper/pipeline.cuh"

enum class ScalePath { QUADS, WORDS, WIDENED };

// Walks along K through the scales of rows lane, lane + 32, ... that are below `live`.
template <int ROWS>
struct ScaleStream {
    static constexpr int PER_LANE = (ROWS + 31) / 32;
    const View& scales;
    const char* at;
    int live;

    DEVICE void copy_words(u32 to) {
        const char* from = at;
        copy_rows<PER_LANE>(to, 0, from);
        at += scales.column_stride;
    }

    // The rows lie side by side in memory, and `at` is that of row 4 * lane.
    DEVICE void copy_quads(u32 to) {
#pragma unroll
        for (int first = 0; first < ROWS; first += 128) {
            const int row = first + 4 * lane_index();
            copy_quad_async(to + row * sizeof(float), at + first * sizeof(float),
                            smaller(live - row, 4) * int(sizeof(float)));
        }
        at += scales.column_stride;
    }

    DEVICE void copy_or_widen(u32 to, int k_block) {
        constexpr int IN_FLIGHT = PER_LANE > 4 ? PER_LANE / 2 : PER_LANE;  // as many as the registers allow
        const char* from = at;
#pragma unroll 1
        for (int first = 0; first < PER_LANE; first += IN_FLIGHT) {
            if (scales.dtype == FP32) {
                copy_rows<IN_FLIGHT>(to, first, from);
                continue;
            }
            u32 bits[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i, step_down(from))
                bits[i] = load_short_scale_if(has(first + i), scales.dtype, from);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                if (has(first + i)) store_shared(target(to, first + i), widen_short_scale(scales.dtype, bits[i]));
        }
        at += scale_step(scales, k_block);
    }

   private:
    DEVICE bool has(int i) const { return 32 * i + lane_index() < live; }
    static DEVICE u32 target(u32 to, int i) { return to + (32 * i + lane_index()) * sizeof(float); }

    // Hidden from the compiler, which would otherwise keep an offset for each row in registers that this warp lacks.
    DEVICE void step_down(const char*& from) const {
        asm volatile("add.s64 %0, %0, %1;" : "+l"(from) : "l"(scales.stride_of_32_rows));
    }

    template <int COUNT>
    DEVICE void copy_rows(u32 to, int first, const char*& from) const {
#pragma unroll
        for (int i = first; i < first + COUNT; ++i, step_down(from)) copy_word_async_if(has(i), target(to, i), from);
    }
};

DEVICE void arrive_after_stores(u32 barrier) {
    __syncwarp();
    if (lane_index() == 0) barrier_arrive(barrier);
}

// Dead rows keep whatever the stage held: a scale reaches only its own row, which is never stored.
template <class Shape, ScalePath PATH>
DEVICE void load_tile_scales(const Params& params, const Tile& tile, const char* weight_row, StageRing<Shape>& ring) {
    const View &a = params.a_scales, &b = params.b_scales;
    const int first_row = tile.m0 + lane_index() * (PATH == ScalePath::QUADS ? 4 : 1);
    ScaleStream<Shape::ROWS> tokens{a, a.row(tile.batch, first_row) + scale_offset(a, tile.k_begin), tile.rows};
    ScaleStream<Shape::SCALE_RUNS> weights{b, weight_row + scale_offset(b, tile.k_begin), Shape::SCALE_RUNS};
    const int k_end = smaller(tile.k_begin + tile.k_blocks, params.tiling.k_blocks);
    // As late as can be, with the addresses worked out. After the first tile it returns at once.
    pin(tokens.at), pin(weights.at);
    wait_for_prior_kernel();
#pragma unroll 1
    for (int k = tile.k_begin; k < k_end; ++k, ring.advance()) {
        ring.wait_until_empty();
        if constexpr (PATH == ScalePath::WIDENED) {
            tokens.copy_or_widen(ring.token_scales(), k);
            weights.copy_or_widen(ring.weight_scales(), k);
            arrive_after_stores(ring.full());
        } else {
            PATH == ScalePath::QUADS ? tokens.copy_quads(ring.token_scales()) : tokens.copy_words(ring.token_scales());
            weights.copy_words(ring.weight_scales());
        }
        barrier_arrive_after_copies(ring.full());
    }
}

// For a block past K, which only makes up the kernel's minimum.
template <class Shape>
DEVICE void stage_zero_scales(const Params& params, StageRing<Shape>& ring) {
    ring.wait_until_empty();
#pragma unroll 1
    for (int i = lane_index() * 4; i < Shape::SCALE_BYTES; i += 128) store_shared(ring.token_scales() + i, 0.0f);
    barrier_arrive(ring.full());
    if (!all_scales_are_fp32(params)) arrive_after_stores(ring.full());
    ring.advance();
}

template <class Shape>
DEVICE void load_scales(const Params& params) {
    const int lane = lane_index();
    const auto weight_row = [&](const Tile& tile) {
        const int column = tile.n0 + lane % Shape::SCALE_RUNS * Shape::SCALE_RUN;
        return scale_row(params.b_scales, tile.group, smaller(column, params.tiling.n - 1));
    };
    TileQueue queue;
    Tile tile = queue.take();
    if (lane < smaller(tile.k_blocks, params.tiling.k_blocks))
        prefetch_to_l2(weight_row(tile) + scale_offset(params.b_scales, tile.k_begin + lane));

    for (StageRing<Shape> ring{params.staging}; tile.k_blocks; tile = queue.take()) {
        if (!all_scales_are_fp32(params))
            load_tile_scales<Shape, ScalePath::WIDENED>(params, tile, weight_row(tile), ring);
        else if (Shape::ROWS > 32 && params.staging.token_scale_quads && uniform(tile.m0) % 4 == 0)
            load_tile_scales<Shape, ScalePath::QUADS>(params, tile, weight_row(tile), ring);
        else
            load_tile_scales<Shape, ScalePath::WORDS>(params, tile, weight_row(tile), ring);
        if (Shape::MIN_K_BLOCKS > 1 && params.tiling.k_blocks == 1) stage_zero_scales(params, ring);
    }
}
