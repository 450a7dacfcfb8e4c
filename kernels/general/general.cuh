// The kernel for whatever TMA cannot address: any base, any strides, any scale layout, and K = 0. It widens E4M3
// and E2M1 to FP16 for mma.sync, and relies on several resident blocks in place of a pipeline.
#pragma once
#include "epilogue/fragment.cuh"
#include "epilogue/padding.cuh"
#include "epilogue/signal.cuh"
#include "format/fp4.cuh"
#include "format/scales.cuh"
#include "ptx/mma.cuh"
#include "ptx/warm.cuh"
#include "ptx/warp.cuh"
#include "schedule/schedule.cuh"

template <class Format>
struct General {
    static constexpr int SIDE = 64, THREADS = 128, WORDS = BLOCK_K / 4, ELEMENTS = BLOCK_ELEMENTS<Format>;
    static constexpr int PARTS = Format::FP4      ? 4
                                 : Format::SCALED ? Format::PARTS
                                                  : 1,
                         PER_WORD = 4 / Format::ELEMENT_BYTES;
    // The padding puts the rows of a fragment in different banks.
    using Block = u32[SIDE][WORDS + 4];

    struct Shared {
        Block a, b;
        float scales[PARTS][2 * SIDE];
    };

    // A word's elements from `k` on, with zeros from `k_end` on.
    static DEVICE u32 load_word(const View& view, const char* row, int k, int k_end) {
        if (Format::FP4 && view.dtype == REPACKED_E2M1) {
            const u8* bytes = (const u8*)row + k / 32 * 16 + k % 16;
            u32 first = 0, last = 0;
            if (k < k_end)
                Fp4Tables::lowered_by(FOLDED_TOP)
                    .expand_repacked(bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24, first, last);
            return k % 32 < 16 ? first : last;
        }
        if (Format::FP4 && view.dtype == E2M1) {
            const u8* pairs = (const u8*)row + k / 2;
            const u32 codes = (k < k_end ? pairs[0] : 0) | (k + 2 < k_end ? pairs[1] << 8 : 0);
            return Fp4Tables::lowered_by(FOLDED_TOP).expand(codes);
        }
        const char* from = row + k * view.column_stride;
        if (view.column_stride == Format::ELEMENT_BYTES && k + PER_WORD <= k_end && u64(from) % 4 == 0)
            return *(const u32*)from;
        u32 word = 0;
#pragma unroll
        for (int i = 0; i < PER_WORD; ++i, from += view.column_stride)
            if (k + i < k_end) word |= u32(Format::SCALED ? *(const u8*)from : *(const u16*)from) << 32 / PER_WORD * i;
        return word;
    }

    static DEVICE void load_block(Block& to, const View& view, int batch, int first_row, int rows, int k0, int k_end) {
        constexpr int WARPS = THREADS / 32;
        u32 words[SIDE / WARPS];
        const int warp = threadIdx.x / 32;
        const char* row = view.row(batch, first_row + warp);
#pragma unroll
        for (int i = 0; i < SIDE / WARPS; ++i, row += WARPS * view.row_stride) {
            pin(row);  // or the compiler keeps every row's address for the whole tile
            words[i] = i * WARPS + warp < rows ? load_word(view, row, k0 + PER_WORD * lane_index(), k_end) : 0;
        }
#pragma unroll
        for (int i = 0; i < SIDE / WARPS; ++i) to[i * WARPS + warp][lane_index()] = words[i];
    }

    static DEVICE void load_stage(Shared& shared, const Params& params, Tile tile, u32 k_block) {
        const Tiling& t = params.tiling;
        int first = 0, k_end = t.k;
        if (Format::GROUPS_ALONG_K && params.k_groups.kind != UNGROUPED) {
            first = Format::SCALED ? 0 : tile.group;
            k_end = first + (tile.k_begin + tile.k_blocks) * ELEMENTS - tile.k_shortfall;
        }
        if (!Format::SCALED && t.summed_blocks) tile.batch = tile.group = t.blocks_in_batch.take_from(k_block);
        load_block(shared.a, params.a, tile.batch, tile.m0, tile.rows, first + k_block * ELEMENTS, k_end);
        load_block(shared.b, params.b, tile.group, tile.n0, t.n - tile.n0, first + k_block * ELEMENTS, k_end);
#pragma unroll 1
        for (int part = 0; part < PARTS * Format::SCALED; ++part) {
            const int index = k_block * PARTS + part, i = threadIdx.x % SIDE;
            const int token_index = index * Format::PARTS / (PARTS * Format::TOKEN_BLOCKS);
            float scale = 0;
            if (index * (ELEMENTS / PARTS) < k_end && i < (threadIdx.x < SIDE ? tile.rows : t.n - tile.n0))
                scale = threadIdx.x < SIDE ? load_scale(params.a_scales, tile.batch, tile.m0 + i, token_index)
                                           : load_scale(params.b_scales, tile.group, tile.n0 + i, index);
            shared.scales[part][threadIdx.x] = scale;
        }
    }

