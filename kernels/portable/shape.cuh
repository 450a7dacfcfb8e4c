// A portable kernel's tile, and how its eight warps share it. The weights take mma's 16-row side.
#pragma once
#include "formats/operands.cuh"
#include "portable/operand_loads.cuh"

template <class Format, int ROWS, int COLUMNS, int ELEMENTS>
struct OperandLoads {
    using Tokens = PlainLoads<ROWS, ELEMENTS, 8 * Format::ELEMENT_BYTES, !Format::SCALED>;
    using Weights = PlainLoads<COLUMNS, ELEMENTS, Format::FP4 ? 4 : 8 * Format::ELEMENT_BYTES, !Format::SCALED>;
};

template <class Block, int TOKEN_BYTES, int ROWS, int COLUMNS, int ELEMENTS>
struct OperandLoads<GgufWeights<Block, TOKEN_BYTES>, ROWS, COLUMNS, ELEMENTS> {
    using Tokens = PlainLoads<ROWS, ELEMENTS, 8 * TOKEN_BYTES>;
    using Weights = BlockLoads<COLUMNS, ELEMENTS, Block>;
};

// A stage is DEPTH blocks of K, which K_WARPS warps deal out. Here a block is 128 scaled elements, or else 64.
template <class Format_, int ROWS_, int COLUMNS_, int DEPTH_, int K_WARPS_, int WEIGHT_WARPS>
struct PortableShape {
    using Format = Format_;
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DEPTH = DEPTH_, K_WARPS = K_WARPS_;
    static constexpr int BLOCK = BLOCK_ELEMENTS<Format>, ELEMENTS = DEPTH * BLOCK, MAX_STAGES = ROWS > 32 ? 3 : 5;
    static constexpr int TOKEN_WARPS = PORTABLE_THREADS / 32 / K_WARPS / WEIGHT_WARPS;
    // A warp's fragments, of 16 weights and of 8 tokens.
    static constexpr int DOWN = COLUMNS / WEIGHT_WARPS / 16, ACROSS = ROWS / TOKEN_WARPS / 8;
    using Tokens = typename OperandLoads<Format, ROWS, COLUMNS, ELEMENTS>::Tokens;
    using Weights = typename OperandLoads<Format, ROWS, COLUMNS, ELEMENTS>::Weights;
    using Values = float[DOWN][ACROSS][4];

    // A stage has the weights, the scales and then the tokens. With a K split it may end after the tokens that exist.
    // The scales go by block, by part and by row, tokens first.
    static constexpr int SCALES = Weights::BYTES, PART_BYTES = (ROWS + COLUMNS) * sizeof(float);
    static constexpr int LEAST_BYTES = Weights::BYTES + (K_WARPS > 1 ? 0 : Tokens::BYTES);
    static DEVICE int parts(const Params& params) {
        return Format::FP4 ? 4 : Format::SCALED ? params.portable.token_parts : 0;
    }
    static DEVICE u32 tokens_in(const Params& params, u32 stage) {
        return stage + SCALES + DEPTH * PART_BYTES * parts(params);
    }

    // Warps w and w + 4 share a tensor core. In a tile that is half empty either way, one of them has work.
    static DEVICE int first_weight(int warp) { return (TOKEN_WARPS == 4 ? warp / 4 : warp % WEIGHT_WARPS) * DOWN * 16; }
    static DEVICE int first_token(int warp) {
        return (TOKEN_WARPS == 4 ? warp + warp / 4 * 2 : warp / WEIGHT_WARPS) % TOKEN_WARPS * ACROSS * 8;
    }
    static DEVICE int share_of_k(int warp) { return K_WARPS > 1 ? warp / (WEIGHT_WARPS * TOKEN_WARPS) : 0; }
};
