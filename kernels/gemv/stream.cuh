// A warp's steps: each 16th of its block's. It loads them through a ring of its own, and so waits for no other warp.
// The lanes work out all the addresses at once, which leaves the loop few instructions.
#pragma once
#include "formats/gemv.cuh"
#include "gemv/pieces.cuh"

template <class Format, int STAGES>
struct WeightStream {
    using Memory = GemvMemory<Format>;
    static constexpr int CHUNK = 16, STEP_BYTES = CODE_BYTES + Format::OWN_SCALES * CODE_BYTES / 4;
    const Gemv& params;
    const Memory memory{params};
    const int warp = warp_index(), lane = lane_index(), half = lane / WARP_STEPS;
    const u32 ring = shared_base() + warp * params.ring_bytes;
    // Of the lane's half of a step. The address is aligned, and its low bits count the chunks that K has left.
    u64 address;
    int row_stride, token_block;
    u32 scale_bits = 0;
    ElementType scale_type;
    // With OWN_SCALES: of the first chunk of the half's first row, and to the next row.
    u64 scale_address = 0;
    int scale_stride = 0;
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
        const int bytes = smaller(weights.k / 8 * Format::BITS - k_block * BLOCK_K, BLOCK_K);
        row_stride = data.row_stride * weights.row_step, scale_type = scales.dtype;
        scale_stride = scales.row_stride * weights.row_step;
        const int first_scale = Format::OWN_SCALES ? k_block * (BLOCK_K / CHUNK) >> params.scale_shift : k_block;
        token_block = smaller(of_token, params.k_blocks.value - 1);
        return {kept(data.row(0, row) + k_block * BLOCK_K + bytes / CHUNK),
                kept(scale_row(scales, 0, row) + scale_offset(scales, first_scale)), data.batch_stride,
                scales.batch_stride};
    }

    // An expert of -1 makes the step's sums zero.
    DEVICE void describe(const Place& place, int expert) {
        address = u64(place.data + expert * place.data_stride);
        live_steps = warp_ballot(expert >= 0) % (1 << WARP_STEPS);
        scale_address = u64(place.scale + expert * place.scale_stride);
        if (Format::SCALED && expert >= 0)
            scale_bits = load_scale_bits(scale_type, place.scale + expert * place.scale_stride);
    }

    static DEVICE int first_row(const GemvWeights& weights, int strip) {
        return HALF_ROWS * strip + weights.run.quotient(HALF_ROWS * strip) * weights.run.value;
    }

    template <int FIRST, int END>
    DEVICE void fill() const {
#pragma unroll
        for (int stage = FIRST; stage < END; ++stage) load_codes(stage, stage), load_scales(stage, stage);
    }

    // After the block has stored the token. The lane's sums count for `share`.
    DEVICE void multiply(float share) const {
        const int block_steps = params.block_strips.value * params.k_blocks.value;
        if (Format::SCALED)
            share *= widen_scale(scale_type, scale_bits) * load_shared(memory.token_scales + 4 * token_block);
        const int steps = (block_steps - warp + GEMV_WARPS - 1) / GEMV_WARPS;
#pragma unroll 1
        for (int i = 0; i < steps; ++i) {
            const int row = lane_in_loop() / 4, chunk = lane_in_loop() % 4;
            const u32 own = ring + row * BLOCK_K + swizzled(row, chunk);
            const int stage = i % STAGES;
            const float first_share = __shfl_sync(ALL_LANES, share, i),
                        second_share = __shfl_sync(ALL_LANES, share, WARP_STEPS + i);
            const int block = warp_broadcast(token_block, i);
            finish_groups_of_copies<STAGES - 1>();
            __syncwarp();
            const u32 weights = own + stage * STEP_BYTES,
                      token = memory.token + block * Memory::TOKEN_BYTES + chunk * TOKEN_CHUNK;
            const Codes codes[2] = {Codes(weights), Codes(weights ^ 4 * CHUNK)};
            // The next kernel's first loads then follow this one's last.
            const auto refill = [&] {
                __syncwarp();
                load_codes(i + STAGES, stage);
                if (i + STAGES + 1 >= steps) let_next_kernel_start();
            };
            float2 sums;
            if constexpr (Format::OWN_SCALES) {
                refill();
                sums = scaled_product(codes, token, i, block);
            } else {
                const Token first(token), second(token + 4 * TOKEN_CHUNK);
                refill();
                float products[2][4] = {};
                codes[0].multiply(products, first), codes[1].multiply(products, second);
                sums = {products[0][0] + products[1][0], products[0][2] + products[1][2]};
            }
            load_scales(i + STAGES, stage);
            const bool is_live = live_steps >> i & 1;
            store_shared2(memory.sums + (warp + GEMV_WARPS * i) * Memory::SUM_BYTES + lane_in_loop() / 4 * 8,
                          is_live ? sums.x * first_share : 0, is_live ? sums.y * second_share : 0);
        }
    }

   private:
    static constexpr int TOKEN_CHUNK = Memory::TOKEN_BYTES * CHUNK / BLOCK_K, TOKEN_LOADS = TOKEN_CHUNK / CHUNK;

    DEVICE int lane_in_loop() const { return Format::OWN_SCALES ? rematerialized_lane() : lane; }

    // The two rows that a quarter of a warp reads lie in different banks.
    static DEVICE u32 swizzled(int row, int chunk) { return (chunk ^ row % 2 * 4) * CHUNK; }

    struct Token {
        int4 words[TOKEN_LOADS];

        DEVICE explicit Token(u32 from) {
#pragma unroll
            for (int i = 0; i < TOKEN_LOADS; ++i) words[i] = load_shared_words(from + CHUNK * i);
        }
    };

    // A chunk of a row in each half.
    struct Codes {
        int4 first, second;

        DEVICE explicit Codes(u32 from)
            : first(load_shared_words(from)), second(load_shared_words(from + HALF_ROWS * BLOCK_K)) {}
        DEVICE void multiply(float (&sums)[2][4], const Token& token) const {
            Format::multiply(sums, &first.x, &second.x, &token.words[0].x);
        }
    };

    DEVICE float2 scaled_product(const Codes (&codes)[2], u32 token, int index, int block) const {
        float2 total = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            __syncwarp();  // or ptxas loads all of the token at once, and spills
            // Only lane c of quads 2c and 2c + 1 has the token, so each lane gets the sums of its own chunks.
            float sums[2][4] = {};
            codes[i].multiply(sums, Token(lane / 8 == lane % 4 ? token + 4 * TOKEN_CHUNK * i : memory.zeros()));
            const ScalePlaces places(*this, index);
            const float2 words = load_shared2(own_scales(index % STAGES) + 8 * i);
            const float of_token =
                Format::MAY_QUANTIZE
                    ? load_shared(memory.token_scales + 4 * (block * Memory::PARTS + i % Memory::PARTS))
                    : 1;
            const auto scaled = [&](int half, float word) {
                const u32 bits = __funnelshift_r(__float_as_uint(word), 0, 8 * u32(places.of(half, i)));
                return (sums[0][2 * half] + sums[1][2 * half]) * of_token * Format::scale(params.scale_type, bits);
            };
            total.x += scaled(0, words.x), total.y += scaled(1, words.y);
        }
