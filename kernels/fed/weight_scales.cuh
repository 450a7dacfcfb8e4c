// Reads the scales of a K block of a tile's weights, and once its stage is free puts them there. A whole warp does it. Past the last row and past K,
// where the weights are zeros or reach no output, it repeats scales that exist.
#pragma once
#include "fed/shape.cuh"
#include "format/fp4.cuh"
#include "quantize/formats.cuh"

DEVICE u32 load_scale_bits(ElementType type, const char* from) {
    return type == FP32 ? load_and_fetch_ahead<4>(from).x : load_short_scale_if(true, type, from);
}

template <class Shape, bool FP4 = Shape::Format::FP4>
struct WeightScaleFeed {
    static constexpr int PARTS = Shape::Format::PARTS;
    const char* row;

    DEVICE WeightScaleFeed(const Params& params, const Tile& tile) {
        const int column = lane_index() % Shape::SCALE_RUNS * Shape::SCALE_RUN;
        row = scale_row(params.b_scales, tile.group, WeightRows<Shape>(params, tile).existing(params, column));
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
        const int part = lane_index_afresh() / Shape::SCALE_RUNS % (PARTS ? PARTS : 1);
        const int index = PARTS == 1 ? k_block : smaller(k_block * PARTS + part, (params.tiling.k - 1) * PARTS / BLOCK_K);
        return {load_scale_bits(params.b_scales.dtype, row + scale_offset(params.b_scales, index))};
    }

    DEVICE void store(const Params& params, u32 scales, Read read) const {
        const ElementType type = params.b_scales.dtype;
        const int lane = lane_index_afresh();
        if (lane < PARTS * Shape::SCALE_RUNS)
            store_shared(scales + Shape::WEIGHT_SCALES + lane * sizeof(float),
                         type == FP32 ? __uint_as_float(read.bits) : widen_short_scale(type, read.bits));
    }
};

// A lane has rows lane, lane + 32, ..., and eight scales of each.
template <class Shape>
struct WeightScaleFeed<Shape, true> {
    static constexpr int PER_LANE = Shape::COLUMNS / 32, AT_ONCE = PER_LANE == 4 ? 4 : 2;
    const WeightRows<Shape> rows;
    const char* matrix;

    DEVICE WeightScaleFeed(const Params& params, const Tile& tile)
        : rows(params, tile), matrix(params.b_scales.row(tile.group, 0)) {}

    DEVICE void prefetch(const Params& params, int k_block) const {
#pragma unroll 1
        for (int column = lane_index_afresh(); column < Shape::COLUMNS; column += 32)
            prefetch_to_l2(matrix + row_offset(params, column) + offset(params, 8 * k_block));
    }

    struct Read {
        uint2 codes[PER_LANE];
    };

    DEVICE Read read(const Params& params, int k_block) const {
        const int unit = params.feeding.scale_unit;
        Read found = {};
        if (unit == 8) return load_codes<8, PER_LANE>(params, found.codes, lane_index_afresh(), 8 * k_block), found;
        // These take more registers for each row.
#pragma unroll 1
        for (int first = 0; first < PER_LANE; first += AT_ONCE) {
#pragma unroll
            for (int i = AT_ONCE; i < PER_LANE; ++i) found.codes[i - AT_ONCE] = found.codes[i];
            uint2* last = found.codes + PER_LANE - AT_ONCE;
            if (unit == 4)
                load_codes<4, AT_ONCE>(params, last, 32 * first + lane_index_afresh(), 8 * k_block);
            else if (unit == 2)
                load_codes<2, AT_ONCE>(params, last, 32 * first + lane_index_afresh(), 8 * k_block);
            else
                find_codes(params, last, 32 * first + lane_index_afresh(), 8 * k_block);
        }
        return found;
    }

    DEVICE void store(const Params&, u32 scales, const Read& read) const {
        const u32 own = scales + Shape::WEIGHT_SCALES + 16 * lane_index_afresh();
        u32 most = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
            const FoldedScales first = FoldedScales::of(read.codes[i].x), second = FoldedScales::of(read.codes[i].y);
            most |= first.downs | second.downs;
            store_shared_words(own + 16 * 32 * i, {int(first.downs), __float_as_int(first.scale), int(second.downs),
                                                   __float_as_int(second.scale)});
        }
        store_shared(scales + Shape::ANY_UNFIT, __int_as_float(__any_sync(ALL_LANES, most == FoldedScales::UNFIT)));
    }

   private:
    // One matrix's scales span less than 2^31 bytes.
    DEVICE int row_offset(const Params& params, int column) const {
        return rows.existing(params, column) * int(params.b_scales.row_stride);
    }
    static DEVICE int offset(const Params& params, int index) { return scale_offset(params.b_scales, index); }
    static DEVICE int count(const Params& params) { return (params.tiling.k + 31) / 32; }

    template <int UNIT, int ROWS>
    DEVICE void load_codes(const Params& params, uint2* codes, int column, int first) const {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            uint2 units[8 / UNIT];
#pragma unroll
            for (int u = 0; u < 8 / UNIT; ++u)
                units[u] = load_and_fetch_ahead<UNIT>(
                    matrix + (row_offset(params, column + 32 * i) +
                              offset(params, smaller(first + u * UNIT, count(params) - UNIT))));
            if constexpr (UNIT == 8) codes[i] = units[0];
            if constexpr (UNIT == 4) codes[i] = {units[0].x, units[1].x};
            if constexpr (UNIT == 2) codes[i] = {units[0].x | units[1].x << 16, units[2].x | units[3].x << 16};
        }
    }

    // From any type and strides.
    DEVICE void find_codes(const Params& params, uint2* codes, int column, int first) const {
        const ElementType type = params.b_scales.dtype;
        constexpr int IN_FLIGHT = 8 / AT_ONCE;
#pragma unroll 1
        for (int index = first; index < first + 8; index += IN_FLIGHT) {
            u32 bits[AT_ONCE * IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < AT_ONCE * IN_FLIGHT; ++i) {
                const int along_k = offset(params, smaller(index + i % IN_FLIGHT, count(params) - 1));
                bits[i] = load_scale_bits(type, matrix + (row_offset(params, column + i / IN_FLIGHT * 32) + along_k));
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE * IN_FLIGHT; ++i) {
                uint2& eight = codes[i / IN_FLIGHT];
                eight = {__funnelshift_r(eight.x, eight.y, 8), __funnelshift_r(eight.y, code_of(type, bits[i]), 8)};
            }
        }
    }

    static DEVICE u32 code_of(ElementType type, u32 bits) {
        if (type != FP32 && type != BF16) return bits;
        return bits ? ue8m0_code(__uint_as_float(type == BF16 ? bits << 16 : bits)) : 255;
    }
};
