// Puts the scales of a K block of a tile's weights into a stage. A whole warp does it. Past the last row and past K,
// where the weights are zeros or reach no output, it repeats scales that exist.
#pragma once
#include "fed/shape.cuh"
#include "format/fp4.cuh"
#include "quantize/formats.cuh"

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

    // It may leave asynchronous copies under way.
    DEVICE void start(const Params& params, u32 scales, int k_block) const {
        const View& view = params.b_scales;
#pragma unroll
        for (int first = 0; first < PARTS * Shape::SCALE_RUNS; first += 32) {
            const int item = first + lane_index(), part = item / Shape::SCALE_RUNS;
            const int index =
                PARTS == 1 ? k_block : smaller(k_block * PARTS + part, (params.tiling.k - 1) * PARTS / BLOCK_K);
            const char* from = row + scale_offset(view, index);
            const u32 to = scales + Shape::WEIGHT_SCALES + item * sizeof(float);
            if (view.dtype == FP32)
                copy_word_async_if(part < PARTS, to, from);
            else if (part < PARTS)
                store_shared(to, widen_short_scale(view.dtype, load_short_scale_if(true, view.dtype, from)));
        }
    }
};

// A lane has rows lane, lane + 32, ... of each half, and eight scales of each.
template <class Shape>
struct WeightScaleFeed<Shape, true> {
    static constexpr int HALF = Shape::COLUMNS < 128 ? Shape::COLUMNS : 128, PER_LANE = HALF / 32;
    const WeightRows<Shape> rows;
    const char* matrix;

    DEVICE WeightScaleFeed(const Params& params, const Tile& tile)
        : rows(params, tile), matrix(params.b_scales.row(tile.group, 0)) {}

    DEVICE void prefetch(const Params& params, int k_block) const {
#pragma unroll 1
        for (int column = lane_index_afresh(); column < Shape::COLUMNS; column += 32)
            prefetch_to_l2(matrix + row_offset(params, column) + offset(params, 8 * k_block));
    }

    DEVICE void start(const Params& params, u32 scales, int k_block) const {
        const int unit = params.feeding.scale_unit;
        bool any_unfit = false;
#pragma unroll 1
        for (int column = lane_index_afresh(); column < Shape::COLUMNS; column += HALF) {
            uint2 codes[PER_LANE];
            if (unit == 8)
                load_codes<8>(params, codes, column, 8 * k_block);
            else if (unit == 4)
                load_codes<4>(params, codes, column, 8 * k_block);
            else if (unit == 2)
                load_codes<2>(params, codes, column, 8 * k_block);
            else
                find_codes(params, codes, column, 8 * k_block);
#pragma unroll
            for (int i = 0; i < PER_LANE; ++i) {
                const FoldedScales first = FoldedScales::of(codes[i].x), second = FoldedScales::of(codes[i].y);
                any_unfit |= max(first.downs, second.downs) == FoldedScales::UNFIT;
                store_shared_words(
                    scales + Shape::WEIGHT_SCALES + 16 * (column + 32 * i),
                    {int(first.downs), __float_as_int(first.scale), int(second.downs), __float_as_int(second.scale)});
            }
        }
        store_shared(scales + Shape::ANY_UNFIT, __int_as_float(__any_sync(ALL_LANES, any_unfit)));
    }

   private:
    // One matrix's scales span less than 2^31 bytes.
    DEVICE int row_offset(const Params& params, int column) const {
        return rows.existing(params, column) * int(params.b_scales.row_stride);
    }
    static DEVICE int offset(const Params& params, int index) { return scale_offset(params.b_scales, index); }
    static DEVICE int count(const Params& params) { return (params.tiling.k + 31) / 32; }

    template <int UNIT>
    DEVICE void load_codes(const Params& params, uint2 (&codes)[PER_LANE], int column, int first) const {
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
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
    DEVICE void find_codes(const Params& params, uint2 (&codes)[PER_LANE], int column, int first) const {
        const ElementType type = params.b_scales.dtype;
#pragma unroll
        for (uint2& eight : codes) eight = {};
#pragma unroll 1
        for (int index = first; index < first + 8; index += 2) {
            u32 bits[PER_LANE][2];
#pragma unroll
            for (int i = 0; i < 2 * PER_LANE; ++i) {
                const char* from = matrix + (row_offset(params, column + i / 2 * 32) +
                                             offset(params, smaller(index + i % 2, count(params) - 1)));
                bits[i / 2][i % 2] =
                    type == FP32 ? load_and_fetch_ahead<4>(from).x : load_short_scale_if(true, type, from);
            }
#pragma unroll
            for (int i = 0; i < PER_LANE; ++i)
                codes[i] = {__funnelshift_r(codes[i].x, codes[i].y, 16),
                            codes[i].y >> 16 | code_of(type, bits[i][0]) << 16 | code_of(type, bits[i][1]) << 24};
        }
    }

    static DEVICE u32 code_of(ElementType type, u32 bits) {
        if (type != FP32 && type != BF16) return bits;
        return bits ? ue8m0_code(__uint_as_float(type == BF16 ? bits << 16 : bits)) : 255;
    }
};
