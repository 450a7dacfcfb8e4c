// A mixed-input kernel's tile and stages.
#pragma once
#include "sm90/pipeline.cuh"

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
};

// The rows of B behind a tile's columns: two halves, which in a gated tile may be its gate rows and its up rows.
template <class Shape>
struct WeightRows {
    static constexpr int HALF = 128;
    int first, gap = 0;  // the second half starts `gap` rows after the first one's end
    int live[2];

    DEVICE WeightRows(const Params& params, const Tile& tile) : first(tile.n0) {
        const Activation& activation = params.activation;
        live[0] = params.tiling.n - first, live[1] = live[0] - HALF;
        if (!Shape::GATED || !activation.apart) return;
        const int hidden = tile.n0 / 2;
        first = hidden + activation.run.quotient(hidden) * activation.run.value, gap = activation.run.value - HALF;
        live[0] = live[1] = activation.width - hidden;
    }

    DEVICE int of_column(int column) const { return first + column + (Shape::GATED && column >= HALF ? gap : 0); }
    DEVICE int existing(const Params& params, int column) const {
        return smaller(of_column(column), params.tiling.n - 1);
    }
};

// Of eight swizzled rows, the one that a quad of lanes takes when each lane moves 16 bytes. Two neighbouring quads are
// served together, and would meet in the same banks on neighbouring rows.
DEVICE int spread_row(int quad) { return quad % 2 * 4 + quad / 2; }
DEVICE int quad_of_spread_row(int row) { return row % 4 * 2 + row / 4; }

DEVICE u32 swizzled_chunk(int row, int chunk) { return row * BLOCK_K + (chunk ^ row % 8) * 16; }
