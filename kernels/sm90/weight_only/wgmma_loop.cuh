// The main loop for many tokens. A warpgroup decodes a chunk into wgmma's registers while the tensor cores multiply the
// one before. Scales go into the decoded values, so nothing is promoted.
#pragma once
#include "ptx/wgmma.cuh"
#include "sm90/weight_only/shape.cuh"

template <class Shape>
struct WgmmaLoop {
    // A tile's wgmmas are only as wide as its live rows need.
    static constexpr int WIDTH_STEP = Shape::ROWS < 64 ? Shape::ROWS : Shape::ROWS / 4, VALUES = Shape::ROWS / 2;
    // Where registers are short, there are enough other warpgroups to fill in.
    static constexpr int BUFFERS = Shape::GATED || Shape::ROWS <= 32 ? 1 : 2;
    // A warp stalls while its wgmmas wait for the tensor cores, which can hide the latency of the next chunk's loads.
    static constexpr bool FETCHES_AHEAD = !Shape::Type::IS_GGUF && Shape::ROWS < 256;
    WeightOnlyRing panels, stages;

    DEVICE void multiply(auto& decoder, const Work& tile, float* sums, int) {
        if constexpr (Shape::Type::HAS_USUAL_WAY)
            if (decoder.is_usual()) return multiply_as<ROUNDED_USUAL>(decoder, tile, sums);
        multiply_as<ROUNDED>(decoder, tile, sums);
    }

   private:
    template <Decoding WAY>
    DEVICE void multiply_as(auto& decoder, const Work& tile, float* sums) {
        const int rows = uniform(tile.rows), k_begin = uniform(tile.k_begin);
        u32 registers[BUFFERS][16] = {}, last_stage = 0;  // the barrier that frees it
        const auto fetch = [&](int k, int chunk) {
            if (chunk == 0) panels.wait_until_full(), decoder.template open<WAY>(panels.start(), k_begin + k);
            decoder.template fetch<WAY>(chunk);
        };
        pin<VALUES>(sums);
        if (FETCHES_AHEAD) fetch(0, 0);
#pragma unroll 1
        for (int k = 0; k < tile.k_blocks; ++k) {
#pragma unroll
            for (int chunk = 0; chunk < Shape::CHUNKS; ++chunk) {
                const int in_stage = chunk % Shape::STAGE_CHUNKS;
                const bool is_last = chunk == Shape::CHUNKS - 1;
                if (!FETCHES_AHEAD) fetch(k, chunk);
                if (BUFFERS == 1) finish_products(), pin<16>(registers[0]);
#pragma unroll
                for (int step = 0; step < 4; ++step)
                    decoder.template decode<WAY>(registers[chunk % BUFFERS] + 4 * step, 4 * chunk + step);
                pin<16>(registers[chunk % BUFFERS]);
                if (is_last && Shape::BY_TMA) fence_for_tma();  // it refills the codes, which ordinary loads have read
                if (is_last) arrive_for_warp(panels.empty()), panels.advance();
                if (FETCHES_AHEAD && (!is_last || k + 1 < tile.k_blocks)) fetch(k + is_last, is_last ? 0 : chunk + 1);
                // Its branch keeps ptxas from moving the next wait into the decoding.
                if (in_stage == 0) stages.wait_until_full();
                if (Shape::GATED && in_stage == 0) fence_for_tma();  // ordinary copies have filled it
                if (BUFFERS == 2) finish_products(), pin<16>(registers[(chunk + 1) % 2]);
                if (in_stage == 0 && last_stage) arrive_for_warp(last_stage);
                start<Shape::ROWS>(rows, sums, registers[chunk % BUFFERS],
                                   descriptor_start(shared_base() + stages.start() + in_stage * Shape::CHUNK_BYTES));
                if (in_stage == Shape::STAGE_CHUNKS - 1) last_stage = stages.empty(), stages.advance();
            }
        }
        finish_product<Shape::ROWS>(sums);
        pin<16>(registers[BUFFERS - 1]);
        arrive_for_warp(last_stage);
    }

    template <int WIDTH>
    static DEVICE void start(int rows, float* sums, u32 (&weights)[16], u32 tokens) {
        if constexpr (WIDTH > WIDTH_STEP)
            if (rows <= WIDTH - WIDTH_STEP) return start<WIDTH - WIDTH_STEP>(rows, sums, weights, tokens);
        start_bf16_product<WIDTH>(sums, weights, tokens);
    }
};
