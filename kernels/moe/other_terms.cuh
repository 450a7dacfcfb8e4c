// The weights of what a token's sum has besides its experts' rows. src/cpu/moe.rs has the same.
#pragma once
#include "formats/indices.cuh"
#include "moe/activation.cuh"
#include "params/moe.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

// For a whole warp: whether the token has chosen itself, and with what weight in all.
DEVICE bool identities_share(const OtherTerms& others, int token, int top_k, float& share) {
    u32 any = 0;
    share = 0;
#pragma unroll 1
    for (int first = 0, slot = lane_index(); first < top_k; first += 32, slot += 32) {
        const bool is_identity =
            slot < top_k && load_index(others.ids, token, slot) - others.first_identity < others.identities;
        share += warp_total(is_identity ? load_float(others.weights, token, slot) : 0), any |= warp_ballot(is_identity);
    }
    return any;
}

// For a whole block, with a word of shared memory for each warp.
template <int THREADS>
DEVICE float shared_gate(const OtherTerms& others, int token, int width, u32 shares) {
    float sum = 0;
#pragma unroll 2
    for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS)
        sum += dot(load_quad(others.tokens, {0, token, column, width - column}, others.vector),
                   load_quad(others.shared_gate, {0, 0, column, width - column}, others.vector));
    sum = warp_total(sum);
    __syncthreads();
    if (lane_index() == 0) store_shared(shares + threadIdx.x / 32 * 4, sum);
    __syncthreads();
    return rough_sigmoid(1, warp_total(lane_index() < THREADS / 32 ? load_shared(shares + 4 * lane_index()) : 0));
}
