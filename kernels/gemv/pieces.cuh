// Which expert a piece of work belongs to, and where things lie in shared memory.
#pragma once
#include "formats/indices.cuh"
#include "formats/quad.cuh"
#include "params/gemv.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

constexpr int STEP_BYTES = STRIP_ROWS * BLOCK_K, HALF_ROWS = STRIP_ROWS / 2;

// Its slot is a choice's, or top_k for the MLP's.
struct Piece {
    bool is_dense;
    int slot;
    u32 index;

    DEVICE Piece(const Gemv& params, u32 number) : is_dense(number >= params.chosen_pieces), index(number) {
        slot = params.pieces_per_choice.take_from(index);
        if (is_dense) slot = params.top_k, index = number - params.chosen_pieces;
    }
};

// Lane i gets the expert of slot i, or -1 if that is not here.
DEVICE int experts_of_slots(const Gemv& params) {
    if (lane_index() >= params.top_k) return 0;
    u32 id = load_index(params.ids, 0, lane_index());
    if (params.maps_ids) id = id < params.mapped_ids ? load_index(params.expert_map, 0, id) : -1;
    return id < params.experts ? id : -1;
}
DEVICE float share_of_slot(const Gemv& params, int slot) {
    return slot < params.top_k ? load_float(params.shares, 0, slot) : 1;
}

// Blocks take the strips in turn, so that all have work where only some choices are here.
DEVICE int strip_of_block(int index) { return blockIdx.x + gridDim.x * index; }

// A warp adds up each.
DEVICE bool has_own_strip(const Gemv& params) {
    return warp_index() < params.block_strips.value && strip_of_block(warp_index()) < params.strips;
}
// The warps take the token's K blocks in turn.
DEVICE int k_block_of(int warp, int round) { return warp + GEMV_WARPS * round; }

template <class Format>
struct GemvMemory {
    static constexpr int BLOCK_VALUES = BLOCK_K / Format::ELEMENT_BYTES, TOKEN_BYTES = 2 * BLOCK_VALUES;
    static constexpr int SUM_BYTES = STRIP_ROWS * sizeof(float);
    // A word for each warp, each K block of the token, each step's sums, and each K block's scale.
    const u32 exchange, token, sums, token_scales;

    DEVICE explicit GemvMemory(const Gemv& params)
        : exchange(shared_base() + GEMV_WARPS * params.ring_bytes),
          token(exchange + GEMV_EXCHANGE_BYTES),
          sums(token + params.k_blocks.value * TOKEN_BYTES),
          token_scales(sums + params.k_blocks.value * params.block_strips.value * SUM_BYTES) {}

    // The first read of each 64 bytes of the parameters is slow, so the warps share that. Sums overwrite the copy.
    template <class Parameters>
    DEVICE void touch(const Parameters& params) const {
        for (int line = warp_index(); line < sizeof params / 64; line += GEMV_WARPS)
            store_shared(sums, ((const float*)&params)[16 * line]);
    }

    // For a whole warp.
    DEVICE void store_token(int k_block, uint2 quad, float scale) const {
        if (4 * lane_index() < BLOCK_VALUES)
            store_shared2(token + k_block * TOKEN_BYTES + 8 * lane_index(), __uint_as_float(quad.x),
                          __uint_as_float(quad.y));
        if (Format::SCALED) store_shared(token_scales + 4 * k_block, scale);
    }

    // For a whole warp, over steps that lie `stride` apart. Lane i gets row i % 8 of each half.
    DEVICE float2 total(int first, int count, int stride) const {
        float2 total = {};
#pragma unroll 4
        for (int i = lane_index() / HALF_ROWS; i < count; i += 32 / HALF_ROWS) {
            const float2 pair = load_shared2(sums + (first + i * stride) * SUM_BYTES + lane_index() % HALF_ROWS * 8);
            total.x += pair.x, total.y += pair.y;
        }
#pragma unroll
        for (int distance = HALF_ROWS; distance < 32; distance *= 2)
            total.x += __shfl_xor_sync(ALL_LANES, total.x, distance),
                total.y += __shfl_xor_sync(ALL_LANES, total.y, distance);
        return total;
    }
};
