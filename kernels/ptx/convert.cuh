// Conversions in registers. All round to nearest even.
#pragma once
#include "base.cuh"

DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
DEVICE u32 pack_fp16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
// Across the warp, an 8x8 matrix of 16-bit values: lane 4g + c holds columns 2c and 2c + 1 of row g.
DEVICE u32 transpose_matrix(u32 pair) {
    u32 transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
    return transposed;
}
DEVICE float widen_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }
DEVICE float widen_fp16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
DEVICE u32 round_to_tf32(u32 bits) {
    if constexpr (!SINCE_HOPPER)
        return (bits << 1 > 0xFF000000 ? 0x7FFFFFFF : bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFF;
    else
        asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}
DEVICE u32 larger_halves(u32 first, u32 second) {
    u32 pair;
    if constexpr (!SINCE_HOPPER)
        pair = __vmaxu2(first, second);
    else
        asm("max.u16x2 %0, %1, %2;" : "=r"(pair) : "r"(first), "r"(second));
    return pair;
}
// Each of the selector's low four nibbles picks one of the eight bytes, or with its top bit set, eight copies of that
// byte's top bit.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}
// In one instruction, which the compiler does not make of two constants.
DEVICE u32 masked_or(u32 bits, u32 mask, u32 others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(others));
    return bits;
}
// `addend` plus a byte of the word, taken as signed or not, times a 16-bit factor. It leaves the logic unit free.
template <bool SIGNED>
DEVICE u32 byte_times(u32 word, int byte, u32 factor, u32 addend) {
    factor <<= byte % 2 * 16;
    if (SIGNED && byte < 2) asm("dp2a.lo.u32.s32 %0, %1, %2, %0;" : "+r"(addend) : "r"(factor), "r"(word));
    if (SIGNED && byte >= 2) asm("dp2a.hi.u32.s32 %0, %1, %2, %0;" : "+r"(addend) : "r"(factor), "r"(word));
    if (!SIGNED && byte < 2) asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(addend) : "r"(factor), "r"(word));
    if (!SIGNED && byte >= 2) asm("dp2a.hi.u32.u32 %0, %1, %2, %0;" : "+r"(addend) : "r"(factor), "r"(word));
    return addend;
}
// A signed byte of the word, plus BYTE_BASE.
constexpr float BYTE_BASE = 384;
DEVICE float raised_byte(u32 word, int byte) {
    return __uint_as_float(byte_times<true>(word, byte, 1 << 15, __float_as_uint(BYTE_BASE)));
}
DEVICE float rough_inverse(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
DEVICE float rough_root(float value) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
    return value;
}
DEVICE float rough_power_of_two(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}
// As __frcp_rn where the value and its inverse are normal, without the call that it makes for the others.
DEVICE float inverse_of_normal(float value) {
    const float guess = rough_inverse(value);
    return fmaf(guess, -fmaf(value, guess, -1.0f), guess);
}
DEVICE float larger_or_nan(float first, float second) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(first), "f"(second));
    return larger;
}
DEVICE float smaller_or_nan(float first, float second) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(first) : "f"(second));
    return first;
}
DEVICE u32 fma_fp16_pairs(u32 first, u32 second, u32 addend) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(addend) : "r"(first), "r"(second));
    return addend;
}
DEVICE u32 fma_bf16_pairs(u32 first, u32 second, u32 addend) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(addend) : "r"(first), "r"(second));
    return addend;
}
