// As WeightScaleProducer for FP4, whose scales it folds: for a whole block of the tile if they fit, and else row by
// row.
#pragma once
#include "formats/fp4.cuh"
#include "formats/quad.cuh"
#include "sm90/mixed/weight_scales.cuh"

// A lane has rows lane, lane + 32, ..., and eight scales of each.
template <class Shape>
struct WeightScaleProducer<Shape, true> {
    static constexpr int PER_LANE = Shape::COLUMNS / 32, AT_ONCE = PER_LANE == 4 ? 4 : 2;
    const int& lane;
    const WeightRows<Shape> rows;
    const char* matrix;

    DEVICE WeightScaleProducer(const Params& params, const Tile& tile, const int& lane)
        : lane(lane), rows(params, tile), matrix(params.b_scales.row(tile.group, 0)) {
        pin(matrix);
    }

    DEVICE void prefetch(const Params& params, int k_block) const {
#pragma unroll 1
        for (int column = lane; column < Shape::COLUMNS; column += 32)
            prefetch_to_l2(matrix + row_offset(params, column) + offset(params, 8 * k_block));
    }

    struct Read {
        uint2 codes[PER_LANE];
    };

    DEVICE Read read(const Params& params, int k_block) const {
        const int unit = params.mixed.scale_unit;
        Read found = {};
        if (unit == 8) return load_codes<8, PER_LANE>(params, found.codes, lane, 8 * k_block), found;
        // These take more registers for each row.
#pragma unroll 1
        for (int first = 0; first < PER_LANE; first += AT_ONCE) {
#pragma unroll
            for (int i = AT_ONCE; i < PER_LANE; ++i) found.codes[i - AT_ONCE] = found.codes[i];
            uint2* last = found.codes + PER_LANE - AT_ONCE;
            if (unit == 4)
                load_codes<4, AT_ONCE>(params, last, 32 * first + lane, 8 * k_block);
            else if (unit == 2)
                load_codes<2, AT_ONCE>(params, last, 32 * first + lane, 8 * k_block);
            else
                find_codes(params, last, 32 * first + lane, 8 * k_block);
        }
        return found;
    }

    DEVICE void store(const Params&, u32 scales, const Read& read) const {
        const u32 own = scales + Shape::WEIGHT_SCALES + 16 * lane;
        const auto put = [&](int i, FoldedScales first, FoldedScales second) {
            store_shared_words(own + 16 * 32 * i, {int(first.downs), __float_as_int(first.scale), int(second.downs),
                                                   __float_as_int(second.scale)});
        };
        uint2 tops = {};
#pragma unroll
        for (const uint2 codes : read.codes)
            tops = {larger_halves(tops.x, FoldedScales::largest_pair(codes.x)),
                    larger_halves(tops.y, FoldedScales::largest_pair(codes.y))};
        tops = {__reduce_max_sync(ALL_LANES, FoldedScales::larger_half(tops.x)),
                __reduce_max_sync(ALL_LANES, FoldedScales::larger_half(tops.y))};
        const float2 common = {FoldedScales::scale_of(tops.x), FoldedScales::scale_of(tops.y)};
        u32 excess = max(tops.x, tops.y) == 255;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
            const u32 first = FoldedScales::downs_from(tops.x, read.codes[i].x),
                      second = FoldedScales::downs_from(tops.y, read.codes[i].y);
            excess |= FoldedScales::excess(first) | FoldedScales::excess(second);
            put(i, {first, common.x}, {second, common.y});
        }
        Folding folding = FOR_ALL_ROWS;
        if (__any_sync(ALL_LANES, excess)) {
            u32 all_downs = 0;
#pragma unroll 1
            for (int i = 0; i < PER_LANE; ++i) {
                // Taking the distance from the top twice gives the codes back, which spares their registers.
                const int4 stored = load_shared_words(own + 16 * 32 * i);
                const FoldedScales first = FoldedScales::of(FoldedScales::downs_from(tops.x, stored.x));
                const FoldedScales second = FoldedScales::of(FoldedScales::downs_from(tops.y, stored.z));
                all_downs |= first.downs | second.downs, put(i, first, second);
            }
            folding = __any_sync(ALL_LANES, all_downs == FoldedScales::UNFIT) ? PARTLY : FOR_EACH_ROW;
        }
        store_shared(scales + Shape::FOLDING, __int_as_float(folding));
    }

    // Once the tokens' scales have landed. It spares each product a multiplication.
    DEVICE void pass_common_scales_to_tokens(u32 scales) const {
        if (__float_as_int(load_shared(scales + Shape::FOLDING)) != FOR_ALL_ROWS) return;
        const float4 common = load_shared4(scales + Shape::WEIGHT_SCALES);
#pragma unroll
        for (int i = 0; i < (2 * Shape::ROWS + 31) / 32; ++i) {
            const int index = 32 * i + lane;
            const u32 at = scales + index * sizeof(float);
            if (index < 2 * Shape::ROWS)
                store_shared(at, load_shared(at) * (index < Shape::ROWS ? common.y : common.w));
        }
    }

   private:
    // One matrix's scales span less than 2^31 bytes.
    DEVICE int row_offset(const Params& params, int column) const {
        return rows.existing(params, column) * int(params.b_scales.row_stride);
    }
    static DEVICE int offset(const Params& params, int index) { return scale_offset(params.b_scales, index); }
    static DEVICE int count(const Params& params) { return u32(params.tiling.k + 31) / 32; }

    template <int UNIT, int ROWS>
    DEVICE void load_codes(const Params& params, uint2* codes, int column, int first) const {
        int along_k[8 / UNIT];
#pragma unroll
        for (int u = 0; u < 8 / UNIT; ++u)
            along_k[u] = UNIT == 8 ? first : offset(params, smaller(first + u * UNIT, count(params) - UNIT));
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            uint2 units[8 / UNIT];
#pragma unroll
            for (int u = 0; u < 8 / UNIT; ++u)
                units[u] = load_and_fetch_ahead<UNIT>(matrix + (row_offset(params, column + 32 * i) + along_k[u]));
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
        if (type != FP32 && !has_16_bits(type)) return bits;
        return bits ? ue8m0_code(type == FP32 ? __uint_as_float(bits) : widen_16bit(type, bits)) : 255;
    }
};