#pragma unroll
        for (int distance = 1; distance < 4; distance *= 2)
            total.x += __shfl_xor_sync(ALL_LANES, total.x, distance),
                total.y += __shfl_xor_sync(ALL_LANES, total.y, distance);
        return total;
    }

    // Of the scales of the lane's chunks in a step. It copies the word around each.
    struct ScalePlaces {
        u64 rows[2];
        int offsets[2];

        DEVICE ScalePlaces(const WeightStream& stream, int index) {
            const int lane = rematerialized_lane(),
                      below = lane / 4 * __shfl_sync(ALL_LANES, stream.scale_stride, index);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                rows[i] = __shfl_sync(ALL_LANES, stream.scale_address, index + WARP_STEPS * i);
                offsets[i] = below + (lane % 4 + 4 * i >> stream.params.scale_shift) * stream.params.scale_step;
            }
        }
        DEVICE u64 of(int half, int i) const { return rows[half] + offsets[i]; }
    };

    DEVICE u32 own_scales(int stage) const { return ring + stage * STEP_BYTES + CODE_BYTES + lane_in_loop() * CHUNK; }

    // Each 16 lanes copy a half, two rows at a time.
    DEVICE void load_codes(int index, int stage) const {
        if (live_steps >> index & 1) {
            const int lane = lane_in_loop(), half = lane / WARP_STEPS, row = lane % WARP_STEPS / 8, chunk = lane % 8;
            const int stride = __shfl_sync(ALL_LANES, row_stride, index);
            const u64 described = __shfl_sync(ALL_LANES, address, index, WARP_STEPS);
            const bool exists = chunk < u32(described) % CHUNK;
            const char* from = (const char*)(described & ~u64(CHUNK - 1)) + (row * stride + chunk * CHUNK);
            const u32 to = ring + stage * STEP_BYTES + (HALF_ROWS * half + row) * BLOCK_K + swizzled(row, chunk);
#pragma unroll
            for (int i = 0; i < HALF_ROWS; i += 2) stream_quad_or_zeros(exists, to + i * BLOCK_K, from + i * stride);
        }
    }

    // It ends the stage's group of copies. A lane copies the words that it will read, so it waits for no other.
    DEVICE void load_scales(int index, int stage) const {
        if (Format::OWN_SCALES && live_steps >> index & 1) {
            const ScalePlaces places(*this, index);
            const int chunks = __shfl_sync(ALL_LANES, u32(address), index) % CHUNK;
#pragma unroll
            for (int i = 0; i < 4; ++i)
                copy_word_or_zeros(lane % 4 + i / 2 * 4 < chunks, own_scales(stage) + 4 * i,
                                   (const char*)(places.of(i % 2, i / 2) & ~3ull));
        }
        close_group_of_copies();
    }
};
