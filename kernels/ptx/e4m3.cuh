// Conversions to and from E4M3. Without FP8 instructions they take several others, and give the same bits.
#pragma once
#include "ptx/convert.cuh"

DEVICE u32 e4m3_by_integers(float value) {
    const float magnitude = fminf(fabsf(value), 448.0f);
    const u32 bits = __float_as_uint(magnitude), normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
    // The last place of 2^14 is the step of E4M3's subnormals.
    const u32 code = magnitude < 0x1p-6f ? __float_as_uint(magnitude + 0x1p14f) & 15 : normal;
    return value != value ? 0x7F : code | (__float_as_uint(value) >> 24 & 0x80);
}

// Rounds to nearest even, and saturates at 448.
DEVICE u16 pack_e4m3(float low, float high) {
    u16 pair;
    if constexpr (HAS_FP8)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else
        pair = e4m3_by_integers(low) | e4m3_by_integers(high) << 8;
    return pair;
}

// The word's low two codes, or its high two.
DEVICE u32 e4m3_pair_to_fp16(u32 word, bool high = false) {
    if constexpr (HAS_FP8) {
        u32 pair;
        u16 halves[2];
        asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));  // unlike a shift, this is free
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[high]));
        return pair;
    }
    // With its fields moved into place, a code is 2^8 too small. Times 36000 only NaN's overflows, which spoils the
    // sum.
    constexpr u32 TIMES_256 = 0x5C005C00, TIMES_36000 = 0x78657865, MINUS_0 = 0x80008000;
    const u32 small = permute_bytes(word, 0, high ? 0xB3A2 : 0x9180) << 7 & 0xBF80BF80;
    return fma_fp16_pairs(fma_fp16_pairs(small, TIMES_36000, MINUS_0), 0, fma_fp16_pairs(small, TIMES_256, MINUS_0));
}
