// From an expert's gate and up values to its hidden ones. src/cpu/moe.rs does the same.
#pragma once
#include "epilogue/quad.cuh"
#include "quantize/formats.cuh"

DEVICE float load_float(const View& view, int batch, int row, int column) {
    const char* from = quad_address(view, {batch, row, column});
    return view.dtype == FP32 ? *(const float*)from : widen_half(view.dtype, *(const u16*)from);
}

DEVICE float swiglu(const Activation& activation, float gate, float up) {
    gate = smaller_or_nan(gate, activation.limit);
    up = -smaller_or_nan(-smaller_or_nan(up, activation.limit), activation.limit);
    return __fdividef(gate, 1 + __expf(-activation.alpha * gate)) * (up + activation.beta);
}

// A whole warp finishes 128 columns of a row. Each lane has four, from `column`.
DEVICE void store_hidden(const Activation& activation, const View& hidden, int row, int column, float4 gate,
                         float4 up) {
    const QuadPlace at = {0, row, column, activation.width - column};
    const float weight = activation.row_weights.base ? load_float(activation.row_weights, 0, 0, row) : 1;
    const auto value = [&](int i, float g, float u) { return i < at.count ? swiglu(activation, g, u) * weight : 0; };
    const float4 quad = {value(0, gate.x, up.x), value(1, gate.y, up.y), value(2, gate.z, up.z),
                         value(3, gate.w, up.w)};
    if (hidden.dtype != E4M3) {
        if (at.count > 0) store_half_quad(hidden, at, activation.vector, quad);
        return;
    }
    u32 largest =
        max(max(magnitude_bits(quad.x), magnitude_bits(quad.y)), max(magnitude_bits(quad.z), magnitude_bits(quad.w)));
    if (activation.scale_block == 128) {
        largest = __reduce_max_sync(ALL_LANES, largest);
    } else {
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2)
            largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    }
    if (at.count <= 0) return;
    const float scale = block_scale(E4M3, activation.power_of_two, largest);
    u32 codes = quad_to_e4m3(quad, inverse_of_normal(scale));
    char* to = quad_address(hidden, at);
    if (activation.vector) {
        *(u32*)to = codes;
    } else {
#pragma unroll 1
        for (int i = 0; i < smaller(at.count, 4); ++i, to += hidden.column_stride, codes >>= 8) *to = codes;
    }
    if ((column & (activation.scale_block - 1)) == 0)
        store_scale(activation.scales, 0, row, column >> (activation.scale_block == 128 ? 7 : 5),
                    at.count <= activation.scale_block, scale);
}
