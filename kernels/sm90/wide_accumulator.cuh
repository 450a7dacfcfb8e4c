// How a wide kernel's warpgroup adds a piece of a K block to its accumulator, in each format.
//
// `add` calls back at three points: `started` when the tensor cores have work and the retired sums are still whole,
// `last_started` when they have the last of it, and `finished` when the stage is no longer needed.
#pragma once
#include "formats/quad.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/product_16bit.cuh"

// Where a thread finds its part of a stage.
struct StagePlace {
    u32 tokens, weights;  // descriptors
    u32 token_scales, weight_scales;
};

// In a halved tile, both warpgroups take the first 64 rows, and each sees its own piece as the last. By value, these
// arguments make the largest tile spill.
template <class Shape, int WIDTH, bool HALVED>
DEVICE StagePlace place_in_stage(const StageRing<Shape>& ring, const u32& first_stage, const u32& own_scale,
                                 const int& warp) {
    const int row_shift = HALVED ? warp / 4 * 64 : 0, column = HALVED ? (warp / 4 - 1) * WIDTH : 0;
    const u32 start = first_stage + ring.stage * (Shape::STAGE_BYTES / DESCRIPTOR_UNIT);
    return {start + (warp / 4 * 64 - row_shift) * ROW_UNITS, start + (Shape::ROWS + column) * ROW_UNITS,
            ring.scales() + own_scale - row_shift * int(sizeof(float)),
            ring.scales() + (Shape::ROWS + column / Shape::SCALE_RUN) * int(sizeof(float))};
}

// For a warpgroup that has no live row in a tile, whose stages still count on its release.
template <class Shape>
DEVICE void pass_over(StageRing<Shape>& ring, const StageRelease& release, int k_blocks) {
#pragma unroll 1
    for (int k = 0; k < k_blocks; ++k, ring.advance()) {
        ring.wait_until_full();
        __syncwarp();
        release(ring.stage);
    }
}

template <class Shape, int WIDTH>
struct ScaledAccumulator {
    using Format = typename Shape::Format;
    static constexpr int PIECES = Shape::COLUMNS / WIDTH, VALUES = WIDTH / 2;
    static constexpr int PART_K = BLOCK_K / Format::PARTS, RUN = Shape::SCALE_RUN;
    // A stage's few scales are read a step ahead, or ptxas puts a multiply that waits for them between two wgmmas.
    static constexpr bool READS_AHEAD = Format::PARTS == 1 && RUN > 1;

    // A scale for each column is read before the product starts, for the same reason. Where the registers allow, it is
    // multiplied by the token's while the product runs.
    static constexpr bool READS_FIRST = Format::PARTS == 1 && RUN == 1,
                          COMBINES_FIRST = READS_FIRST && Shape::COLUMNS / 2 + 2 * VALUES <= 192;

    struct Scales {
        float token[2], weight[RUN > 1 ? Shape::SCALE_RUNS : WIDTH / 4];
    };

    Scales current, upcoming;
    float values[Shape::COLUMNS / 2] = {};

    DEVICE explicit ScaledAccumulator(const Params&) {}

    DEVICE void open(StagePlace at) {
        if constexpr (READS_AHEAD) upcoming = read(at, 0, 0);
    }
    DEVICE void begin_step() {
        if constexpr (READS_AHEAD) current = upcoming;
    }

