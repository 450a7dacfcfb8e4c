// The product for sm_120, on Hopper's skeleton: TMA fills the stages, clusters split K, and each consumer warp
// multiplies 16 rows of weights by the block-scaled mma.sync, which a GeForce runs at twice the rate of the plain one.
//
// A stage has a word of scales for each row and each part of a K block. PACKED ones are four UE8M0 codes, which go to
// the instruction. The others are FP32: the instruction then gets scales of 1, and its sums are scaled.
#pragma once
#include "sm120/accumulator.cuh"
#include "sm90/mixed/loads.cuh"
#include "sm90/mixed/product_store.cuh"

template <class Format>
struct WithoutKGroups : Format {
    static constexpr bool GROUPS_ALONG_K = false;
};

template <class Format, int ROWS, int COLUMNS, bool PACKED_TOKENS_, bool PACKED_WEIGHTS_>
struct BlockScaledShape : TileShape<WithoutKGroups<Format>, ROWS, COLUMNS, COLUMNS / 16> {
    static constexpr bool PACKED_TOKENS = PACKED_TOKENS_, PACKED_WEIGHTS = PACKED_WEIGHTS_;
    static constexpr int TOKEN_BLOCK_BYTES = ROWS * BLOCK_K, A_BYTES = Format::TOKEN_BLOCKS * TOKEN_BLOCK_BYTES;
    static constexpr int STAGE_BYTES = A_BYTES + COLUMNS * BLOCK_K;
};

template <class Shape>
struct BlockScaled : Shape {
    static constexpr int SLAB = Shape::ROWS, MIN_K_BLOCKS = 1, CONSUMER_REGISTERS = 0, PRODUCER_REGISTERS = 0;
    static constexpr bool MAY_SHARE = false;
    using Loads = MixedLoads<Shape>;
    using Store = ProductStore<Shape, 1>;
    using Sum = typename Store::Sum;

    static DEVICE void multiply_tiles(const Maps&, const Params& params, int warp) {
        constexpr int BLOCK = K_BLOCK_ELEMENTS<typename Shape::Format>;
        StageRing<Shape> ring{params.pipeline};
        TileQueue queue;
        u32 store_parity = 0;
        for (Work tile = queue.take(); tile.k_blocks; tile = queue.take()) {
            BlockScaledAccumulator<Shape> accumulator{params, warp};
            const int rows = uniform(tile.rows);
#pragma unroll 1
            for (int k = 0; k < tile.k_blocks; ++k, ring.advance()) {
                ring.wait_until_full();
                accumulator.add(ring.operands(), ring.scales(), params.tiling.k - (tile.k_begin + k) * BLOCK, rows);
                fence_for_tma();  // it refills what ordinary loads have read
                arrive_for_warp(ring.empty());
            }
            Store{rematerialized(params), warp, store_parity}(tile, accumulator.values);
        }
    }
};
