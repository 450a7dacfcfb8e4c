// A warp's accumulator for 16-bit operands, which the tensor cores keep all the way.
#pragma once
#include "portable/ring.cuh"
#include "ptx/mma.cuh"

// A warp's squares of 16 rows and 16 elements in a block of K, as ldmatrix reads them.
template <class Loads>
struct Squares {
    // The lane gives the address of one line of the 8x8 matrix at (row, k).
    static DEVICE u32 offset(bool transposed, int row, int k) {
        const int line = lane_index() % 8;
        return kept(transposed ? Loads::Turned::offset(k + line, row / 8) : Loads::Rows::offset(row + line, k / 8));
    }

    template <bool TRANSPOSED>
    static DEVICE int4 load(u32 first, int down, int along_k) {
        if (TRANSPOSED) return load_matrices_transposed((first ^ 32 * down) + 16 * along_k * Loads::Turned::PITCH);
        return load_matrices((first ^ 32 * along_k) + 16 * down * Loads::Rows::PITCH);
    }
};

template <class Shape>
struct SixteenBitAccumulator {
    using Tokens = Squares<typename Shape::Tokens>;
    using Weights = Squares<typename Shape::Weights>;
    static_assert(Shape::DEPTH == Shape::K_WARPS && Shape::DOWN <= 4 && Shape::ACROSS <= 8);
    u32 token_offset, weight_offset;
    typename Shape::Values values = {};

    DEVICE SixteenBitAccumulator(const Params& params, int warp) {
        const int odd = lane_index() & 8, upper = lane_index() / 16 * 8, k = Shape::share_of_k(warp) * Shape::BLOCK;
        token_offset = Tokens::offset(params.pipeline.a.transposed, Shape::first_token(warp) + upper, k + odd);
        weight_offset = Weights::offset(params.pipeline.b.transposed, Shape::first_weight(warp) + odd, k + upper);
    }

    // Each run-time choice in turn becomes a constant.
    template <bool... CHOICES>
    DEVICE void add(const Params& params, Ring<Shape>& ring) {
        constexpr int MADE = sizeof...(CHOICES);
        if constexpr (MADE == 3) {
            do add_block<CHOICES...>(params, ring);
            while (ring.step_quickly());
        } else if constexpr (StageLoads<Shape>::DECODES && MADE != 1) {
            add<CHOICES..., false>(params, ring);
        } else {
            const int choices[] = {params.a.dtype == FP16, params.pipeline.a.transposed, params.pipeline.b.transposed};
            choices[MADE] ? add<CHOICES..., true>(params, ring) : add<CHOICES..., false>(params, ring);
        }
    }

   private:
    template <bool IS_FP16, bool A_TRANSPOSED, bool B_TRANSPOSED>
    DEVICE void add_block(const Params& params, Ring<Shape>& ring) {
        const u32 tokens = Shape::tokens_in(params, ring.to_use) + token_offset, weights = ring.to_use + weight_offset;
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            int4 columns[Shape::ACROSS / 2];
#pragma unroll
            for (int j = 0; j < Shape::ACROSS / 2; ++j)
                columns[j] = Tokens::template load<A_TRANSPOSED>(tokens, j, step);
#pragma unroll
            for (int i = 0; i < Shape::DOWN; ++i) {
                const int4 words = Weights::template load<B_TRANSPOSED>(weights, i, step);
                const u32 rows[4] = {u32(words.x), u32(words.y), u32(words.z), u32(words.w)};
#pragma unroll
                for (int j = 0; j < Shape::ACROSS; ++j) {
                    const int4 both = columns[j / 2];
                    const u32 low = j % 2 ? both.z : both.x, high = j % 2 ? both.w : both.y;
                    IS_FP16 ? mma_fp16(values[i][j], rows, low, high) : mma_bf16(values[i][j], rows, low, high);
                }
            }
            if (step == 0) ring.end_loads();
        }
    }
};
