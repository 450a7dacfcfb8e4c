// The main loop for up to 16 tokens. Decoding sets its pace, so it takes the fewest instructions: warps multiply the
// bare codes by mma.sync, which waits for no other warp, and scale the few sums in FP32. The weights stay exact.
#pragma once
#include "ptx/mma.cuh"
#include "sm90/mixed/shape.cuh"
#include "sm90/weight_only/shape.cuh"

template <class Shape>
struct MmaLoop {
    static constexpr int VALUES = Shape::ROWS / 2;
    WeightOnlyRing panels, stages;

    // A warpgroup always has the same places in the rings, whose lengths K_WAYS divides.
    DEVICE void multiply(auto& decoder, const Work& tile, float* sums, int way) {
        uniform(tile.rows) > 8 ? multiply_as<2>(decoder, tile, sums, way) : multiply_as<1>(decoder, tile, sums, way);
    }

   private:
    template <int FRAGMENTS>
    DEVICE void multiply_as(auto& decoder, const Work& tile, float* sums, int way) {
        const int k_begin = uniform(tile.k_begin);
#pragma unroll 1
        for (int k = 0; k < tile.k_blocks; ++k, panels.advance(), stages.advance()) {
            if (Shape::K_WAYS > 1 && panels.stage % Shape::K_WAYS != way) continue;
            panels.wait_until_full();
            decoder.template open<UNSCALED>(panels.start(), k_begin + k);
            stages.wait_until_full();
            add_block<FRAGMENTS>(decoder, sums);
            fence_for_tma();  // it refills what ordinary loads have read
            __syncwarp();
            if (lane_index() < 2) barrier_arrive(lane_index() ? stages.empty() : panels.empty());
        }
    }

    template <int FRAGMENTS, class Decoder>
    DEVICE void add_block(Decoder& decoder, float* sums) const {
        const u32 tokens = shared_base() + stages.start() + swizzled_chunk(lane_index() % 8, lane_index() / 8);
        int4 columns[FRAGMENTS];
        // The second are the sums of the tokens, for an offset.
        float products[FRAGMENTS][4], totals[FRAGMENTS][4];
#pragma unroll
        for (int step = 0; step < 4 * Shape::CHUNKS; ++step) {
            // Else ptxas works out all of a block's scales and offsets first, and spills.
            if (Shape::Type::IS_GGUF && step && step % (Decoder::HAS_OFFSETS ? 2 : 4) == 0) __syncwarp();
            if (step % 4 == 0) decoder.template fetch<UNSCALED>(step / 4);
            u32 codes[4];
            decoder.template decode<UNSCALED>(codes, step);
#pragma unroll
            for (int i = 0; i < FRAGMENTS; ++i) {
                if (step % 2 == 0)
                    columns[i] =
                        load_matrices((tokens ^ step % 4 * 32) + step / 4 * Shape::CHUNK_BYTES + 8 * i * BLOCK_K);
#pragma unroll
                for (int j = 0; j < 4; ++j)
                    if (step % Decoder::SHARING_STEPS == 0) products[i][j] = totals[i][j] = 0;
                const u32 low = step % 2 ? columns[i].z : columns[i].x, high = step % 2 ? columns[i].w : columns[i].y;
                mma_bf16(products[i], codes, low, high);
                if (Decoder::HAS_OFFSETS) mma_bf16(totals[i], {BF16_ONES, BF16_ONES, BF16_ONES, BF16_ONES}, low, high);
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    if ((step + 1) % Decoder::SHARING_STEPS) break;
                    const float2 factors = decoder.factors(step, j / 2);
                    sums[4 * i + j] = fmaf(products[i][j], factors.x, sums[4 * i + j]);
                    if (Decoder::HAS_OFFSETS) sums[4 * i + j] = fmaf(totals[i][j], factors.y, sums[4 * i + j]);
                }
            }
        }
    }
};
