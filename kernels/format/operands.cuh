// The operand formats that kernels are compiled for. Whatever the format, a K block is BLOCK_K bytes of each row.
#pragma once
#include "base.cuh"

// E4M3, with a scale for each SCALE_K elements of a token, and of WEIGHT_ROWS rows of weights. The tensor cores sum
// each such part of a K block, and the parts are scaled and added in FP32.
template <int WEIGHT_ROWS_, int SCALE_K>
struct ScaledE4m3 {
    static constexpr int ELEMENT_BYTES = 1, PARTS = BLOCK_K / SCALE_K, WEIGHT_ROWS = WEIGHT_ROWS_;
    static constexpr bool SCALED = true, GROUPS_ALONG_K = WEIGHT_ROWS == 1 && PARTS == 1;
};

// BF16 or FP16, summed by the tensor cores all the way. Which of them, and which operands are transposed, is a
// run-time choice.
struct Halves {
    static constexpr int ELEMENT_BYTES = 2, PARTS = 0, WEIGHT_ROWS = 128;
    static constexpr bool SCALED = false, GROUPS_ALONG_K = true;
};

template <class Format>
constexpr int BLOCK_ELEMENTS = BLOCK_K / Format::ELEMENT_BYTES;
