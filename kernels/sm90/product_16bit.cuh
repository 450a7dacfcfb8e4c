// Multiplies K blocks of 16-bit operands. wgmma's type and transposes are immediates, so each has a branch.
#pragma once
#include "params/product.cuh"
#include "ptx/wgmma.cuh"

// `left` is wgmma's 64-row operand.
struct Product16Bit {
    int variant;

    DEVICE Product16Bit(const Params& params, Boxes left, Boxes right)
        : variant(left.transposed | right.transposed << 1 | (!SPECIALIZED && params.a.dtype == FP16) << 2) {}

    // A transposed operand comes in chunks of 64 rows, so other widths never are.
    template <int N>
    DEVICE void start(float* sum, u32 left, u32 right, bool accumulate) const {
        pin<N / 2>(sum);
        choose<N, 0, 4>(sum, left, right, accumulate);
    }

   private:
    template <int N, int KNOWN, int BIT>
    DEVICE void choose(float* sum, u32 left, u32 right, bool accumulate) const {
        if constexpr (BIT == 0)
            start_16bit_product<N, bool(KNOWN & 4), bool(KNOWN & 1), bool(KNOWN & 2)>(sum, left, right, accumulate);
        else if ((BIT != 2 || N % 64 == 0) && variant & BIT)
            choose<N, KNOWN | BIT, BIT / 2>(sum, left, right, accumulate);
        else
            choose<N, KNOWN, BIT / 2>(sum, left, right, accumulate);
    }
};
