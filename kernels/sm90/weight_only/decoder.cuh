// Turns a thread's two rows of a panel into wgmma's registers, a chunk at a time.
#pragma once
#include "formats/quad.cuh"
#include "sm90/mixed/shape.cuh"
#include "sm90/weight_only/shape.cuh"

// Plain loads from it keep their order against the barriers, and are otherwise the compiler's to share and to move.
DEVICE u8* shared_bytes() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return dynamic_shared;
}

template <class Shape>
struct GgufDecoder {
    using Type = typename Shape::Type;
    using Row = typename Shape::Row;
    const int column;
    u32 addresses[2];  // the low bits of the rows' own
    int rows[2] = {};

    DEVICE GgufDecoder(const WeightOnlyParams& params, const Tile& tile, int column) : column(column) {
        const WeightSource<Shape> source(params, tile, column);
        for (int lower = 0; lower < 2; ++lower)
            addresses[lower] = u64(source.weights.data.row(tile.group, source.row + 8 * lower));
    }

    template <bool>
    DEVICE void open(int panel, int k_block) {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower)
            rows[lower] = panel + (column + 8 * lower) * Shape::PITCH +
                          (Row::ALIGNMENT < 16 ? (addresses[lower] + k_block * Row::BYTES) % 16 : 0);
    }

    template <bool>
    DEVICE void fetch(int) {}

    template <bool>
    DEVICE void decode(u32 (&registers)[16], int chunk) const {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int first = 64 * chunk + i / 2 * 16, run = first % Type::VALUES / 16;
            const BlockBytes<Row::ALIGNMENT> block{shared_bytes() + rows[i % 2] + first / Type::VALUES * Type::BYTES,
                                                   lane_index() % 4, shared_bytes() + Shape::TABLE};
            const float2 factors = Type::factors(block, run);
            const u32 codes = Type::codes(block, run);
            constexpr float BASE = BYTE_BASE + Type::BIAS;
            const auto value = [&](int j) {
                const float raised = raised_byte(codes, j);
                return Type::HAS_HUGE_SCALES ? (raised - BASE) * factors.x
                                             : fmaf(raised, factors.x, fmaf(-BASE, factors.x, factors.y));
            };
            registers[i / 2 * 4 + i % 2] = pack_bf16(value(0), value(1));
            registers[i / 2 * 4 + i % 2 + 2] = pack_bf16(value(2), value(3));
        }
    }

    template <int>
    DEVICE void finish(const WeightOnlyParams&, const Tile&, float*) const {}
};

// Each lane of a quad makes a quarter of its rows' scales and zero points ready, for all four.
template <class Shape>
struct CodeDecoder : WeightSource<Shape> {
    using Type = typename Shape::Type;
    using Row = typename Shape::Row;
    using Source = WeightSource<Shape>;
    using Source::weights, Source::row;
    static constexpr int OWN = Row::SCALES / 4;
    // Other formats seldom have any, and are spared the registers.
    static constexpr bool READS_GLOBAL_SCALES_FIRST = Type::RUN == 16;
    const Params& params;
    const int column;
    u32 addresses[2];  // the low bits of those of the rows' scales
    float2 global_scales = {};
    u32 codes = 0;
    u32 factors[2][OWN] = {}, zeros[OWN] = {};
    CodePlace fetched[16] = {};

    DEVICE CodeDecoder(const WeightOnlyParams& all, const Tile& tile, int column)
        : Source(all, tile, column), params(all.product), column(column) {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower)
            addresses[lower] = u64(weights.scales.row(tile.group, weights.block_rows.quotient(row + 8 * lower)));
        if (READS_GLOBAL_SCALES_FIRST) global_scales = load_global_scales(*this, tile);
    }

    DEVICE bool is_usual() const { return uniform(Type::is_usual(weights)); }

    template <bool USUAL>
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
                factors[lower][i] =
                    Type::HAS_ZERO_POINTS && USUAL ? bits << 16 : Type::factor(Type::widen(weights, bits));
            }
            if constexpr (Type::HAS_ZERO_POINTS && !USUAL) {
                const auto point = [&](int own) {
                    const u32 word =
                        ((const u32*)(shared_bytes() + panel + Shape::ZERO_POINTS))[(own & -Row::SCALES) + first + i];
                    return weights.zero_points.base ? zero_point_in<Type::BITS>(weights, word, own)
                                                    : 1 << (Type::BITS - 1);
                };
                zeros[i] = Type::zeros(point(column), point(column + 8));
            }
        }
    }

    // A warp stalls while its wgmmas wait for the tensor cores, which hides the latency of these.
    template <bool USUAL>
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
            if (8 * eight % Type::RUN == 0) at.factor = shared(factors[lower]);
            if (8 * eight % Type::RUN == 0 && Type::HAS_ZERO_POINTS && !USUAL)
                at.zeros = lower ? fetched[i - lower].zeros : shared(zeros);
        }
    }

    template <bool USUAL>
    DEVICE void decode(u32 (&registers)[16], int chunk) const {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            CodePlace at = fetched[i];
            at.quad_lane = lane_index() % 4, at.eight = 8 * chunk + i / 2, at.is_lower = i % 2;
            registers[i] = Type::template pair<USUAL>(weights, at);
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

template <class Shape, bool IS_GGUF = Shape::Type::IS_GGUF>
struct PanelDecoder : CodeDecoder<Shape> {
    using CodeDecoder<Shape>::CodeDecoder;
};
template <class Shape>
struct PanelDecoder<Shape, true> : GgufDecoder<Shape> {
    using GgufDecoder<Shape>::GgufDecoder;
};
