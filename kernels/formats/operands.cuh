// The operand formats that kernels are compiled for. Whatever the format, a K block is BLOCK_K bytes of each row of
// weights, and TOKEN_BLOCKS times as many of each token.
#pragma once
#include "base.cuh"

// E4M3, with a scale for each SCALE_K elements of a token, and of WEIGHT_ROWS rows of weights. The tensor cores sum
// each such part of a K block, and the parts are scaled and added in FP32.
template <int WEIGHT_ROWS_, int SCALE_K>
struct ScaledE4m3 {
    static constexpr int ELEMENT_BYTES = 1, PARTS = BLOCK_K / SCALE_K, WEIGHT_ROWS = WEIGHT_ROWS_, TOKEN_BLOCKS = 1;
    static constexpr bool SCALED = true, FP4 = false, GROUPS_ALONG_K = WEIGHT_ROWS == 1 && PARTS == 1;
};

// E2M1 weights with a scale for each 32, and E4M3 tokens with one for each TOKEN_SCALE_K. TMA sees the weights as
// bytes.
template <int TOKEN_SCALE_K>
struct Fp4Weights {
    static constexpr int ELEMENT_BYTES = 1, PARTS = 2 * BLOCK_K / TOKEN_SCALE_K, WEIGHT_ROWS = 1, TOKEN_BLOCKS = 2;
    static constexpr bool SCALED = true, FP4 = true, GROUPS_ALONG_K = false;
};

// BF16 or FP16, summed by the tensor cores all the way. Which of them, and which operands are transposed, is a
// run-time choice.
struct SixteenBit {
    static constexpr int ELEMENT_BYTES = 2, PARTS = 0, WEIGHT_ROWS = 128, TOKEN_BLOCKS = 1;
    static constexpr bool SCALED = false, FP4 = false, GROUPS_ALONG_K = true;
};

// GGUF's blocks of 32 weights, which hold their own scale, and tokens that the tensor cores see as BF16. Here a K block
// is 64 elements. `Block` is in portable/gguf_blocks.cuh.
template <class Block_, int TOKEN_BYTES>
struct GgufWeights {
    using Block = Block_;
    static constexpr int ELEMENT_BYTES = 2, STORED_BYTES = TOKEN_BYTES, TOKEN_BLOCKS = 1;
    static constexpr bool SCALED = false, FP4 = false, GROUPS_ALONG_K = false;
};

// Weights that are decoded to BF16, and BF16 tokens. A K block is ELEMENTS of each.
template <int ELEMENTS>
struct DecodedWeights {
    static constexpr int ELEMENT_BYTES = 2, PARTS = 0, TOKEN_BLOCKS = ELEMENTS * ELEMENT_BYTES / BLOCK_K;
    static constexpr bool SCALED = false, FP4 = false, GROUPS_ALONG_K = false;
};

template <class Format>
constexpr int BLOCK_ELEMENTS = BLOCK_K / Format::ELEMENT_BYTES;
template <class Format>
constexpr int K_BLOCK_ELEMENTS = Format::TOKEN_BLOCKS * BLOCK_ELEMENTS<Format>;
