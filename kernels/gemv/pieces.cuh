// Which expert a piece of work belongs to, and where things lie in shared memory.
#pragma once
#include "formats/indices.cuh"
#include "formats/quad.cuh"
#include "params/gemv.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

constexpr int CODE_BYTES = STRIP_ROWS * BLOCK_K, HALF_ROWS = STRIP_ROWS / 2;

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
// The warps take the token's parts in turn.
DEVICE int part_of(int warp, int round) { return warp + GEMV_WARPS * round; }

template <class Format>
struct GemvMemory {
    static constexpr int BLOCK_VALUES = 8 * BLOCK_K / Format::BITS, TOKEN_BYTES = 2 * BLOCK_VALUES;
    // A warp holds a part of a K block of the token at once, and that has one scale.
    static constexpr int PARTS = BLOCK_VALUES > 128 ? 2 : 1, PART_VALUES = BLOCK_VALUES / PARTS;
    static constexpr int SUM_BYTES = STRIP_ROWS * sizeof(float);
    // A word for each warp and as many zeros, each K block of the token, each step's sums, and each part's scale.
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
    DEVICE void store_token(int part, uint2 quad, float scale) const {
        const u32 lane = lane_index(), to = token + part * 2 * PART_VALUES;
        if constexpr (constexpr int APART = Format::PAIR_DISTANCE / 4; APART > 0) {
            const u32 own = to + lane / (2 * APART) * 16 * APART + lane % APART * 16 + lane / APART % 2 * 2;
#pragma unroll
            for (int i = 0; i < 4; ++i) store_shared_half(own + 4 * i, (i < 2 ? quad.x : quad.y) >> i % 2 * 16);
        } else if (4 * lane < PART_VALUES) {
            store_shared2(to + 8 * lane, __uint_as_float(quad.x), __uint_as_float(quad.y));
        }
        if (Format::MAY_QUANTIZE) store_shared(token_scales + 4 * part, scale);
    }

    DEVICE u32 zeros() const { return exchange + GEMV_EXCHANGE_BYTES / 2; }
    DEVICE void store_zeros() const {
        if (Format::OWN_SCALES && threadIdx.x < GEMV_EXCHANGE_BYTES / 8) store_shared(zeros() + 4 * threadIdx.x, 0);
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
