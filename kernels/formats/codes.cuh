// Codes whose scales are a tensor of their own, as checkpoints store them. Lane c of a quad turns codes 2c and 2c + 1
// of every eight into a pair of BF16 numbers.
//
// A row has 128 bytes in a K block, and a scale for each RUN values at most. `factor` makes a scale ready for `pair`,
// and `zeros` does so for the zero points of a thread's two rows.
#pragma once
#include "formats/scales.cuh"
#include "params/weight_only.cuh"
#include "ptx/bf16.cuh"
#include "ptx/e4m3.cuh"

// What a pair is: the codes, which are exact; or the weights, rounded once. Some types have a quicker way to those for
// weights that are `is_usual`.
enum Decoding { UNSCALED, ROUNDED, ROUNDED_USUAL };

// From the lowest bits of a word, whatever lies above them. These take no branch.
DEVICE float widen_float_scale(ElementType type, u32 bits) {
    const float from_fp16 = widen_fp16(bits), other = __uint_as_float(bits << (type == BF16 ? 16 : 0));
    return type == FP16 ? from_fp16 : other;
}
DEVICE float widen_power_of_two(u32 bits) { return widen_short_scale(UE8M0, bits & 255); }

template <int BITS_, int RUN_ = 32>
struct CodeType {
    static constexpr int BITS = BITS_, RUN = RUN_;
    static constexpr bool IS_GGUF = false, HAS_GRID = false, HAS_ZERO_POINTS = false, HAS_USUAL_WAY = false,
                          SHARES_ROWS = false, ALWAYS_SCALES = false;
    // What the sums lack.
    static constexpr float SUM_FACTOR = 1;
    static DEVICE float widen(ElementType type, u32 bits) { return widen_float_scale(type, bits); }
    static DEVICE u32 factor(float scale) { return __float_as_uint(scale); }
};

// A lane's place in a row's codes, and the scale and zero point there.
struct CodePlace {
    int quad_lane, eight, is_lower;
    int4 codes;  // the 16 bytes that have this eight's nibbles, or in `x` the lane's two bytes
    u32 factor, zeros;

    DEVICE u32 word(int index) const {
        return index == 0 ? codes.x : index == 1 ? codes.y : index == 2 ? codes.z : codes.w;
    }
};

struct E4m3Codes : CodeType<8> {
    static constexpr bool SHARES_ROWS = true;
    static DEVICE float widen(ElementType type, u32 bits) {
        const float power = widen_power_of_two(bits), other = widen_float_scale(type, bits);
        return type == UE8M0 || type == UE8M0X4 ? power : other;
    }
    template <Decoding WAY>
    static DEVICE u32 pair(const StoredWeights&, CodePlace at) {
        const u32 halves = e4m3_pair_to_fp16(at.word(0));
        const float scale = WAY == UNSCALED ? 1 : __uint_as_float(at.factor);
        return pack_bf16(widen_fp16(halves) * scale, widen_fp16(halves >> 16) * scale);
    }
};

struct Int8Codes : CodeType<8> {
    static constexpr bool HAS_ZERO_POINTS = true;
    static DEVICE u32 zeros(int upper, int lower) { return (upper | lower << 8) ^ 0x8080; }
    template <Decoding WAY>
    static DEVICE u32 pair(const StoredWeights& weights, CodePlace at) {
        const u32 codes = at.word(0) ^ (weights.is_signed ? 0 : 0x8080);
        const float scale = WAY == UNSCALED ? 1 : __uint_as_float(at.factor);
        const auto value = [&](int i) { return (raised_byte(codes, i) - raised_byte(at.zeros, at.is_lower)) * scale; };
        return pack_bf16(value(0), value(1));
    }
};

struct Int4Codes : CodeType<4> {
    static constexpr bool HAS_ZERO_POINTS = true, HAS_USUAL_WAY = true;
    static DEVICE bool is_usual(const StoredWeights& weights) {
        return weights.scales.dtype == BF16 && !weights.zero_points.base;
    }
    // The scale's first eight bits, and the next eight. A code times the rest of an FP16 scale is exact.
    static DEVICE u32 factor(float scale) {
        const u32 high = __float_as_uint(scale) & 0xFFFF0000;
        return high | pack_bf16(scale - __uint_as_float(high), 0);
    }
    // -128 less each.
    static DEVICE u32 zeros(int upper, int lower) { return 0xC300C300 | upper | lower << 16; }
    template <Decoding WAY>
    static DEVICE u32 pair(const StoredWeights&, CodePlace at) {
        const u32 two = permute_bytes(at.word(at.eight & 2), at.word(at.eight & 2 | 1), 0x40 + 0x11 * at.quad_lane);
        const u32 raised = masked_or(byte_times<false>(two, at.eight % 2, 0x1001, 0), 0x000F000F, 0x43004300);
        if (WAY == ROUNDED_USUAL) return times_bf16(plus_bf16(raised, 0xC308C308), low_twice(at.factor));
        const u32 codes = plus_bf16(raised, at.is_lower ? high_twice(at.zeros) : low_twice(at.zeros));
        return WAY == UNSCALED ? codes
                               : fma_bf16_pairs(codes, high_twice(at.factor), times_bf16(codes, low_twice(at.factor)));
    }
};

// With their fields moved into place, E2M1 codes are BF16 numbers that are 2^126 too small.
constexpr u32 E2M1_FIELDS = 0x81C081C0, BF16_2_TO_126 = 0x7E807E80;
DEVICE u32 tiny_e2m1_pair(CodePlace at) {
    const u32 word = at.word(at.eight % 4);
    return permute_bytes(word << 4, word, 0xC480 + 0x1111 * at.quad_lane) << 2 & E2M1_FIELDS;
}

struct Mxfp4Codes : CodeType<4> {
    static DEVICE float widen(ElementType, u32 bits) { return widen_power_of_two(bits); }
    template <Decoding WAY>
    static DEVICE u32 pair(const StoredWeights&, CodePlace at) {
        const u32 codes = times_bf16(tiny_e2m1_pair(at), BF16_2_TO_126);
        return WAY == UNSCALED ? codes : times_bf16(codes, high_twice(at.factor));
    }
};

// Its E4M3 scales make up for as much of the 2^126 as they can. The products are exact, so scaling them costs nothing.
struct Nvfp4Codes : CodeType<4, 16> {
    static constexpr bool ALWAYS_SCALES = true;
    static constexpr float SUM_FACTOR = 0x1p8f;
    static DEVICE float widen(ElementType, u32 bits) { return widen_fp16(e4m3_pair_to_fp16(bits)); }
    static DEVICE u32 factor(float scale) { return __float_as_uint(scale * 0x1p118f); }
    template <Decoding>
    static DEVICE u32 pair(const StoredWeights&, CodePlace at) {
        return times_bf16(tiny_e2m1_pair(at), high_twice(at.factor));
    }
};

// Of a word that has the codes or zero points of neighbouring rows.
template <int BITS>
DEVICE int code_of_row(const StoredWeights& weights, u32 word, int row) {
    const int place = BITS == 4 && weights.has_awq_order ? row % 8 / 2 + row % 2 * 4 : row % (32 / BITS);
    return word >> BITS * place & (1 << BITS) - 1;
}

template <int BITS>
DEVICE int zero_point_in(const StoredWeights& weights, u32 word, int row) {
    return code_of_row<BITS>(weights, word, row) + weights.zero_point_offset & (1 << BITS) - 1;
}
