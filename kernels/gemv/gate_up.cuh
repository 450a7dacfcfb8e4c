// One token's gate and up products, for all its experts and the shared ones, with the activation. A strip's first half
// is gate rows, and its second their up rows.
#pragma once
#include "gemv/stream.cuh"
#include "moe/activation.cuh"

template <class Format>
struct GateUpGemv {
    using Stream = WeightStream<Format, GATE_UP_STAGES>;
    static constexpr int PARTS = Stream::Memory::PARTS, PART_VALUES = Stream::Memory::PART_VALUES, IN_FLIGHT = 4;
    const GemvGateUp& params;
    const Gemv& gemv = params.gemv;
    Stream stream{gemv};
    const int warp = stream.warp, lane = stream.lane;
    uint4 quads[IN_FLIGHT];

    DEVICE void run() {
        stream.memory.touch(params);
        u32 k_block = stream.step();
        const int strip = strip_of_block(gemv.k_blocks.take_from(k_block));
        const Piece piece(gemv, strip);
        const auto place = stream.locate(gemv.weights[piece.is_dense], piece.index, k_block, k_block);
        if (!params.loads_early) wait_for_prior_kernel(), load_token(0);
        const int experts = experts_of_slots(gemv), expert = warp_broadcast(experts, piece.slot);
        stream.describe(place, strip < gemv.strips ? expert : -1);
        stream.template fill<0, GATE_UP_STAGES>();
        if (params.loads_early) wait_for_prior_kernel(), load_token(0);
        store_token(), stream.memory.store_zeros();
        // The loop for OWN_SCALES has no registers for it.
        Hidden hidden = Format::OWN_SCALES ? Hidden{} : prepare_hidden(experts);
        __syncthreads();
        stream.multiply(1);
        if (Format::OWN_SCALES) hidden = prepare_hidden(experts);
        __syncthreads();
        if (has_own_strip(gemv)) activate(hidden);
    }

   private:
    // Loading is apart from widening, so that the loads are in flight with that of the ids.
    DEVICE void load_token(int first) {
        const auto load_all = [&]<class Quad>(Quad zeros) {
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                const u32 column = part_of(warp, first + i) * PART_VALUES + 4 * lane;
                const bool exists = 4 * lane < PART_VALUES && column < gemv.weights[0].k;
                quads[i] = padded(exists ? __ldcg((const Quad*)params.token.base + column / 4) : zeros);
            }
        };
        const ElementType type = params.token.dtype;
        type == FP32 ? load_all(uint4{}) : type == E4M3 ? load_all(0u) : load_all(uint2{});
    }
    static DEVICE uint4 padded(uint4 words) { return words; }
    static DEVICE uint4 padded(uint2 words) { return {words.x, words.y}; }
    static DEVICE uint4 padded(u32 word) { return {word}; }

    DEVICE void store_token() {
        const ElementType type = params.token.dtype;
#pragma unroll 1
        for (int first = 0; part_of(warp, first) < PARTS * gemv.k_blocks.value; first += IN_FLIGHT) {
            if (first) load_token(first);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                const int part = part_of(warp, first + i);
                if (part >= PARTS * gemv.k_blocks.value) break;
                float scale;
                const uint2 quad = rounded(type, quads[i], part, scale);
                stream.memory.store_token(part, quad, scale);
            }
        }
    }

    DEVICE uint2 rounded(ElementType type, uint4 bits, int part, float& scale) const {
        if constexpr (Format::MAY_QUANTIZE)
            if (type == E4M3)
                return scale =
                           load_scale(params.token_scales, 0, 0, smaller(part, (gemv.weights[0].k - 1) / PART_VALUES)),
                       Format::widened(bits.x);
        const float4 quad = type == FP32 ? (const float4&)bits : widen_16bit_quad(type, {bits.x, bits.y});
        return round_token<Format>(quad, gemv.quantizes, gemv.power_of_two, scale);
    }

    // The lane's value of its warp's strip. Without a gate, both halves are hidden values.
    struct Hidden {
        float* to = nullptr;
        float2 bias = {};
        float share = 1;
    };

    DEVICE Hidden prepare_hidden(int experts) const {
        const Piece piece(gemv, strip_of_block(warp));
        const GemvWeights& weights = gemv.weights[piece.is_dense];
        const int expert = warp_broadcast(experts, piece.slot),
                  count = has_gate(params.activation) ? HALF_ROWS : STRIP_ROWS;
        if (!has_own_strip(gemv) || expert < 0 || lane >= count) return {};
        Hidden hidden = {(float*)gemv.hidden + piece.slot * gemv.hidden_stride + piece.index * count + lane};
        if (gemv.weighs_hidden) hidden.share = share_of_slot(gemv, piece.slot);
        if (const View& bias = weights.bias; bias.base) {
            const int row = Stream::first_row(weights, piece.index) + lane % HALF_ROWS * weights.row_step;
            hidden.bias = {load_float(bias.dtype, quad_address(bias, {expert, 0, row})),
                           load_float(bias.dtype, quad_address(bias, {expert, 0, row + weights.half_bias}))};
        }
        return hidden;
    }

    DEVICE void activate(const Hidden& hidden) const {
        const float2 sums = stream.memory.total(warp * gemv.k_blocks.value, gemv.k_blocks.value, 1);
        const float first = sums.x + hidden.bias.x, second = sums.y + hidden.bias.y;
        with_activation(params.activation, [&](auto function) {
            store_word_if(hidden.to, hidden.to,
                          __float_as_uint(function(lane < HALF_ROWS ? first : second, second) * hidden.share));
        });
    }
};

template <class Format>
DEVICE void gemv_gate_up(const GemvGateUp& params) {
    GateUpGemv<Format>{params}.run();
}
