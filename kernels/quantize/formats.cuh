// The rule that turns a block's values into a scale and codes. src/cpu/cast.rs follows it bit for bit.
#pragma once
#include "formats/scales.cuh"
#include "params/cast.cuh"
#include "ptx/e4m3.cuh"
#include "ptx/thread.cuh"

constexpr u32 INFINITY_BITS = 0x7F800000, NAN_BITS = 0x7FC00000, MANTISSA = 0x7FFFFF;

// These order as the magnitudes do, with NaN above all.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7FFFFFFF; }

// No scale is subnormal, so that its inverse exists. Under the least one, a normal value still has a normal code.
DEVICE float block_scale(ElementType codes, bool power_of_two, u32 largest, bool by_reciprocal = false) {
    // For these two divisors, one correction rounds as a division does. A real one would bring a call with it.
    const float top = codes == E4M3 ? 448.0f : 6.0f, inverse = codes == E4M3 ? 1 / 448.0f : 1 / 6.0f;
    const float magnitude = fmaxf(__uint_as_float(largest), top * 0x1p-126f), guess = __fmul_rn(magnitude, inverse);
    const float scale = by_reciprocal ? guess : fmaf(fmaf(-top, guess, magnitude), inverse, guess);
    const u32 dropped = power_of_two ? MANTISSA : 0, rounded = (__float_as_uint(scale) + dropped) & ~dropped;
    return __uint_as_float(largest >= INFINITY_BITS ? NAN_BITS : rounded);
}
DEVICE float block_scale(const Cast& cast, u32 largest) {
    largest = max(largest, __float_as_uint(cast.least_magnitude));
    return block_scale(cast.data.dtype, cast.power_of_two, largest, cast.scale_by_reciprocal);
}

// What is no power of two becomes NaN, and not a scale that is silently wrong. Zero counts as the smallest scale.
DEVICE u32 ue8m0_code(float scale) {
    const u32 bits = __float_as_uint(scale);
    return bits == 1 << 22 ? 0 : bits & MANTISSA || bits >= INFINITY_BITS ? 255 : bits >> 23;
}

// The last scale of a row also clears the rest of its packed word.
DEVICE void store_scale_at(ElementType type, char* to, int block, bool is_last, float scale) {
    if (type == FP32) return void(*(float*)to = scale);
    *to = ue8m0_code(scale);
#pragma unroll 1
    for (int spare = type == UE8M0X4 && is_last ? 3 - block % 4 : 0; spare > 0; --spare) to[spare] = 0;
}
DEVICE void store_scale(const View& scales, int batch, int row, int block, bool is_last, float scale) {
    store_scale_at(scales.dtype, scales.row(batch, row) + scale_offset(scales, block), block, is_last, scale);
}

DEVICE char* output_scale_address(const OutputScales& scales, int batch, int row, int block) {
    const View& view = scales.view;
    const int word = block / 4 * 128 + row % 32 * 4 + row % 128 / 32;
    return view.row(batch, scales.are_tiled ? row / 128 : row) +
           (scales.are_tiled ? word * view.column_stride + block % 4 : scale_offset(view, block));
}

DEVICE u32 quad_to_e4m3(float4 quad, float inverse) {
    return pack_e4m3(quad.x * inverse, quad.y * inverse) | u32(pack_e4m3(quad.z * inverse, quad.w * inverse)) << 16;
}

// Ties go to the even code, and there is no negative zero.
DEVICE u32 e2m1_code(float value) {
    const float x = fabsf(value);
    const u32 code = (x > 0.25f) + (x >= 0.75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) + (x >= 3.5f) + (x > 5.0f);
    return code && value < 0 ? code | 8 : code;
}

DEVICE float widen_e2m1(u32 code) {
    const float magnitude = (0xC8643210 >> (code & 7) * 4 & 15) * 0.5f;
    return code & 8 ? -magnitude : magnitude;
}
