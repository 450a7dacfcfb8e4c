// How the kernels for one token multiply a step. A lane has two chunks of 16 bytes, 64 apart, of a row in each half of
// the strip. Every column of mma's B is the token, which lies in shared memory as 16-bit values.
#pragma once
#include "formats/codes.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"
#include "quantize/formats.cuh"

template <int BITS_>
struct GemvFormat {
    static constexpr int BITS = BITS_;
    // SCALED weights have a scale for each half of a step. With OWN_SCALES, each chunk has one.
    static constexpr bool SCALED = false, OWN_SCALES = false, MAY_QUANTIZE = false;
    // If not 0, a word of the token has two values that lie this far apart.
    static constexpr int PAIR_DISTANCE = 0;

    static DEVICE uint2 as_token(float4 quad) { return {pack_bf16(quad.x, quad.y), pack_bf16(quad.z, quad.w)}; }
    // Of four E4M3 codes.
    static DEVICE uint2 widened(u32 codes) {
        const u32 low = e4m3_pair_to_fp16(codes), high = e4m3_pair_to_fp16(codes, true);
        return as_token({widen_fp16(low), widen_fp16(low >> 16), widen_fp16(high), widen_fp16(high >> 16)});
    }
};

// For a whole warp, which holds 128 values.
template <class Format>
DEVICE uint2 round_token(float4 quad, bool quantizes, bool power_of_two, float& scale) {
    scale = 1;
    if (!Format::MAY_QUANTIZE || (Format::BITS < 8 && !quantizes)) return Format::as_token(quad);
    const u32 largest =
        max(max(magnitude_bits(quad.x), magnitude_bits(quad.y)), max(magnitude_bits(quad.z), magnitude_bits(quad.w)));
    scale = block_scale(E4M3, power_of_two, __reduce_max_sync(ALL_LANES, largest));
    return Format::widened(quad_to_e4m3(quad, inverse_of_normal(scale)));
}

// E4M3 is exact in FP16.
struct GemvE4m3 : GemvFormat<8> {
    static constexpr bool SCALED = true, MAY_QUANTIZE = true;

    static DEVICE uint2 widened(u32 codes) { return {e4m3_pair_to_fp16(codes), e4m3_pair_to_fp16(codes, true)}; }

    static DEVICE void multiply(float (&sums)[2][4], const int* first, const int* second, const int* token) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint2 upper = widened(first[i]), lower = widened(second[i]);
            mma_fp16(sums[i % 2], {upper.x, lower.x, upper.y, lower.y}, token[2 * i], token[2 * i + 1]);
        }
    }
};

struct GemvE4m3ByChannel : GemvE4m3 {
    static constexpr bool SCALED = false, OWN_SCALES = true;
    static DEVICE float scale(ElementType type, u32 bits) { return widen_float_scale(type, bits); }
};

struct GemvBf16 : GemvFormat<16> {
    static DEVICE void multiply(float (&sums)[2][4], const int* first, const int* second, const int* token) {
#pragma unroll
        for (int i = 0; i < 4; i += 2)
            mma_bf16(sums[i / 2], {u32(first[i]), u32(second[i]), u32(first[i + 1]), u32(second[i + 1])}, token[i],
                     token[i + 1]);
    }
};

// `Format::pair(word, i)` gives nibbles i and i + 4 in BF16.
template <class Format>
struct GemvNibbles : GemvFormat<4> {
    static constexpr bool OWN_SCALES = true;
    static constexpr int PAIR_DISTANCE = 4;

    static DEVICE void multiply(float (&sums)[2][4], const int* first, const int* second, const int* token) {
#pragma unroll
        for (int i = 0; i < 16; i += 2) {
            const auto pairs = [&](const int* words, int next) { return Format::pair(words[i / 4], i % 4 + next); };
            mma_bf16(sums[i / 2 % 2], {pairs(first, 0), pairs(second, 0), pairs(first, 1), pairs(second, 1)}, token[i],
                     token[i + 1]);
        }
    }
};

struct GemvInt4 : GemvNibbles<GemvInt4> {
    static DEVICE float scale(ElementType type, u32 bits) { return widen_float_scale(type, bits); }
    static DEVICE u32 pair(u32 word, int i) {
        return plus_bf16(masked_or(word >> 4 * i, 0x000F000F, 0x43004300), 0xC308C308);
    }
};

template <bool REPACKED>
struct GemvMxfp4 : GemvNibbles<GemvMxfp4<REPACKED>> {
    static constexpr bool MAY_QUANTIZE = true;
    static constexpr int PAIR_DISTANCE = REPACKED ? 16 : 4;
    static DEVICE float scale(ElementType, u32 bits) { return widen_power_of_two(bits); }

    static DEVICE u32 pair(u32 word, int i) {
        // A plain code goes to bits 6 and 12, for its magnitude and for its sign.
        const u32 plain = (word >> i / 2 * 8 & 0x000F000F << i % 2 * 4) * (i % 2 ? 0x104 : 0x1040) & E2M1_FIELDS;
        const u32 magnitudes = (i < 2 ? word << (6 - 4 * i) : word >> (4 * i - 6)) & 0x01C001C0;
        const u32 repacked = masked_or(permute_bytes(word, word << 4, 0x4000 + 0x1010 * i), 0x80008000, magnitudes);
        return times_bf16(REPACKED ? repacked : plain, BF16_2_TO_126);
    }
};
