// The kernel for whatever TMA cannot address: any base, any strides, any scale layout, and K = 0. It widens to FP16
// for mma.sync, and relies on several resident blocks in place of a pipeline.
#pragma once
#include "epilogue/fragment.cuh"
#include "epilogue/padding.cuh"
#include "format/scales.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"
#include "schedule/dense.cuh"
#include "schedule/grouped.cuh"

struct General {
    static constexpr int SIDE = 64, THREADS = 128, WORDS = BLOCK_K / 4;
    // The padding puts the rows of a fragment in different banks.
    using Block = u32[SIDE][WORDS + 4];

    struct Shared {
        Block a, b;
        float a_scales[SIDE], b_scales[SIDE];
    };

    // Four elements from `k` on, with zeros past K.
    static DEVICE u32 load_word(const View& view, const char* row, int k, int k_end) {
        const char* from = row + k * view.column_stride;
        if (view.column_stride == 1 && k + 4 <= k_end && u64(from) % 4 == 0) return *(const u32*)from;
        u32 word = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i, from += view.column_stride)
            if (k + i < k_end) word |= u32(*(const u8*)from) << 8 * i;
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
            words[i] = i * WARPS + warp < rows ? load_word(view, row, k0 + 4 * lane_index(), k_end) : 0;
        }
#pragma unroll
        for (int i = 0; i < SIDE / WARPS; ++i) to[i * WARPS + warp][lane_index()] = words[i];
    }

    static DEVICE void load_stage(Shared& shared, const Params& params, const Tile& tile, int k_block) {
        const int columns = params.tiling.n - tile.n0, i = threadIdx.x % SIDE;
        load_block(shared.a, params.a, tile.batch, tile.m0, tile.rows, k_block * BLOCK_K, params.tiling.k);
        load_block(shared.b, params.b, tile.group, tile.n0, columns, k_block * BLOCK_K, params.tiling.k);
        if (threadIdx.x < SIDE)
            shared.a_scales[i] = i < tile.rows ? load_scale(params.a_scales, tile.batch, tile.m0 + i, k_block) : 0;
        else
            shared.b_scales[i] = i < columns ? load_scale(params.b_scales, tile.group, tile.n0 + i, k_block) : 0;
    }

    // A word fills both halves of a fragment's K range. That permutes K, but in the same way for A and B.
    static DEVICE void accumulate(float (&sum)[SIDE / 2], const Shared& shared, int first_row) {
        const int g = lane_index() / 4, c = lane_index() % 4;
        float block[SIDE / 2] = {};
#pragma unroll 2
        for (int word = c; word < WORDS; word += 4) {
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
            const float token_scale = shared.a_scales[first_row + g + i / 2 % 2 * 8];
            sum[i] = fmaf(block[i], token_scale * shared.b_scales[i / 4 * 8 + 2 * c + i % 2], sum[i]);
        }
    }

    static DEVICE void multiply_tile(Shared& shared, const Params& params, const Tile& tile) {
        const int first_row = threadIdx.x / 32 * 16;
        float sum[SIDE / 2] = {};
        for (int k = tile.k_begin; k < tile.k_begin + tile.k_blocks; ++k) {
            load_stage(shared, params, tile, k);
            __syncthreads();
            if (first_row < tile.rows) accumulate(sum, shared, first_row);
            __syncthreads();
        }
#pragma unroll 1
        for (int fragment = 0; fragment < SIDE / 8; ++fragment) {
            finish_fragment(params, tile, first_row, 8 * fragment, {sum[0], sum[1], sum[2], sum[3]});
            // Shifting keeps the indices constant, and the epilogue's code to one copy.
#pragma unroll
            for (int i = 4; i < SIDE / 2; ++i) sum[i - 4] = sum[i];
        }
    }
};

DEVICE u32 unread_shared_word() {
    __shared__ u32 word;
    return shared_address(&word);
}

DEVICE void run_general_kernel(const Params& params) {
    __shared__ General::Shared shared;
    wait_for_prior_kernel();
    const Worker worker = {int(blockIdx.x), int(gridDim.x), 0};
    const auto multiply = [&](const Tile& tile) { General::multiply_tile(shared, params, tile); };
    if (params.groups.kind == UNGROUPED)
        return for_each_dense_tile<General::SIDE, General::SIDE>(params.tiling, worker, multiply);
    // Each warp works the schedule out for itself.
    GroupedSchedule<General::SIDE, 1, General::SIDE>{params.tiling, params.groups, worker}.for_each_tile(multiply);
    if (params.groups.zero_padding && threadIdx.x < 32) zero_padding(params);
    finish_warming();
}
