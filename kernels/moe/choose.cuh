// From a token's logits to its experts and their weights. A whole warp does it. src/cpu/router.rs does the same.
#pragma once
#include "formats/indices.cuh"
#include "moe/activation.cuh"
#include "params/router.cuh"
#include "ptx/warp.cuh"

// Lane i has the token's i-th choice.
struct Choice {
    int id;
    float weight;
};

// A lane has up to MOST neighbouring experts. Their keys order as their merits do, with NaN highest; 0 is out of the
// race.
template <int MOST>
struct Chooser {
    const Choose& params;
    const int token, lane = lane_index(), group = lane >> params.group_lanes_log2;
    const int in_group = (lane - (group << params.group_lanes_log2)) * params.lane_experts;
    const int first = group * params.group_experts + in_group;
    const int count = group < params.groups ? smaller(params.lane_experts, params.group_experts - in_group) : 0;
    u32 keys[MOST];
    float largest, inverse_total;  // of a softmax

    DEVICE int choose_id() {
        float logits[MOST], biases[MOST];
        load(params.logits, logits);
        if (params.correction_bias.base) load(params.correction_bias, biases);
        if (params.scoring == SOFTMAX) prepare_softmax(logits);
        // Without a bias, the logits have the same order, and no ties that rounding made.
        if (params.correction_bias.base)
#pragma unroll
            for (int i = 0; i < MOST; ++i) logits[i] = score(logits[i]) + biases[i];
#pragma unroll
        for (int i = 0; i < MOST; ++i) keys[i] = i < count ? key_of(logits[i]) : 0;
        if (params.top_groups < params.groups && !is_in_top_group())
#pragma unroll
            for (u32& key : keys) key = 0;
        int id = 0;
#pragma unroll 1
        for (int slot = 0; slot < params.top_k; ++slot) {
            const int best = take_best();
            id = slot == lane ? best : id;
        }
        return id;
    }

    DEVICE float weight_of(int id) const {
        const float own = lane < params.top_k ? score(load_float(params.logits, token, id)) : 0;
        return (params.renormalize ? own * rough_inverse(warp_total(own) + 1e-20f) : own) * params.scale;
    }

   private:
    static DEVICE u32 key_of(float merit) {
        const u32 bits = __float_as_uint(merit + 0.0f);  // which has no negative zero
        return merit != merit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    }
    static DEVICE float merit_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key); }

    DEVICE void load(const View& view, float (&values)[MOST]) const {
        const auto load_all = [&](ElementType type) {
            const char* from = quad_address(view, {0, token, first});
#pragma unroll
            for (int i = 0; i < MOST; ++i, from += view.column_stride)
                values[i] = i < count ? load_float(type, from) : -__uint_as_float(INFINITY_BITS);
        };
        view.dtype == FP32 ? load_all(FP32) : view.dtype == BF16 ? load_all(BF16) : load_all(FP16);
    }

    DEVICE void prepare_softmax(const float (&logits)[MOST]) {
        float own = -__uint_as_float(INFINITY_BITS), total = 0;
#pragma unroll
        for (const float logit : logits) own = fmaxf(own, logit);
        largest = merit_of(__reduce_max_sync(ALL_LANES, key_of(own)));
#pragma unroll
        for (const float logit : logits) total += __expf(logit - largest);
        inverse_total = rough_inverse(warp_total(total));
    }

    DEVICE float score(float logit) const {
        if (params.scoring == SOFTMAX) return __expf(logit - largest) * inverse_total;
        if (params.scoring == SIGMOID) return rough_sigmoid(1, logit);
        return rough_root(logit > 20 ? logit : log1pf(__expf(logit)));
    }

    DEVICE bool is_in_top_group() const {
        u32 best = 0, second = 0;
#pragma unroll
        for (const u32 key : keys) second = max(second, min(best, key)), best = max(best, key);
#pragma unroll 1
        for (int distance = 1; distance < 1 << params.group_lanes_log2; distance *= 2) {
            const u32 other = __shfl_xor_sync(ALL_LANES, best, distance),
                      other_second = __shfl_xor_sync(ALL_LANES, second, distance);
            second = max(max(second, other_second), min(best, other)), best = max(best, other);
        }
        if (params.correction_bias.base && second) best = key_of(merit_of(best) + merit_of(second));
        int better = 0;
#pragma unroll 4
        for (int other = 0; other < params.groups; ++other) {
            const u32 theirs = __shfl_sync(ALL_LANES, best, other << params.group_lanes_log2);
            better += theirs > best || (theirs == best && other < group);
        }
        return better < params.top_groups;
    }

    DEVICE int take_best() {
        u32 own = 0;
        int index = 0;
#pragma unroll
        for (const u32 key : keys) own = max(own, key);
#pragma unroll
        for (int i = MOST - 1; i >= 0; --i) index = keys[i] == own ? i : index;
        const int best = warp_minimum(own == __reduce_max_sync(ALL_LANES, own) ? first + index : 1 << 30);
#pragma unroll
        for (int i = 0; i < MOST; ++i) keys[i] = first + i == best ? 0 : keys[i];
        return best;
    }
};

template <int MOST>
DEVICE Choice choice_of(const Choose& params, int token) {
    Chooser<MOST> chooser{params, token};
    const bool is_padding = params.is_padding.base && *quad_address(params.is_padding, {0, 0, token});
    const int id = chooser.choose_id();
    const float weight = chooser.weight_of(id);
    return {is_padding ? -1 : id, is_padding ? 0 : weight};
}

DEVICE void store_choice(const Choose& params, int token, Choice choice) {
    if (lane_index() >= params.top_k) return;
    store_index(params.ids, token, lane_index(), choice.id),
        store_float(params.weights, token, lane_index(), choice.weight);
}

template <int MOST>
DEVICE void choose(const Choose& params) {
    constexpr int WARPS = AUXILIARY_THREADS / 32;
    wait_for_prior_kernel();
    let_next_kernel_start();
    for (int token = blockIdx.x * WARPS + warp_index(); token < params.tokens; token += gridDim.x * WARPS)
        store_choice(params, token, choice_of<MOST>(params, token));
}
