// A thread's 16 neighbouring values of a row, on their way to codes. Those of one block lie in neighbouring lanes.
#pragma once
#include "formats/quad.cuh"
#include "quantize/formats.cuh"

constexpr int RUN_LENGTH = 16;

template <ElementType TYPE>
struct Run {
    static constexpr int WORDS = TYPE == FP32 ? 16 : 8;
    u32 words[WORDS] = {};

    // The run with this number in an aligned row.
    DEVICE void load_if(bool live, const char* row, u32 index) {
        const uint4* from = (const uint4*)row + index * (WORDS / 4);
#pragma unroll
        for (int i = 0; i < WORDS; i += 4)
            if (live) {
                const uint4 quad = from[i / 4];
                words[i] = quad.x, words[i + 1] = quad.y, words[i + 2] = quad.z, words[i + 3] = quad.w;
            }
    }

    DEVICE float value(int i) const {
        if constexpr (TYPE == FP32) return __uint_as_float(words[i]);
        if constexpr (TYPE == BF16) return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
        return widen_fp16(words[i / 2] >> i % 2 * 16);
    }

    // As magnitude_bits. The whole warp calls it.
    DEVICE u32 largest_in_block(u32 block_columns) const {
        u32 largest = largest_bits();
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            if (RUN_LENGTH * distance >= block_columns) break;
            largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        }
        return largest;
    }

    DEVICE uint4 e4m3(float inverse) const {
        return {four_e4m3(0, inverse), four_e4m3(4, inverse), four_e4m3(8, inverse), four_e4m3(12, inverse)};
    }
    DEVICE uint2 e2m1(float inverse) const { return {eight_e2m1(0, inverse), eight_e2m1(8, inverse)}; }

   private:
    // 16-bit values are compared two at a time.
    DEVICE u32 largest_bits() const {
        u32 most = 0;
#pragma unroll
        for (const u32 word : words)
            most = TYPE == FP32 ? max(most, word & 0x7FFFFFFF) : larger_halves(most, word & 0x7FFF7FFF);
        return TYPE == FP32 ? most : magnitude_bits(widen_16bit(TYPE, max(most >> 16, most & 0xFFFF)));
    }

    DEVICE u32 four_e4m3(int i, float inverse) const {
        return quad_to_e4m3({value(i), value(i + 1), value(i + 2), value(i + 3)}, inverse);
    }

    DEVICE u32 eight_e2m1(int first, float inverse) const {
        u32 codes = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) codes |= e2m1_code(value(first + i) * inverse) << 4 * i;
        return codes;
    }
};
