// A warp's steps: each 16th of its block's. It loads them through a ring of its own, and so waits for no other warp.
// The lanes work out all the addresses at once, which leaves the loop few instructions.
#pragma once
#include "formats/gemv.cuh"
#include "gemv/pieces.cuh"

template <class Format, int STAGES>
struct WeightStream {
    using Memory = GemvMemory<Format>;
    static constexpr int CHUNK = 16;
    const Gemv& params;
    const Memory memory{params};
    const int warp = warp_index(), lane = lane_index(), half = lane / WARP_STEPS;
    const u32 ring = shared_base() + warp * params.ring_bytes;
    // Of the lane's half of a step. The address is aligned, and its low bits count the chunks that K has left.
    u64 address;
    int row_stride, token_block;
    u32 scale_bits = 0;
    ElementType scale_type;
    u32 live_steps;

    // In the first expert, and from one to the next.
    struct Place {
        const char *data, *scale;
        i64 data_stride, scale_stride;
    };

    // Among its block's, the one that the lane describes.
    DEVICE u32 step() const { return warp + GEMV_WARPS * (lane % WARP_STEPS); }

    // All that does not depend on the expert, which may not be known yet.
    DEVICE Place locate(const GemvWeights& weights, int strip, int k_block, int of_token) {
        const View &data = weights.data[half], &scales = weights.scales[half];
        const int row = first_row(weights, strip) + half * weights.half_rows;
        const int bytes = smaller(weights.k * Format::ELEMENT_BYTES - k_block * BLOCK_K, BLOCK_K);
        row_stride = data.row_stride * weights.row_step, scale_type = scales.dtype;
        token_block = smaller(of_token, params.k_blocks.value - 1);
        return {kept(data.row(0, row) + k_block * BLOCK_K + bytes / CHUNK),
                kept(scale_row(scales, 0, row) + scale_offset(scales, k_block)), data.batch_stride,
                scales.batch_stride};
    }

    // An expert of -1 makes the step's sums zero.
    DEVICE void describe(const Place& place, int expert) {
        address = u64(place.data + expert * place.data_stride);
        live_steps = warp_ballot(expert >= 0) % (1 << WARP_STEPS);
        if (Format::SCALED && expert >= 0)
            scale_bits = load_scale_bits(scale_type, place.scale + expert * place.scale_stride);
    }

    static DEVICE int first_row(const GemvWeights& weights, int strip) {
        return HALF_ROWS * strip + weights.run.quotient(HALF_ROWS * strip) * weights.run.value;
    }

    template <int FIRST, int END>
    DEVICE void fill() const {
#pragma unroll
        for (int stage = FIRST; stage < END; ++stage) load(stage, stage);
    }

    // After the block has stored the token. The lane's sums count for `share`.
    DEVICE void multiply(float share) const {
        const int block_steps = params.block_strips.value * params.k_blocks.value;
        if (Format::SCALED)
            share *= widen_scale(scale_type, scale_bits) * load_shared(memory.token_scales + 4 * token_block);
        const int row = lane / 4, chunk = lane % 4, steps = (block_steps - warp + GEMV_WARPS - 1) / GEMV_WARPS;
        const u32 own = ring + row * BLOCK_K + swizzled(row, chunk);
        u32 to = memory.sums + warp * Memory::SUM_BYTES + row * 8;
#pragma unroll 1
        for (int i = 0; i < steps; ++i, to += GEMV_WARPS * Memory::SUM_BYTES) {
            const int stage = i % STAGES;
            const float first_share = __shfl_sync(ALL_LANES, share, i),
                        second_share = __shfl_sync(ALL_LANES, share, WARP_STEPS + i);
            const u32 token = memory.token + warp_broadcast(token_block, i) * Memory::TOKEN_BYTES + chunk * TOKEN_CHUNK;
            finish_groups_of_copies<STAGES - 1>();
            __syncwarp();
            const Fragments fragments(own + stage * STEP_BYTES, token);
            __syncwarp();
            load(i + STAGES, stage);
            // The next kernel's first loads then follow this one's last.
            if (i + STAGES + 1 >= steps) let_next_kernel_start();
            const float2 sums = fragments.product();
            const bool is_live = live_steps >> i & 1;
            store_shared2(to, is_live ? sums.x * first_share : 0, is_live ? sums.y * second_share : 0);
        }
    }

   private:
    static constexpr int TOKEN_CHUNK = Memory::TOKEN_BYTES * CHUNK / BLOCK_K, TOKEN_LOADS = TOKEN_CHUNK / CHUNK;

    // The two rows that a quarter of a warp reads lie in different banks.
    static DEVICE u32 swizzled(int row, int chunk) { return (chunk ^ row % 2 * 4) * CHUNK; }

    struct Fragments {
        int4 first[2], second[2], token[2][TOKEN_LOADS];

        DEVICE Fragments(u32 weights, u32 from) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                first[i] = load_shared_words(weights ^ 4 * CHUNK * i);
                second[i] = load_shared_words((weights ^ 4 * CHUNK * i) + HALF_ROWS * BLOCK_K);
#pragma unroll
                for (int j = 0; j < TOKEN_LOADS; ++j)
                    token[i][j] = load_shared_words(from + 4 * TOKEN_CHUNK * i + CHUNK * j);
            }
        }

        DEVICE float2 product() const {
            float sums[2][4] = {};
#pragma unroll
            for (int i = 0; i < 2; ++i) Format::multiply(sums, &first[i].x, &second[i].x, &token[i][0].x);
            return {sums[0][0] + sums[1][0], sums[0][2] + sums[1][2]};
        }
    };

    // Each 16 lanes copy a half, two rows at a time.
    DEVICE void load(int index, int stage) const {
        if (live_steps >> index & 1) {
            const int row = lane % WARP_STEPS / 8, chunk = lane % 8;
            const int stride = __shfl_sync(ALL_LANES, row_stride, index);
            const u64 described = __shfl_sync(ALL_LANES, address, index, WARP_STEPS);
            const bool exists = chunk < u32(described) % CHUNK;
            const char* from = (const char*)(described & ~u64(CHUNK - 1)) + (row * stride + chunk * CHUNK);
            const u32 to = ring + stage * STEP_BYTES + (HALF_ROWS * half + row) * BLOCK_K + swizzled(row, chunk);
#pragma unroll
            for (int i = 0; i < HALF_ROWS; i += 2) stream_quad_or_zeros(exists, to + i * BLOCK_K, from + i * stride);
        }
        close_group_of_copies();
    }
};
