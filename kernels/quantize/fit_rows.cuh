// Rounds rows of FP32 to FP16. A row that would overflow, or sink among the subnormals, is first divided by a power of
// two, which is its scale. A warp takes a row. src/cpu/cast.rs follows the same rule.
#pragma once
#include "formats/quad.cuh"
#include "ptx/warp.cuh"
#include "quantize/formats.cuh"

DEVICE float fitting_scale(u32 largest) {
    const float magnitude = __uint_as_float(largest);
    const bool stays = (magnitude >= 0x1p-7f && magnitude <= 65504.0f) || largest >= INFINITY_BITS;
    return stays ? 1.0f : __uint_as_float(larger(int(largest >> 23) - 14, 1) << 23);
}

DEVICE void fit_rows(const Cast& cast) {
    constexpr int WARPS = AUXILIARY_THREADS / 32;
    wait_for_prior_kernel();
    for (int row = blockIdx.x * WARPS + threadIdx.x / 32; row < cast.rows; row += gridDim.x * WARPS) {
        const auto for_each_quad = [&](auto visit) {
#pragma unroll 4
            for (int column = 4 * lane_index(); column < cast.columns; column += 128) {
                const QuadPlace at = {0, row, column, cast.columns - column};
                visit(at, load_quad(cast.values, at, cast.vector));
            }
        };
        u32 largest = 0;
        for_each_quad([&](QuadPlace, float4 quad) {
            largest = max(max(largest, max(magnitude_bits(quad.x), magnitude_bits(quad.y))),
                          max(magnitude_bits(quad.z), magnitude_bits(quad.w)));
        });
        const float scale = fitting_scale(__reduce_max_sync(ALL_LANES, largest)), inverse = inverse_of_normal(scale);
        for_each_quad([&](QuadPlace at, float4 quad) {
            store_16bit_quad(cast.data, at, cast.vector,
                             {quad.x * inverse, quad.y * inverse, quad.z * inverse, quad.w * inverse});
        });
        if (lane_index() == 0) *(float*)cast.scales.row(0, row) = scale;
    }
}
