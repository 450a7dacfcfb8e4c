// Turns a thread's two rows of a panel of codes and scales into the tensor cores' registers.
#pragma once
#include "formats/quad.cuh"
#include "sm90/mixed/shape.cuh"
#include "sm90/weight_only/shape.cuh"

// Each lane of a quad makes a quarter of its rows' scales and zero points ready, for all four.
template <class Shape>
struct CodeDecoder : WeightSource<Shape> {
    using Type = typename Shape::Type;
    using Row = typename Shape::Row;
    using Source = WeightSource<Shape>;
    using Source::weights, Source::row;
    static constexpr int OWN = Row::SCALES / 4, SHARING_STEPS = 2;
    static constexpr bool HAS_OFFSETS = false;
    // Other formats seldom have any, and are spared the registers.
    static constexpr bool READS_GLOBAL_SCALES_FIRST = Type::RUN == 16;
    const Params& params;
    const int column;
    u32 addresses[2];  // the low bits of those of the rows' scales
    float2 global_scales = {};
    u32 codes = 0;
    u32 scales[2][OWN] = {}, zeros[OWN] = {};
    CodePlace fetched[16] = {};

    DEVICE CodeDecoder(const WeightOnlyParams& all, const Tile& tile, int column)
        : Source(all, tile, column), params(all.product), column(column) {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower)
            addresses[lower] = u64(weights.scales.row(tile.group, weights.block_rows.quotient(row + 8 * lower)));
        if (READS_GLOBAL_SCALES_FIRST) global_scales = load_global_scales(*this, tile);
    }

    DEVICE bool is_usual() const { return uniform(Type::is_usual(weights)); }

    template <Decoding WAY>
    DEVICE void open(int panel, int k_block) {
        const int first = lane_index() % 4 * OWN,
                  step = weights.scales.dtype == UE8M0X4 ? 1 : weights.scales.column_stride;
        codes = shared_base() + panel + swizzled_chunk(column, 0) + (Type::BITS == 8 ? lane_index() % 4 * 2 : 0);
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const u32 along_k = Source::block_of(params, k_block, first + i) * step;
#pragma unroll
            for (int lower = 0; lower < 2; ++lower) {
                const int own = column + 8 * lower;
                const u32 word = ((const u32*)(shared_bytes() + panel + Shape::SCALES))[own * Row::SCALES + first + i];
                const u32 bits = __funnelshift_r(word, 0, 8 * (addresses[lower] + along_k));
                const float scale = Type::widen(weights.scales.dtype, bits);
                scales[lower][i] = WAY == ROUNDED_USUAL                    ? bits
                                   : WAY == ROUNDED || Type::ALWAYS_SCALES ? Type::factor(scale)
                                                                           : __float_as_uint(scale);
            }
        }
        if constexpr (Type::HAS_ZERO_POINTS && WAY != ROUNDED_USUAL) {
            constexpr int MIDDLE = 1 << (Type::BITS - 1);
#pragma unroll
            for (u32& both : zeros) both = Type::zeros(MIDDLE, MIDDLE);
            if (!weights.zero_points.base) return;
#pragma unroll
            for (int i = 0; i < OWN; ++i) {
                const auto point = [&](int own) {
                    const u32* words = (const u32*)(shared_bytes() + panel + Shape::ZERO_POINTS);
                    return zero_point_in<Type::BITS>(weights, words[(own & -Row::SCALES) + first + i], own);
                };
                zeros[i] = Type::zeros(point(column), point(column + 8));
            }
        }
    }

    // What the steps of a chunk need from shared memory and from other lanes.
    template <Decoding WAY>
    DEVICE void fetch(int chunk) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const int lower = i % 2, eight = 8 * chunk + i / 2, run = 8 * eight / Type::RUN, byte = eight * Type::BITS;
            const auto shared = [&](const u32(&own)[OWN]) {
                return __shfl_sync(ALL_LANES, own[run % OWN], run / OWN, 4);
            };
            const u32 from = (codes ^ byte / 16 * 16) + byte % 16 + 8 * lower * Shape::PITCH;
            CodePlace& at = fetched[i];
            if (i >= 2) at = fetched[i - 2];
            if (Type::BITS == 8) at.codes.x = load_shared_half(from);
            if (Type::BITS == 4 && byte % 16 == 0) at.codes = load_shared_words(from);
            if (8 * eight % Type::RUN == 0) at.factor = shared(scales[lower]);
            if (8 * eight % Type::RUN == 0 && Type::HAS_ZERO_POINTS && WAY != ROUNDED_USUAL)
                at.zeros = lower ? fetched[i - lower].zeros : shared(zeros);
        }
    }

    DEVICE float2 factors(int step, int lower) const {
        return {Type::ALWAYS_SCALES ? 1 : __uint_as_float(fetched[step % 4 * 4 + lower].factor)};
    }

    template <Decoding WAY>
    DEVICE void decode(u32* registers, int step) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            CodePlace at = fetched[step % 4 * 4 + i];
            at.quad_lane = lane_index() % 4, at.eight = 2 * step + i / 2, at.is_lower = i % 2;
            registers[i] = Type::template pair<WAY>(weights, at);
        }
    }

    template <int COUNT>
    DEVICE void finish(const WeightOnlyParams& all, const Tile& tile, float* sums) const {
        if (Type::SUM_FACTOR == 1 && !weights.global_scales.base) return;
        const float2 scales = READS_GLOBAL_SCALES_FIRST ? global_scales : load_global_scales({all, tile, column}, tile);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) sums[i] *= Type::SUM_FACTOR * (i & 2 ? scales.y : scales.x);
    }

   private:
    static DEVICE float2 load_global_scales(const Source& source, const Tile& tile) {
        const View& global = source.weights.global_scales;
        const auto of = [&](int below) {
            return global.base && below < source.live
                       ? load_float(global.dtype, quad_address(global, {tile.group, 0, source.row + below}))
                       : 1;
        };
        return {of(0), of(8)};
    }
};
