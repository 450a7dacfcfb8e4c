// Codes whose scales are a tensor of their own, as checkpoints store them. Lane c of a quad turns codes 2c and 2c + 1
// of every eight into a pair of BF16 weights, which are rounded once.
//
// A row has 128 bytes in a K block, and a scale for each RUN values at most. `factor` makes a scale ready for `pair`,
// and `zeros` does so for the zero points of a thread's two rows. Some have a quicker way for weights that are
// `is_usual`.
#pragma once
#include "formats/scales.cuh"
#include "params/weight_only.cuh"
#include "ptx/e4m3.cuh"

// From the lowest bits of a word, whatever lies above them.
DEVICE float widen_scale_bits(ElementType type, u32 bits) {
    return widen_scale(type, type == UE8M0 || type == UE8M0X4 ? bits & 255 : bits);
}

template <int BITS_, int RUN_ = 32>
struct CodeType {
    static constexpr int BITS = BITS_, RUN = RUN_;
    static constexpr bool IS_GGUF = false, HAS_GRID = false, HAS_ZERO_POINTS = false, HAS_USUAL_WAY = false,
                          SHARES_ROWS = false;
    // What the sums lack.
    static constexpr float SUM_FACTOR = 1;
    static DEVICE bool is_usual(const StoredWeights&) { return false; }
    static DEVICE float widen(const StoredWeights& weights, u32 bits) {
        return widen_scale_bits(weights.scales.dtype, bits);
    }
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

constexpr u32 BF16_ONES = 0x3F803F80, BF16_MINUS_ZEROS = 0x80008000;
DEVICE u32 times_bf16(u32 pair, u32 factors) { return fma_bf16_pairs(pair, factors, BF16_MINUS_ZEROS); }
// These cost nothing as an operand of BF16 math.
DEVICE u32 low_twice(u32 word) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
    return word;
}
DEVICE u32 high_twice(u32 word) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
    return word;
}

struct E4m3Codes : CodeType<8> {
    static constexpr bool SHARES_ROWS = true;
    template <bool>
    static DEVICE u32 pair(const StoredWeights&, CodePlace at) {
        const u32 halves = e4m3_pair_to_fp16(at.word(0));
        const float scale = __uint_as_float(at.factor);
        return pack_bf16(widen_fp16(halves) * scale, widen_fp16(halves >> 16) * scale);
    }
};

struct Int8Codes : CodeType<8> {
    static constexpr bool HAS_ZERO_POINTS = true;
    static DEVICE u32 zeros(int upper, int lower) { return (upper | lower << 8) ^ 0x8080; }
    template <bool>
    static DEVICE u32 pair(const StoredWeights& weights, CodePlace at) {
        const u32 codes = at.word(0) ^ (weights.is_signed ? 0 : 0x8080);
        const auto value = [&](int i) {
            return (raised_byte(codes, i) - raised_byte(at.zeros, at.is_lower)) * __uint_as_float(at.factor);
        };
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
    template <bool USUAL>
    static DEVICE u32 pair(const StoredWeights&, CodePlace at) {
        const u32 two = permute_bytes(at.word(at.eight & 2), at.word(at.eight & 2 | 1), 0x40 + 0x11 * at.quad_lane);
        const u32 raised = masked_or(byte_times<false>(two, at.eight % 2, 0x1001, 0), 0x000F000F, 0x43004300);
        const u32 codes = fma_bf16_pairs(raised, BF16_ONES,
                                         USUAL         ? 0xC308C308
                                         : at.is_lower ? high_twice(at.zeros)
                                                       : low_twice(at.zeros));
        return fma_bf16_pairs(codes, high_twice(at.factor),
                              USUAL ? BF16_MINUS_ZEROS : times_bf16(codes, low_twice(at.factor)));
    }
};

// With their fields moved into place, E2M1 codes are BF16 numbers that are 2^126 too small.
DEVICE u32 tiny_e2m1_pair(CodePlace at) {
    const u32 word = at.word(at.eight % 4);
    return permute_bytes(word << 4, word, 0xC480 + 0x1111 * at.quad_lane) << 2 & 0x81C081C0;
}

// Its scales are exact in BF16. The unusual ones are repacked, as FG_PACKING_FP4_V1 says.
struct Mxfp4Codes : CodeType<4> {
    static constexpr bool HAS_USUAL_WAY = true;
    static DEVICE bool is_usual(const StoredWeights& weights) { return weights.data.dtype != REPACKED_E2M1; }
    template <bool USUAL>
    static DEVICE u32 pair(const StoredWeights&, CodePlace at) {
        return times_bf16(times_bf16(USUAL ? tiny_e2m1_pair(at) : repacked(at), 0x7E807E80), high_twice(at.factor));
    }

   private:
    static DEVICE u32 repacked(CodePlace at) {
        const int half = at.eight / 2 % 2, odd = at.quad_lane % 2;
        const u32 word = at.quad_lane < 2 ? at.word(at.eight % 2 * 2) : at.word(at.eight % 2 * 2 + 1);
        const u32 magnitudes = permute_bytes(word, 0, 0x4440 + 2 * half + odd) * 0x40040 & 0x01C001C0;
        return masked_or(permute_bytes(word << 4 * half, 0, 0x1000 + 0x2020 * odd), BF16_MINUS_ZEROS, magnitudes);
    }
};

// Its scales are E4M3. Those make up for as much of the 2^126 as they can.
struct Nvfp4Codes : CodeType<4, 16> {
    static constexpr float SUM_FACTOR = 0x1p8f;
    static DEVICE float widen(const StoredWeights&, u32 bits) { return widen_fp16(e4m3_pair_to_fp16(bits)); }
    static DEVICE u32 factor(float scale) { return __float_as_uint(scale * 0x1p118f); }
    template <bool>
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
