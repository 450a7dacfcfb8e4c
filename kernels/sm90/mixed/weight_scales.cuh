// Reads the scales of a K block of a tile's weights, and once its stage is free puts them there. A whole warp does it.
// Past the last row and past K, where the weights are zeros or reach no output, it repeats scales that exist.
#pragma once
#include "quantize/formats.cuh"
#include "sm90/mixed/shape.cuh"

template <class Shape, bool FP4 = Shape::Format::FP4>
struct WeightScaleProducer {
    static constexpr int PARTS = Shape::Format::PARTS;
    const int& lane;
    const char* row;

    DEVICE WeightScaleProducer(const Params& params, const Tile& tile, const int& lane) : lane(lane) {
        const int column = lane % Shape::SCALE_RUNS * Shape::SCALE_RUN;
        row = WeightRows<Shape>(params, tile).scales(params, tile.group, column);
    }

    DEVICE void prefetch(const Params& params, int k_block) const {
        if (PARTS > 0) prefetch_to_l2(row + scale_offset(params.b_scales, k_block * PARTS));
    }

    struct Read {
        u32 bits = 0;
    };

    DEVICE Read read(const Params& params, int k_block) const {
        static_assert(PARTS * Shape::SCALE_RUNS <= 32);
        if (PARTS == 0) return {};
        const int part = lane / Shape::SCALE_RUNS % (PARTS ? PARTS : 1);
        const int index =
            PARTS == 1 ? k_block : smaller(k_block * PARTS + part, (params.tiling.k - 1) * PARTS / BLOCK_K);
        return {load_scale_bits(params.b_scales.dtype, row + scale_offset(params.b_scales, index))};
    }

    DEVICE void store(const Params& params, u32 scales, Read read) const {
        const ElementType type = params.b_scales.dtype;
        if (lane < PARTS * Shape::SCALE_RUNS)
            store_shared(scales + Shape::WEIGHT_SCALES + lane * sizeof(float), widen_scale(type, read.bits));
    }
};