    template <bool FIRST, class Started, class LastStarted, class Finished>
    DEVICE void add(StagePlace at, int piece, Started started, LastStarted last_started, Finished finished) {
#pragma unroll
        for (int part = 0; part < Format::PARTS; ++part) {
            float block[VALUES];
            const int along_k = part * PART_K / DESCRIPTOR_UNIT;
            if constexpr (READS_FIRST) current = read(at, part, piece), __syncwarp();
            start_e4m3_product<WIDTH, PART_K>(block, at.tokens + along_k,
                                              at.weights + piece * WIDTH * ROW_UNITS + along_k);
            if (part == 0) started();
            if constexpr (!READS_AHEAD && !READS_FIRST) current = read(at, part, piece);
            float scales[VALUES];
#pragma unroll
            for (int i = 0; i < VALUES; ++i)
                if (COMBINES_FIRST) scales[i] = scale_of(piece, i), pin<1>(scales + i);
            if (part == Format::PARTS - 1) last_started();
            finish_product<WIDTH>(block);
            if (part == Format::PARTS - 1) finished();
#pragma unroll
            for (int i = 0; i < VALUES; ++i) {
                float& sum = values[piece * VALUES + i];
                sum = fmaf(block[i], COMBINES_FIRST ? scales[i] : scale_of(piece, i), FIRST && part == 0 ? 0.0f : sum);
                // Else the compiler delays these past the next barrier wait, and spills.
                pin<1>(&sum);
            }
        }
    }

    DEVICE void retire(ElementType) {}
    DEVICE const float* retired() const { return values; }

   private:
    DEVICE float scale_of(int piece, int i) const {
        return current.token[i / 2 % 2] *
               current.weight[RUN > 1 ? (piece * WIDTH + i / 4 * 8) / RUN : i / 4 * 2 + i % 2];
    }

    DEVICE Scales read(StagePlace at, int part, int piece) const {
        Scales found;
        const u32 tokens = at.token_scales + part * Shape::PART_SCALE_BYTES,
                  weights = at.weight_scales + part * Shape::PART_SCALE_BYTES;
        if constexpr (RUN > 1) {
#pragma unroll
            for (int i = 0; i < Shape::SCALE_RUNS; ++i)
                if (READS_AHEAD || (i * RUN < (piece + 1) * WIDTH && (i + 1) * RUN > piece * WIDTH))
                    found.weight[i] = load_shared(weights + 4 * i);
        } else {
#pragma unroll
            for (int i = 0; i < WIDTH / 8; ++i) {
                const float2 pair = load_shared2(weights + 4 * (piece * WIDTH + 8 * i + lane_index() % 4 * 2));
                found.weight[2 * i] = pair.x, found.weight[2 * i + 1] = pair.y;
            }
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) found.token[i] = load_shared(tokens + 32 * i);
        return found;
    }
};

template <class Shape, int WIDTH>
struct SixteenBitAccumulator {
    static constexpr int PIECES = 1;

    const Product16Bit product;
    float values[Shape::COLUMNS / 2] = {};
    u32 pairs[Shape::COLUMNS / 4];

    DEVICE explicit SixteenBitAccumulator(const Params& params)
        : product(params, params.pipeline.a, params.pipeline.b) {}

    DEVICE void open(StagePlace) {}
    DEVICE void begin_step() {}

    template <bool FIRST, class Started, class LastStarted, class Finished>
    DEVICE void add(StagePlace at, int, Started started, LastStarted last_started, Finished finished) {
        product.start<Shape::COLUMNS>(values, at.tokens, at.weights, !FIRST);
        started(), last_started();
        finish_product<Shape::COLUMNS>(values);
        finished();
    }

    // The next tile's first wgmma overwrites the sums, so they wait for their store as 16-bit output.
    DEVICE void retire(ElementType type) {
        const auto pack = [&](ElementType known) {
#pragma unroll
            for (int i = 0; i < Shape::COLUMNS / 4; ++i) pairs[i] = pack_16bit(known, values[2 * i], values[2 * i + 1]);
        };
        type == BF16 ? pack(BF16) : pack(FP16);
    }
    DEVICE const u32* retired() const { return pairs; }
};

template <class Shape, int WIDTH, bool SCALED = Shape::Format::SCALED>
struct WideAccumulator : ScaledAccumulator<Shape, WIDTH> {
    using ScaledAccumulator<Shape, WIDTH>::ScaledAccumulator;
};
template <class Shape, int WIDTH>
struct WideAccumulator<Shape, WIDTH, false> : SixteenBitAccumulator<Shape, WIDTH> {
    using SixteenBitAccumulator<Shape, WIDTH>::SixteenBitAccumulator;
};
