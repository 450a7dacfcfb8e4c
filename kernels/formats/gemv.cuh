// How the kernels for one token multiply a step. A lane has two chunks of 16 bytes, 64 apart, of a row in each half of
// the strip. Every column of mma's B is the token, which lies in shared memory as 16-bit values.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"
#include "quantize/formats.cuh"

// E4M3 is exact in FP16.
struct GemvE4m3 {
    static constexpr int ELEMENT_BYTES = 1;
    static constexpr bool SCALED = true;

    static DEVICE uint2 widened(u32 codes) { return {e4m3_pair_to_fp16(codes), e4m3_pair_to_fp16(codes, true)}; }

    // For a whole warp, which holds a K block.
    static DEVICE uint2 rounded(float4 quad, bool power_of_two, float& scale) {
        const u32 largest = max(max(magnitude_bits(quad.x), magnitude_bits(quad.y)),
                                max(magnitude_bits(quad.z), magnitude_bits(quad.w)));
        scale = block_scale(E4M3, power_of_two, __reduce_max_sync(ALL_LANES, largest));
        return widened(quad_to_e4m3(quad, inverse_of_normal(scale)));
    }

    static DEVICE void multiply(float (&sums)[2][4], const int* first, const int* second, const int* token) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint2 upper = widened(first[i]), lower = widened(second[i]);
            mma_fp16(sums[i % 2], {upper.x, lower.x, upper.y, lower.y}, token[2 * i], token[2 * i + 1]);
        }
    }
};

struct GemvBf16 {
    static constexpr int ELEMENT_BYTES = 2;
    static constexpr bool SCALED = false;

    static DEVICE uint2 rounded(float4 quad, bool, float&) {
        return {pack_bf16(quad.x, quad.y), pack_bf16(quad.z, quad.w)};
    }

    static DEVICE void multiply(float (&sums)[2][4], const int* first, const int* second, const int* token) {
#pragma unroll
        for (int i = 0; i < 4; i += 2)
            mma_bf16(sums[i / 2], {u32(first[i]), u32(second[i]), u32(first[i + 1]), u32(second[i + 1])}, token[i],
                     token[i + 1]);
    }
};
