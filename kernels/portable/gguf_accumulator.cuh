// A warp's accumulator for GGUF weights. The tensor cores sum each block's codes times the tokens, and that is scaled
// and added in FP32.
#pragma once
#include "portable/gguf_blocks.cuh"
#include "portable/ring.cuh"
#include "ptx/mma.cuh"

template <class Shape>
struct GgufAccumulator {
    using Block = typename Shape::Format::Block;
    using Tokens = typename Shape::Tokens::Rows;
    static constexpr int DOWN = Shape::DOWN, ACROSS = Shape::ACROSS, TOKEN_BYTES = Shape::Format::STORED_BYTES;
    static constexpr int BLOCKS = Shape::ELEMENTS / 32 / Shape::K_WARPS;
    const int warp;
    typename Shape::Values values = {};

    DEVICE GgufAccumulator(const Params&, int warp) : warp(warp) {}

    DEVICE void add(const Params& params, Ring<Shape>& ring) {
        do add_stage(params, ring, ring.to_use);
        while (ring.step_quickly());
    }

   private:
    DEVICE void add_stage(const Params& params, Ring<Shape>& ring, u32 stage) {
        const int g = lane_index() / 4, c = lane_index() % 4, first = Shape::share_of_k(warp) * BLOCKS;
        u32 rows[2 * DOWN];
#pragma unroll
        for (int i = 0; i < 2 * DOWN; ++i)
            rows[i] = load_shared_word(stage + Shape::Weights::STARTS + 4 * (Shape::first_weight(warp) + 8 * i + g));
#pragma unroll
        for (int own = 0; own < BLOCKS; ++own) {
            const int block = first + own;
            uint2 columns[ACROSS][2];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const u32 byte = (32 * block + 16 * half + 4 * c) * TOKEN_BYTES;
                const u32 from = Shape::tokens_in(params, stage) +
                                 Tokens::offset(Shape::first_token(warp) + g, byte / 16) + byte % 16;
#pragma unroll
                for (int j = 0; j < ACROSS; ++j) columns[j][half] = load_four(from + 8 * j * Tokens::PITCH);
            }
#pragma unroll
            for (int i = 0; i < DOWN; ++i) {
                Block top, bottom;
                top.load(rows[2 * i] + block * Block::BYTES, c), bottom.load(rows[2 * i + 1] + block * Block::BYTES, c);
#pragma unroll
                for (int j = 0; j < ACROSS; ++j) add_product(values[i][j], top, bottom, columns[j]);
            }
            if (own == 0) ring.end_loads();
        }
    }

    // The even two and the odd two.
    static DEVICE uint2 load_four(u32 from) {
        if constexpr (TOKEN_BYTES == 4) {
            const float4 four = load_shared4(from);
            return {pack_bf16(four.x, four.z), pack_bf16(four.y, four.w)};
        }
        const float2 pairs = load_shared2(from);
        const u32 first = __float_as_uint(pairs.x), second = __float_as_uint(pairs.y);
        return {permute_bytes(first, second, 0x5410), permute_bytes(first, second, 0x7632)};
    }

    static DEVICE void add_product(float (&sums)[4], const Block& top, const Block& bottom, const uint2 (&columns)[2]) {
        float product[4] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half)
            mma_bf16(product, {top.pairs[half][0], bottom.pairs[half][0], top.pairs[half][1], bottom.pairs[half][1]},
                     columns[half].x, columns[half].y);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = fmaf(product[i], i < 2 ? top.scale : bottom.scale, sums[i]);
    }
};
