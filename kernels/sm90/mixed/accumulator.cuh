// How a mixed-input kernel's warpgroup adds a stage to its accumulator. It has SLABS slabs of 64 rows of weights, and
// multiplies them by the first WIDTH tokens.
#pragma once
#include "sm90/mixed/shape.cuh"
#include "sm90/mixed/token_scales.cuh"
#include "sm90/product_16bit.cuh"

template <class Shape>
struct SlabAccumulator {
    static constexpr int SLABS = Shape::SLABS, VALUES = Shape::ROWS / 2, SLAB_BYTES = 64 * BLOCK_K;
    const Params& params;
    const int warp;
    float values[SLABS][VALUES];

    // The tile's column for row 0 of this warp's fragments of a slab.
    DEVICE int first_column(int slab) const { return (warp / 4 * SLABS + slab) * 64 + warp % 4 * 16; }
};

// For weights that the tensor cores read from the stage.
template <class Shape>
struct DirectAccumulator : SlabAccumulator<Shape> {
    using Base = SlabAccumulator<Shape>;
    using Base::first_column, Base::params, Base::SLAB_BYTES, Base::SLABS, Base::values, Base::warp;
    using Format = typename Shape::Format;
    // Beside this many sums, the registers hold only part of a product.
    static constexpr bool CROWDED = SLABS * Base::VALUES >= 128;

    template <int WIDTH>
    DEVICE void add(u32 stage, u32 scales, const Tile&, int) {
        if constexpr (Format::SCALED)
            add_e4m3<WIDTH>(stage, scales);
        else
            add_16bit<WIDTH>(stage);
    }

    template <int WIDTH>
    DEVICE void finish() {}

   private:
    DEVICE u32 slab_descriptor(u32 stage, int slab) const {
        return descriptor_start(stage + Shape::A_BYTES + (warp / 4 * SLABS + slab) * SLAB_BYTES);
    }

    template <int WIDTH>
    DEVICE void add_16bit(u32 stage) {
        const Product16Bit product(params, params.pipeline.b, {});
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            product.start<WIDTH>(values[slab], slab_descriptor(stage, slab), descriptor_start(stage), true);
            finish_product<WIDTH>(values[slab]);
        }
    }

    template <int WIDTH>
    DEVICE void add_e4m3(u32 stage, u32 scales) {
        constexpr int FIRST = CROWDED && 2 * WIDTH > Shape::ROWS ? round_up(WIDTH / 2, 8) : WIDTH;
#pragma unroll
        for (int part = 0; part < Format::PARTS; ++part) {
            add_e4m3_piece<0, FIRST>(stage, scales, part);
            if constexpr (FIRST < WIDTH) add_e4m3_piece<FIRST, WIDTH - FIRST>(stage, scales, part);
        }
    }

    // For N tokens from the FIRST.
    template <int FIRST, int N>
    DEVICE void add_e4m3_piece(u32 stage, u32 scales, int part) {
        constexpr int PART_K = BLOCK_K / Format::PARTS;
        const int along_k = part * PART_K / DESCRIPTOR_UNIT;
        TokenScales<N> tokens;
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            float product[N / 2];
            start_e4m3_product<N, PART_K>(product, slab_descriptor(stage, slab) + along_k,
                                          descriptor_start(stage) + FIRST * ROW_UNITS + along_k);
            const int run = part * Shape::SCALE_RUNS + first_column(slab) / Shape::SCALE_RUN;
            const float scale = load_shared(scales + Shape::WEIGHT_SCALES + run * sizeof(float));
            if (slab == 0) tokens.read(scales + (part * Shape::ROWS + FIRST) * sizeof(float));
            finish_product<N>(product);
            tokens.add_scaled(values[slab] + FIRST / 2, product, scale, scale);
        }
    }
};
