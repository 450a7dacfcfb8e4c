// Adds up each token's rows, in the order of its choices.
#pragma once
#include "formats/indices.cuh"
#include "formats/quad.cuh"
#include "moe/other_terms.cuh"

DEVICE u32 place_of(const Combine& params, int token, int slot) {
    const u32 entry = load_index(params.places, token, slot);
    return !params.experts ? entry : entry < params.experts ? slot : -1;
}

// `load` reads the quad of a choice's row, and `widen` makes floats of what it read. They are apart so that loads can
// be in flight. Each lane then calls `drop` with the row of its slot.
template <int IN_FLIGHT, class Load, class Widen, class Drop>
DEVICE float4 sum_of_choices(const Combine& params, int token, Load load, Widen widen, Drop drop) {
    float4 sum = {};
    for (int first = 0; first < params.top_k; first += IN_FLIGHT) {
        const int slot = first + lane_index() % IN_FLIGHT;
        const bool exists = slot < params.top_k;
        const u32 place = exists ? place_of(params, token, slot) : ~0u;
        const float weight = exists && params.weights.base ? load_float(params.weights, token, slot) : 1;
        const u32 live = __ballot_sync(ALL_LANES, place < params.row_count);
        wait_for_prior_kernel();
        decltype(load(0, 0)) loaded[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const int row = __shfl_sync(ALL_LANES, place, i);
            if (live >> i & 1) loaded[i] = load(row, first + i);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const float4 quad = widen(loaded[i]);
            const float share = __shfl_sync(ALL_LANES, weight, i);
            if (live >> i & 1) sum = scaled_plus(quad, share, sum);
        }
        if (params.discards_rows) drop(place);
    }
    return sum;
}

DEVICE float4 rescaled_quad(const Combine& params, int token, int slot, QuadPlace at) {
    const float4 quad = load_quad(params.rows, at, params.vector);
    const float scale = load_float(params.row_scales, at.row, 0);
    float4 bias = {};
    if (params.bias.base) {
        const int id = load_index(params.ids, token, slot);
        const int expert = params.expert_map.base ? load_index(params.expert_map, 0, id) : id;
        bias = load_quad(params.bias, {expert, 0, at.column, at.count}, false);
    }
    return scaled_plus(quad, scale, bias);
}

DEVICE float4 with_other_terms(const Combine& params, QuadPlace at, float4 sum) {
    const OtherTerms& others = params.others;
    wait_for_prior_kernel();
    float4 result = others.shared.base ? load_quad(others.shared, at, params.width % 4 == 0) : float4{};
    if (float share; others.identities && identities_share(others, at.row, params.top_k, share))
        sum = scaled_plus(load_quad(others.tokens, at, others.vector), share, sum);
    if (!others.shared.base) return sum;
    if (others.shared_scales.base) {
        const float4 bias = others.shared_bias.base ? load_quad(others.shared_bias, at, false) : float4{};
        result = scaled_plus(result, load_float(others.shared_scales, at.row, 0), bias);
    }
    __shared__ float shares[AUXILIARY_THREADS / 32];
    const float gate = others.shared_gate.base
                           ? shared_gate<AUXILIARY_THREADS>(others, at.row, params.width, shared_address(shares))
                           : 1;
    return scaled_plus(result, gate, sum);
}

template <bool RESCALES, bool HAS_OTHER_TERMS>
DEVICE void combine(const Combine& params) {
    const View& rows = params.rows;
    // The next kernel starts early where it may: this one is shorter than its launch.
    if (!params.written_early) wait_for_prior_kernel();
    let_next_kernel_start();
    if (params.written_early) see_earlier_writes();
    for (u32 work = blockIdx.x; work < params.work; work += gridDim.x) {
        u32 piece = work;
        const int token = params.per_token.take_from(piece), own = 4 * (piece * AUXILIARY_THREADS + threadIdx.x);
        // A thread past the last column repeats the first, so that its warp stays whole.
        const int column = own < params.width ? own : 0, count = params.width - column;
        const auto of_16bit = [&](ElementType type) {
            return sum_of_choices<8>(
                params, token, [&](int row, int) { return __ldcs((const uint2*)(rows.row(0, row) + 2 * column)); },
                [&](uint2 bits) { return widen_16bit_quad(type, bits); },
                [&](u32 row) {
                    // A warp has read two lines of each of eight rows.
                    const int first = own - 4 * lane_index() + lane_index() / 8 * 64;
                    __syncwarp();
                    if (row < params.row_count && lane_index() < 16 && first < params.width)
                        discard_line(rows.row(0, row) + 2 * first);
                });
        };
        const auto of_any = [&] {
            const auto load = [&](int row, int slot) {
                const QuadPlace at = {0, row, column, count};
                return RESCALES ? rescaled_quad(params, token, slot, at) : load_quad(rows, at, params.vector);
            };
            return sum_of_choices<4>(params, token, load, [](float4 quad) { return quad; }, [](u32) {});
        };
        float4 sum = RESCALES || !params.vector || rows.dtype == FP32 ? of_any()
                     : rows.dtype == BF16                             ? of_16bit(BF16)
                                                                      : of_16bit(FP16);
        if (HAS_OTHER_TERMS) sum = with_other_terms(params, {0, token, column, count}, sum);
        if (own < params.width) store_quad(params.output, {0, token, column, count}, params.vector, sum);
    }
}