    // A word fills both halves of a fragment's K range. That permutes K, but in the same way for A and B.
    static DEVICE void add_scaled(float (&sum)[SIDE / 2], const Shared& shared, int first_row, int part) {
        const int g = lane_index() / 4, c = lane_index() % 4;
        float block[SIDE / 2] = {};
#pragma unroll 2
        for (int word = part * WORDS / PARTS + c; word < (part + 1) * WORDS / PARTS; word += 4) {
            const u32 top = shared.a[first_row + g][word], bottom = shared.a[first_row + g + 8][word];
            const u32 a[4] = {e4m3_pair_to_fp16(top), e4m3_pair_to_fp16(bottom), e4m3_pair_to_fp16(top >> 16),
                              e4m3_pair_to_fp16(bottom >> 16)};
#pragma unroll
            for (int i = 0; i < SIDE / 8; ++i) {
                const u32 b = shared.b[8 * i + g][word];
                mma_fp16(block + 4 * i, a, e4m3_pair_to_fp16(b), e4m3_pair_to_fp16(b >> 16));
            }
        }
#pragma unroll
        for (int i = 0; i < SIDE / 2; ++i) {
            const float token_scale = shared.scales[part][first_row + g + i / 2 % 2 * 8];
            sum[i] = fmaf(block[i], token_scale * shared.scales[part][SIDE + i / 4 * 8 + 2 * c + i % 2], sum[i]);
        }
    }

    static DEVICE void add_halves(float (&sum)[SIDE / 2], const Shared& shared, int first_row, bool is_fp16) {
        const int g = lane_index() / 4;
#pragma unroll 1
        for (int word = lane_index() % 4; word < WORDS; word += 8) {
            const u32 *top = shared.a[first_row + g] + word, *bottom = shared.a[first_row + g + 8] + word;
            const u32 a[4] = {top[0], bottom[0], top[4], bottom[4]};
#pragma unroll
            for (int i = 0; i < SIDE / 8; ++i) {
                const u32* b = shared.b[8 * i + g] + word;
                is_fp16 ? mma_fp16(sum + 4 * i, a, b[0], b[4]) : mma_bf16(sum + 4 * i, a, b[0], b[4]);
            }
        }
    }

    static DEVICE void multiply_tile(Shared& shared, const Params& params, const Tile& tile) {
        const int warp = threadIdx.x / 32, first_row = 16 * warp;
        float sum[SIDE / 2] = {};
        // A step here is 128 bytes of each token.
        for (int k = tile.k_begin; k < tile.k_begin + tile.k_blocks * Format::TOKEN_BLOCKS; ++k) {
            load_stage(shared, params, tile, k);
            __syncthreads();
#pragma unroll 1
            for (int part = 0; part < PARTS && first_row < tile.rows; ++part)
                Format::SCALED ? add_scaled(sum, shared, first_row, part)
                               : add_halves(sum, shared, first_row, params.a.dtype == FP16);
            __syncthreads();
        }
#pragma unroll 1
        for (int fragment = 0; fragment < SIDE / 8; ++fragment) {
            finish_fragment(params, tile, first_row, 8 * fragment, {sum[0], sum[1], sum[2], sum[3]});
            // Shifting keeps the indices constant, and the epilogue's code to one copy.
#pragma unroll
            for (int i = 4; i < SIDE / 2; ++i) sum[i - 4] = sum[i];
        }
        if (params.epilogue.signal) signal_stored<SIDE>(params, tile, warp);
    }

    // Each warp works the schedule out for itself.
    static DEVICE void run(const Params& params) {
        __shared__ Shared shared;
        wait_for_prior_kernel();
        for_each_tile<Format, SIDE, 1, SIDE>(params, {int(blockIdx.x), int(gridDim.x), 0},
                                             [&](const Tile& tile) { multiply_tile(shared, params, tile); });
        if (params.groups.zero_padding && threadIdx.x < 32) zero_padding(params);
    }
};

DEVICE u32 unread_shared_word() {
    __shared__ u32 word;
    return shared_address(&word);
}
