// The gradients of the activation, which is a factor of the gate value times one of the up value. A warp takes a row.
// src/cpu/activation_backward.rs does the same.
#pragma once
#include "moe/activate.cuh"

struct Factor {
    float value, slope;
};

DEVICE Factor gate_factor(const Activation& activation, float gate) {
    const float limit = activation.limit, alpha = activation.alpha, held = smaller_or_nan(gate, limit);
    const auto silu = [&](float value) {
        const float share = rough_sigmoid(alpha, value);
        return Factor{value * share, share * fmaf(alpha * value, 1 - share, 1)};
    };
    if (activation.kind == RELU2) return {1, 0};
    if (activation.kind == SITU) {
        const float soft = tanhf(gate * rough_inverse(alpha)), share = rough_sigmoid(1, gate);
        return {alpha * soft * share, share * (1 - soft * soft + alpha * soft * (1 - share))};
    }
    Factor found = silu(activation.kind == SILU ? held : gate);
    if (activation.kind == SILU_THEN_CLAMP)
        return {smaller_or_nan(found.value, limit), found.value > limit ? 0 : found.slope};
    if (activation.kind == GELU) {
        const float share = normal_distribution(held);
        found = {held * share, fmaf(0.398942280f * held, rough_power_of_two(-0.721347520f * held * held), share)};
    } else if (activation.kind == GELU_TANH) {
        const float share = rough_sigmoid(1.59576912f, held * fmaf(held * held, 0.044715f, 1));
        found = {held * share, fmaf(1.59576912f * held * share * (1 - share), fmaf(held * held, 0.134145f, 1), share)};
    }
    return {found.value, gate > limit ? 0 : found.slope};
}

DEVICE Factor up_factor(const Activation& activation, float up) {
    const float limit = activation.limit, beta = activation.beta;
    if (activation.kind == RELU2) return {squared_relu(up), 2 * larger_or_nan(up, 0)};
    if (activation.kind != SITU)
        return {beta - smaller_or_nan(-smaller_or_nan(up, limit), limit), fabsf(up) > limit ? 0.0f : 1};
    if (!beta) return {up, 1};
    const float soft = tanhf(up * rough_inverse(beta));
    return {beta * soft, 1 - soft * soft};
}

// It returns this lane's part of the gradient of the row's weight.
template <bool IS_PLAIN_SILU>
DEVICE float differentiate_row(const ActivateBackward& params, int row) {
    Activation activation = params.forward.activation;
    if (IS_PLAIN_SILU) activation.kind = SILU;
    const int run = has_gate(activation) ? activation.run.value : 0, count = params.vector ? 4 : 1;
    const float weight = activation.row_weights.base ? load_float(activation.row_weights, 0, row) : 1;
    float of_weight = 0;
    for (int column = count * lane_index(); column < activation.width; column += 32 * count) {
        const int gate = column + activation.run.quotient(column) * run;
        const QuadPlace own = {0, row, column, count}, gates = {0, row, gate, count}, ups = {0, row, gate + run, count};
        float4 g = load_quad(params.forward.sums, gates, params.vector),
               u = load_quad(params.forward.sums, ups, params.vector),
               h = load_quad(params.of_hidden, own, params.vector);
        // Each value becomes its gradient, and the hidden gradient the weighted value.
        const auto differentiate = [&](float& gate, float& up, float& hidden) {
            const Factor first = gate_factor(activation, gate), second = up_factor(activation, up);
            gate = hidden * weight * first.slope * second.value, up = hidden * weight * first.value * second.slope;
            of_weight = fmaf(hidden, first.value * second.value, of_weight),
            hidden = first.value * second.value * weight;
        };
        differentiate(g.x, u.x, h.x), differentiate(g.y, u.y, h.y), differentiate(g.z, u.z, h.z),
            differentiate(g.w, u.w, h.w);
        if (run) store_quad(params.of_sums, gates, params.vector, g);
        store_quad(params.of_sums, ups, params.vector, u);
        if (params.forward.hidden.base) store_quad(params.forward.hidden, own, params.vector, h);
    }
    return of_weight;
}

DEVICE void activate_backward(const ActivateBackward& params) {
    constexpr int WARPS = AUXILIARY_THREADS / 32;
    wait_for_prior_kernel();
    let_next_kernel_start();
    const int2 rows = live_rows(params.forward);
    for (int row = rows.x + blockIdx.x * WARPS + warp_index(); row < rows.y; row += gridDim.x * WARPS) {
        const float total = warp_total(params.forward.activation.kind == SILU ? differentiate_row<true>(params, row)
                                                                              : differentiate_row<false>(params, row));
        if (params.of_weights.base && lane_index() == 0) store_float(params.of_weights, 0, row, total);
    }
}
