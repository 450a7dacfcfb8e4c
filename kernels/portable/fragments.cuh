// The operands of a product of 16 x 32 and 8 x 32 E4M3 codes.
#pragma once
#include "formats/fp4.cuh"
#include "ptx/e4m3.cuh"
#include "ptx/mma.cuh"

// On sm_90 and sm_100, ptxas makes an FP8 mma.sync of two in FP16 and four additions.
constexpr bool FP8_MMA_IS_NATIVE = HAS_FP8 && __CUDA_ARCH__ != 900 && __CUDA_ARCH__ != 1000;

// Four codes of a row. Unless IS_FP8 they are widened to FP16, once for all the products that they take part in.
template <bool IS_FP8>
struct FourCodes {
    u32 low, high;

    static DEVICE FourCodes of_e4m3(u32 word) {
        return IS_FP8 ? FourCodes{word} : FourCodes{e4m3_pair_to_fp16(word), e4m3_pair_to_fp16(word, true)};
    }

    // A word of eight E2M1 codes, unscaled.
    template <bool REPACKED>
    static DEVICE void of_e2m1(u32 word, FourCodes& first, FourCodes& last) {
        // In FP16, their low bytes are all zero.
        constexpr Fp4Tables HIGH_BYTES = {{0x3E3C3800, 0x46444240}, {0x5F5E5C40, 0x63626160}};
        const Fp4Tables tables = IS_FP8 ? Fp4Tables::lowered_by(FOLDED_TOP) : HIGH_BYTES;
        const auto of_bytes = [](u32 bytes) {
            return IS_FP8 ? FourCodes{bytes}
                          : FourCodes{permute_bytes(bytes, 0, 0x1404), permute_bytes(bytes, 0, 0x3424)};
        };
        u32 bytes[2];
        REPACKED ? tables.expand_repacked(word, bytes[0], bytes[1]) : tables.expand(word, bytes[0], bytes[1]);
        first = of_bytes(bytes[0]), last = of_bytes(bytes[1]);
    }
};

// `a` has the first codes of rows g and g + 8, and then their last. Widening permutes K, but alike for both.
template <bool IS_FP8>
DEVICE void multiply_codes(float* sums, const FourCodes<IS_FP8> (&a)[4], const FourCodes<IS_FP8> (&b)[2]) {
    if constexpr (IS_FP8) {
        mma_e4m3(sums, {a[0].low, a[1].low, a[2].low, a[3].low}, b[0].low, b[1].low);
    } else {
        mma_fp16(sums, {a[0].low, a[1].low, a[0].high, a[1].high}, b[0].low, b[0].high);
        mma_fp16(sums, {a[2].low, a[3].low, a[2].high, a[3].high}, b[1].low, b[1].high);
    }
}
