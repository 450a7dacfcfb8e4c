// Reads GGUF's blocks of 32 weights from any address in shared memory. Each code is exact in BF16. Of each half of a
// block, lane c of a quad gets codes 4c to 4c + 3, as the even two and the odd two.
#pragma once
#include "formats/fp4.cuh"
#include "formats/scales.cuh"

// Four bytes that start `skipped` % 4 bytes into an aligned word. It always reads the next word too.
struct FourBytes {
    u32 even, odd;  // those two, each at the bottom of 16 bits, and anything above

    DEVICE FourBytes(u32 word, u32 skipped) {
        const u32 low = load_shared_word(word), high = load_shared_word(word + 4);
        even = __funnelshift_r(low, high, 8 * skipped), odd = even >> 8;
    }
};

// An FP16 scale, and 32 signed bytes.
struct Q8Block {
    static constexpr int BYTES = 34;
    float scale;
    u32 pairs[2][2];

    DEVICE void load(u32 from, int quad_lane) {
        scale = widen_fp16(load_shared_half(from));
        from += 2 + 4 * quad_lane;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const FourBytes codes((from & ~3) + 16 * half, from);
            pairs[half][0] = bytes_to_bf16(codes.even), pairs[half][1] = bytes_to_bf16(codes.odd);
        }
    }
};

// An FP16 scale, and 16 bytes. Byte j has the codes j and, in its high bits, j + 16; each is 8 more than its value.
struct Q4Block {
    static constexpr int BYTES = 18;
    float scale;
    u32 pairs[2][2];

    DEVICE void load(u32 from, int quad_lane) {
        scale = widen_fp16(load_shared_half(from));
        from += 2 + 4 * quad_lane;
        const FourBytes codes(from & ~3, from);
#pragma unroll
        for (int half = 0; half < 2; ++half)
            pairs[half][0] = widen(codes.even >> 4 * half), pairs[half][1] = widen(codes.odd >> 4 * half);
    }

    // 128 plus the code, less 136.
    static DEVICE u32 widen(u32 codes) { return plus_bf16(masked_or(codes, 0x000F000F, 0x43004300), 0xC308C308); }
};

// A UE8M0 scale, and 16 bytes. Byte j has the E2M1 codes j and, in its high bits, j + 16.
struct Mxfp4Block {
    static constexpr int BYTES = 17;
    float scale;
    u32 pairs[2][2];

    DEVICE void load(u32 from, int quad_lane) {
        scale = widen_short_scale(UE8M0, load_shared_word(from & ~3) >> from % 4 * 8 & 255);
        from += 1 + 4 * quad_lane;
        const FourBytes codes(from & ~3, from);
        pairs[0][0] = e2m1_to_bf16((codes.even & 0x000F000F) * 0x1040),
        pairs[0][1] = e2m1_to_bf16((codes.odd & 0x000F000F) * 0x1040);
        pairs[1][0] = e2m1_to_bf16((codes.even & 0x00F000F0) * 0x104),
        pairs[1][1] = e2m1_to_bf16((codes.odd & 0x00F000F0) * 0x104);
    }
};
