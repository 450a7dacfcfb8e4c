// A warp's 16 rows of weights times a tile's tokens, from stages that TMA has swizzled.
#pragma once
#include "formats/fp4.cuh"
#include "params/product.cuh"
#include "sm120/block_scaled_mma.cuh"
#include "sm90/mixed/shape.cuh"

template <class Shape>
struct BlockScaledAccumulator {
    // Tokens go in runs of so many fragments, whose instructions hide each other's latency. The tallest tile has
    // registers for only two.
    static constexpr int FRAGMENTS = Shape::ROWS / 8, RUN = FRAGMENTS == 8 ? 4 : 2;
    static constexpr int PARTS_IN_BLOCK = Shape::Format::PARTS / Shape::Format::TOKEN_BLOCKS,
                         STEPS = 4 / PARTS_IN_BLOCK;
    const Params& params;
    const int warp, lane = lane_index();
    float values[4 * FRAGMENTS] = {};

    // `left` elements remain of K, and `rows` tokens are live.
    DEVICE void add(u32 stage, u32 scales, int left, int rows) {
#pragma unroll 1
        for (int part = 0; part < Shape::Format::PARTS; ++part, scales += Shape::PART_SCALE_BYTES, left -= 32 * STEPS) {
            // The spare bytes of a last word may hold NaN.
            const u32 live_bytes = ~0u >> 8 * (3 - clamped((left - 1) >> 5, 3));
            const int block = part / PARTS_IN_BLOCK, first_step = part % PARTS_IN_BLOCK * STEPS;
            u32 weights[STEPS][4];
#pragma unroll
            for (int step = 0; step < STEPS; ++step) load_weights(weights[step], stage, 4 * block + first_step + step);
            const u32 own = scales + (Shape::ROWS + 16 * warp) * sizeof(float);
            Weights loaded = {weights};
            if constexpr (Shape::PACKED_WEIGHTS)
                loaded.packed = load_shared_word(own + scaled_row(lane) * sizeof(u32)) & live_bytes;
            else
                loaded.upper = load_shared(own + lane / 4 * sizeof(float)),
                loaded.lower = load_shared(own + (lane / 4 + 8) * sizeof(float));
            const u32 tokens = stage + block * Shape::TOKEN_BLOCK_BYTES +
                               (swizzled_chunk(lane / 16 * 8 + lane % 8, lane / 8 % 2) ^ 32 * first_step);
#pragma unroll
            for (int first = 0; first < FRAGMENTS; first += RUN)
                if (8 * first < rows)
                    add_run(values + 4 * first, loaded, tokens + 8 * first * BLOCK_K,
                            scales + 8 * first * sizeof(float), live_bytes);
        }
    }

   private:
    // With their scales for the instruction, or for the sums of the lane's two rows.
    struct Weights {
        const u32 (*codes)[4];
        u32 packed = UE8M0_ONE * 0x01010101;
        float upper = 1, lower = 1;
    };

    DEVICE void load_weights(u32 (&codes)[4], u32 stage, int step) const {
        const u32 rows = stage + Shape::A_BYTES + 16 * warp * BLOCK_K;
        if constexpr (Shape::Format::FP4) {
            const Fp4Tables tables = Fp4Tables::lowered_by(FOLDED_TOP);
#pragma unroll
            for (int lower = 0; lower < 2; ++lower) {
                const u32 from = rows + swizzled_chunk(lane / 4 + 8 * lower, step);
                if (params.b.dtype == REPACKED_E2M1)
                    tables.expand_repacked(load_shared_word(from + lane % 4 * 4), codes[lower], codes[lower + 2]);
                else
                    tables.expand(load_shared_half(from + lane % 4 * 2) | load_shared_half(from + 8 + lane % 4 * 2)
                                                                              << 16,
                                  codes[lower], codes[lower + 2]);
            }
        } else {
            const int4 words = load_matrices(rows + swizzled_chunk(lane % 16, 2 * step + lane / 16));
            codes[0] = words.x, codes[1] = words.y, codes[2] = words.z, codes[3] = words.w;
        }
    }

    DEVICE void add_run(float* sums, const Weights& weights, u32 tokens, u32 scales, u32 live_bytes) const {
        float products[4 * RUN] = {};
        u32 packed[RUN];
#pragma unroll
        for (int i = 0; i < RUN && Shape::PACKED_TOKENS; ++i)
            packed[i] = load_shared_word(scales + (8 * i + scaled_column(lane)) * sizeof(u32)) & live_bytes;
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const auto multiply = [&](int i, u32 low, u32 high) {
                mma_block_scaled((Shape::PACKED_TOKENS ? sums : products) + 4 * i, weights.codes[step], low, high,
                                 weights.packed >> 8 * step & 255,
                                 Shape::PACKED_TOKENS ? packed[i] >> 8 * step & 255 : UE8M0_ONE);
            };
#pragma unroll
            for (int i = 0; i < RUN; i += 2) {
                const int4 words = load_matrices((tokens ^ 32 * step) + 8 * i * BLOCK_K);
                multiply(i, words.x, words.y), multiply(i + 1, words.z, words.w);
            }
        }
        if constexpr (Shape::PACKED_TOKENS) return;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const float2 pair = load_shared2(scales + (8 * i + lane % 4 * 2) * sizeof(float));
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float scale = (j % 2 ? pair.y : pair.x) * (j / 2 ? weights.lower : weights.upper);
                sums[4 * i + j] = fmaf(products[4 * i + j], scale, sums[4 * i + j]);
            }
        }
    }
};
