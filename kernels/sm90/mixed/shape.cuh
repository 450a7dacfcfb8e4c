// A mixed-input kernel's tile and stages.
#pragma once
#include "sm90/pipeline.cuh"
#include "sm90/weight_rows.cuh"

template <class Format_, int ROWS_, int COLUMNS_, int CONSUMER_WARPS_, bool GATED_>
struct MixedShape {
    using Format = Format_;
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, CONSUMER_WARPS = CONSUMER_WARPS_, TOKEN_PRODUCERS = 5;
    static constexpr int SLABS = COLUMNS / (16 * CONSUMER_WARPS);
    static constexpr bool GATED = GATED_, STORES_BY_TMA = false;
    // With more rows, quantising them again for each tile would cost more than a launch. A gated kernel quantises one.
    static constexpr bool MAY_QUANTIZE = Format::SCALED && ROWS <= (GATED ? 32 : 16);
    // See Fp4Accumulator.
    static constexpr bool REORDERS = Format::FP4 && Format::PARTS == 2 && ROWS <= 32;
    // Where a block's rows share one scale, the producers multiply the tokens' by it.
    static constexpr bool SHARES_SCALES = Format::FP4 && Format::PARTS == 2 && !REORDERS;
    // Each block of FP4 is expanded while the one before is multiplied. With two slabs, that loses.
    static constexpr bool EXPANDS_AHEAD = SHARES_SCALES && SLABS == 1;
    // Then the producers bring only scales.
    static constexpr bool TOKENS_BY_TMA = !GATED && !MAY_QUANTIZE && !REORDERS;
    static constexpr int TOKEN_BLOCK_BYTES = ROWS * BLOCK_K, A_BYTES = Format::TOKEN_BLOCKS * TOKEN_BLOCK_BYTES;
    static constexpr int STAGE_BYTES = A_BYTES + COLUMNS * BLOCK_K;
    // The K blocks of weights that may be asked for before the producers have made their first requests. More would
    // only queue up in front of those, and no stage could be used until nearly all had come.
    static constexpr int HEAD_START = 256 / COLUMNS;

    // A stage's scales are the tokens' for each part, and then the weights'. E4M3 has one for each part and each run
    // of SCALE_RUN rows. FP4 has two FoldedScales for each row, and then their Folding.
    static constexpr int SCALE_RUN = 16, SCALE_RUNS = COLUMNS / SCALE_RUN;
    static constexpr int WEIGHT_SCALES = Format::PARTS * ROWS * sizeof(float), FOLDING = WEIGHT_SCALES + 16 * COLUMNS;
    static constexpr int SCALE_BYTES =
        Format::FP4 ? FOLDING + 16 : WEIGHT_SCALES + Format::PARTS * SCALE_RUNS * sizeof(float);

    // The operand warp, and one producer.
    static DEVICE int stage_arrivals(const Params&) { return 2; }
};

// Of eight swizzled rows, the one that a quad of lanes takes when each lane moves 16 bytes. Two neighbouring quads are
// served together, and would meet in the same banks on neighbouring rows.
DEVICE int spread_row(int quad) { return quad % 2 * 4 + quad / 2; }
DEVICE int quad_of_spread_row(int row) { return row % 4 * 2 + row / 4; }
