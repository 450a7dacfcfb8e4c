// The tile of a wide gated kernel. A stage's weights are four runs of 64 rows: gate, up, gate, up. So each piece of 128
// columns has the gate value and the up value of a hidden one in the same thread.
#pragma once
#include "sm90/pipeline.cuh"
#include "sm90/weight_rows.cuh"

template <class Format>
struct WideGatedShape : TileShape<Format, 128, 256, 8> {
    static constexpr int SCALE_RUN = 64, SCALE_RUNS = 4, TOKEN_PRODUCERS = 2, HEAD_START = -1;
    static constexpr bool GATED = true, TOKENS_BY_TMA = false;

    // The operand warp, the copies of each lane of both token producers, and their own stores.
    static DEVICE int stage_arrivals(const Params& params) {
        return 1 + TOKEN_PRODUCERS * (32 + (Format::SCALED && !all_scales_are_fp32(params)));
    }

    // As WeightRows counts them.
    static DEVICE int column_of_run(int run) { return run % 2 * 128 + run / 2 * SCALE_RUN; }

    // TMA is slow over rows past a tensor's edge, so a low tile is gathered even if its tokens follow each other.
    static DEVICE bool gathers(const Params& params, int rows) { return params.mixed.sources.base || rows < 128; }
};
