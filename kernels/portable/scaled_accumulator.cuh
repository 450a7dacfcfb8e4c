// A warp's accumulator for E4M3 or FP4 weights. The tensor cores sum what shares a scale, and that is scaled and added
// in FP32.
#pragma once
#include "portable/fragments.cuh"
#include "portable/ring.cuh"

template <class Shape>
struct ScaledAccumulator {
    static constexpr int DOWN = Shape::DOWN, ACROSS = Shape::ACROSS;
    static constexpr bool FP4 = Shape::Format::FP4;
    using Tokens = typename Shape::Tokens::Rows;
    using Weights = typename Shape::Weights::Rows;
    // Emulating the instruction costs little with a few tokens, so Hopper runs it there as the other cards do.
    using Codes = FourCodes<Shape::K_WARPS == 1 ? FP8_MMA_IS_NATIVE : HAS_FP8>;
    static_assert(Shape::DEPTH == Shape::K_WARPS);
    // Of this lane's first, in a stage.
    u32 token_offset, weight_offset, token_scale_offset, weight_scale_offset;
    typename Shape::Values values = {};

    DEVICE ScaledAccumulator(const Params& params, int warp) {
        const int lane = lane_index(), block = Shape::share_of_k(warp);
        const int token = Shape::first_token(warp), weight = Shape::first_weight(warp);
        token_offset =
            kept(Shape::tokens_in(params, 0) +
                 (is_in_eights(params) ? Tokens::offset(token + lane / 4, 8 * block + lane % 4 / 2) + lane % 2 * 8
                                       : Tokens::offset(token + lane / 16 * 8 + lane % 8, 8 * block + lane / 8 % 2)));
        weight_offset = kept(FP4 ? Weights::offset(weight + lane / 4, 4 * block) + lane % 4 * 4
                                 : Weights::offset(weight + lane % 16, 8 * block + lane / 16));
        const u32 scales = Shape::SCALES + block * Shape::parts(params) * Shape::PART_BYTES;
        token_scale_offset = kept(scales + (token + lane % 4 * 2) * sizeof(float));
        weight_scale_offset = kept(scales + (Shape::ROWS + weight + lane / 4) * sizeof(float));
    }

    DEVICE void add(const Params& params, Ring<Shape>& ring) {
        if (!FP4 && params.portable.token_parts == 1) {
            const auto end_loads = [&] { ring.end_loads(); };
            if (Shape::K_WARPS == 1 && params.b_scales.row_shift) {
                do add_block<4, false, true>(ring.to_use, end_loads);
                while (ring.step_quickly());
            } else {
                do add_block<4, false, false>(ring.to_use, end_loads);
                while (ring.step_quickly());
            }
            return;
        }
        ring.end_loads();
        is_in_eights(params) ? add_block<1, FP4, false>(ring.to_use, [] {})
                             : add_block<1, false, false>(ring.to_use, [] {});
    }

   private:
    // Then lane c of a quad has elements 8c to 8c + 7 of each 32, as plain FP4 lies.
    static DEVICE bool is_in_eights(const Params& params) { return FP4 && params.b.dtype != REPACKED_E2M1; }

    // A part is STEPS of 32 elements. If SHARED, the tile's weights have one scale.
    template <int STEPS, bool IN_EIGHTS, bool SHARED, class Meanwhile>
    DEVICE void add_block(u32 stage, Meanwhile meanwhile) {
        const u32 tokens = stage + token_offset, weights = stage + weight_offset;
        u32 scales = stage;
#pragma unroll 1
        for (int first = 0; first < 4; first += STEPS, scales += Shape::PART_BYTES) {
            typename Shape::Values products = {};
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                Codes columns[ACROSS][2], rows[4];
                load_tokens<IN_EIGHTS>(columns, tokens ^ 32 * (first + step));
#pragma unroll
                for (int i = 0; i < DOWN; ++i) {
                    load_weights<!IN_EIGHTS>(rows,
                                             (weights ^ (FP4 ? 16 : 32) * (first + step)) + 16 * i * Weights::PITCH);
#pragma unroll
                    for (int j = 0; j < ACROSS; ++j) multiply_codes(products[i][j], rows, columns[j]);
                }
                if (step == 0) meanwhile();
            }
            promote<SHARED>(products, scales);
        }
    }

    template <bool IN_EIGHTS>
    static DEVICE void load_tokens(Codes (&columns)[ACROSS][2], u32 from) {
#pragma unroll
        for (int j = 0; j < ACROSS; j += 2, from += 16 * Tokens::PITCH) {
            int4 words;
            if constexpr (IN_EIGHTS) {
                const float2 first = load_shared2(from), second = load_shared2(from + 8 * Tokens::PITCH);
                words = {__float_as_int(first.x), __float_as_int(first.y), __float_as_int(second.x),
                         __float_as_int(second.y)};
            } else {
                words = load_matrices(from);
            }
            columns[j][0] = Codes::of_e4m3(words.x), columns[j][1] = Codes::of_e4m3(words.y);
            columns[j + 1][0] = Codes::of_e4m3(words.z), columns[j + 1][1] = Codes::of_e4m3(words.w);
        }
    }

    template <bool REPACKED>
    static DEVICE void load_weights(Codes (&rows)[4], u32 from) {
        if constexpr (FP4) {
            Codes::template of_e2m1<REPACKED>(load_shared_word(from), rows[0], rows[2]);
            Codes::template of_e2m1<REPACKED>(load_shared_word(from + 8 * Weights::PITCH), rows[1], rows[3]);
        } else {
            const int4 words = load_matrices(from);
            rows[0] = Codes::of_e4m3(words.x), rows[1] = Codes::of_e4m3(words.y);
            rows[2] = Codes::of_e4m3(words.z), rows[3] = Codes::of_e4m3(words.w);
        }
    }

    template <bool SHARED>
    DEVICE void promote(const typename Shape::Values& products, u32 scales) {
        float of_weights[2 * DOWN];
#pragma unroll
        for (int i = 0; i < 2 * DOWN; ++i)
            of_weights[i] = !SHARED ? load_shared(scales + weight_scale_offset + 8 * i * sizeof(float))
                            : i     ? of_weights[0]
                                    : load_shared(scales + Shape::SCALES + Shape::ROWS * sizeof(float));
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) {
            const float2 of_tokens = load_shared2(scales + token_scale_offset + 8 * j * sizeof(float));
#pragma unroll
            for (int at = 0; at < 4 * DOWN; ++at) {
                float& sum = values[at / 4][j][at % 4];
                sum = fmaf(products[at / 4][j][at % 4], (at % 2 ? of_tokens.y : of_tokens.x) * of_weights[at / 2], sum);
            }
        }
    }
};
