// Reads GGUF's blocks of 32 weights from any address in shared memory. Each code is exact in BF16. Of each half of a
// block, lane c of a quad gets codes 4c to 4c + 3, as two pairs.
#pragma once
#include "format/scales.cuh"

// It also reads the aligned word after them.
DEVICE u32 load_unaligned_word(u32 from) {
    return __funnelshift_r(load_shared_word(from & ~3), load_shared_word((from & ~3) + 4), 8 * from);
}

// Bytes 0 and 1, or 2 and 3, each at the bottom of 16 bits.
DEVICE u32 spread_pair(u32 word, int pair) { return permute_bytes(word, 0, pair ? 0x4342 : 0x4140); }

// An FP16 scale, and 32 signed bytes.
struct Q8Block {
    static constexpr int BYTES = 34;
    float scale;
    u32 pairs[2][2];

    DEVICE void load(u32 from, int quad_lane) {
        scale = widen_fp16(load_shared_half(from));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 word = load_unaligned_word(from + 2 + 4 * quad_lane + 16 * half);
            pairs[half][0] = widen(spread_pair(word, 0)), pairs[half][1] = widen(spread_pair(word, 1));
        }
    }

    // 128 plus the low seven bits, less 128, or less 256 if the sign is set.
    static DEVICE u32 widen(u32 codes) {
        return fma_bf16_pairs((codes & 0x007F007F) | 0x43004300, 0x3F803F80, (codes & 0x00800080) | 0xC300C300);
    }
};

// A UE8M0 scale, and 16 bytes. Byte j has the E2M1 codes j and, in its high bits, j + 16.
struct Mxfp4Block {
    static constexpr int BYTES = 17;
    float scale;
    u32 pairs[2][2];

    DEVICE void load(u32 from, int quad_lane) {
        scale = widen_short_scale(UE8M0, load_shared_word(from & ~3) >> from % 4 * 8 & 255);
        const u32 word = load_unaligned_word(from + 1 + 4 * quad_lane);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            pairs[0][i] = widen((spread_pair(word, i) & 0x000F000F) * 0x1040);
            pairs[1][i] = widen((spread_pair(word, i) & 0x00F000F0) * 0x104);
        }
    }

    // A code stands at bits 6 and 12. Its magnitude from one and its sign from the other are 2^126 too small.
    static DEVICE u32 widen(u32 twice) { return fma_bf16_pairs(twice & 0x81C081C0, 0x7E807E80, 0x80008000); }
};
