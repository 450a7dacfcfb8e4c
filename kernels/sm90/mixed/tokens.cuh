// Puts a K block of a tile's tokens, and their scales, into a stage. A whole warp does it.
#pragma once
#include "formats/indices.cuh"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"
#include "quantize/run.cuh"
#include "sm90/mixed/shape.cuh"

template <class Shape>
struct TokenProducer {
    using Format = typename Shape::Format;
    static constexpr int ROWS = Shape::ROWS, PER_LANE = (ROWS + 31) / 32, NONE = -1;
    static constexpr int ELEMENTS = K_BLOCK_ELEMENTS<Format>;
    static constexpr int SCALE_K = Format::SCALED ? ELEMENTS / Format::PARTS : ELEMENTS;
    const int& lane;
    int rows;
    // Offsets from these fit 32 bits, so that no loop takes a wide multiply.
    const char *data, *scales;
    int sources[PER_LANE];  // in a gated kernel, the tokens of rows lane, lane + 32, ...

    DEVICE TokenProducer(const Params& params, const Tile& tile, const int& lane)
        : lane(lane), rows(uniform(tile.rows)) {
        const View& table = params.mixed.sources;
        const bool gathers = Shape::GATED && table.base;
        data = params.a.row(tile.batch, gathers ? 0 : tile.m0);
        scales = params.a_scales.row(tile.batch, gathers ? 0 : tile.m0);
        pin(data), pin(scales);
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
            const int row = 32 * i + lane;
            sources[i] = row < rows ? row : NONE;
            if (!gathers || row >= rows) continue;
            const int source = load_index(table.dtype == INT64, table.base + (tile.m0 + row) * table.column_stride);
            sources[i] = u32(source) < params.mixed.tokens ? source : NONE;
        }
    }

    // It may leave asynchronous copies under way.
    DEVICE void start(const Params& params, u32 to, u32 scales_to, int k_block) {
        if (Shape::GATED) pin<PER_LANE>((u32*)sources);
        rows = uniform(rows);
        if constexpr (Shape::MAY_QUANTIZE) {
            if (params.a.dtype == BF16) return quantize<BF16>(params, to, scales_to, k_block);
            if (params.a.dtype == FP16) return quantize<FP16>(params, to, scales_to, k_block);
            if (params.a.dtype == FP32) return quantize<FP32>(params, to, scales_to, k_block);
        }
        if constexpr (!Shape::TOKENS_BY_TMA) copy_codes(params, to, k_block);
        const auto index = [&](int part) {
            return smaller(k_block * Format::PARTS + part, u32(params.tiling.k - 1) / SCALE_K);
        };
        scales_to += lane * sizeof(float);
        if (params.a_scales.dtype == FP32) {
#pragma unroll(Format::PARTS > 2 ? 1 : 2)
            for (int part = 0; part < Format::PARTS; ++part)
                copy_scales(params, scales_to + part * ROWS * sizeof(float), index(part));
        } else {
#pragma unroll 1
            for (int part = 0; part < Format::PARTS; ++part)
                widen_scales(params, scales_to + part * ROWS * sizeof(float), index(part));
        }
    }

    // A thread that has 32 neighbouring FP4 weights gives eight of them to each of four wgmmas. The tokens follow: in
    // each 128 bytes, word 8c + q goes to 4q + c, or for repacked weights word 8c + 4h + j to 8j + 4h + c.
    DEVICE void match_fp4_order(u32 stage, bool is_repacked) const {
        const int own_row = spread_row(lane / 4);
        const u32 from = swizzled_chunk(spread_row(lane % 8), lane / 8 * 2),
                  to = swizzled_chunk(own_row, lane % 4 << is_repacked);
#pragma unroll 1
        for (int top = 0; top < rows; top += 8, stage += 8 * BLOCK_K) {
            int4 words[2][2];
#pragma unroll
            for (int i = 0; i < 4; ++i)
                words[i / 2][i % 2] = load_matrices(stage + i / 2 * Shape::TOKEN_BLOCK_BYTES + (from ^ i % 2 * 16));
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 4; ++i)
                store_shared_words(stage + i / 2 * Shape::TOKEN_BLOCK_BYTES + (to ^ i % 2 * (is_repacked ? 16 : 64)),
                                   words[i / 2][i % 2]);
        }
    }

   private:
    // Past K, which ends on a multiple of 16 bytes, and for a token that does not exist, it writes zeros.
    DEVICE void copy_codes(const Params& params, u32 stage, int k_block) const {
        const int column = k_block * Format::TOKEN_BLOCKS * BLOCK_K + lane % 8 * 16;
        const int left = params.tiling.k * Format::ELEMENT_BYTES - column, stride = params.a.row_stride;
        const char* from = data + column;
        pin(from);
        u32 to = stage + swizzled_chunk(lane / 8, lane % 8);
        // Four rows at a time, whose swizzle differs from that of the four before in one bit.
        const auto copy_rows = [&](int step, bool exists, u32 offset) {
#pragma unroll
            for (int block = 0; block < Format::TOKEN_BLOCKS; ++block)
                copy_quad_or_zeros(exists && left > block * BLOCK_K,
                                   (to ^ step % 2 * 64) + 4 * step * BLOCK_K + block * Shape::TOKEN_BLOCK_BYTES,
                                   from + offset + block * BLOCK_K);
        };
        constexpr int STEPS = ROWS > 32 ? 4 : 2;
        if constexpr (Shape::GATED) {
#pragma unroll
            for (int i = 0; i < PER_LANE; ++i) {
#pragma unroll 1
                for (int top = 0; top < smaller(rows - 32 * i, 32); top += 4 * STEPS, to += 4 * STEPS * BLOCK_K) {
                    int own[STEPS];
#pragma unroll
                    for (int step = 0; step < STEPS; ++step)
                        own[step] = warp_broadcast(sources[i], top + 4 * step + lane / 8);
#pragma unroll
                    for (int step = 0; step < STEPS; ++step)
                        copy_rows(step, own[step] != NONE, larger(own[step], 0) * stride);
                }
            }
        } else {
#pragma unroll 1
            for (int top = 0, row = lane / 8; top < rows; top += 4 * STEPS, to += 4 * STEPS * BLOCK_K)
#pragma unroll
                for (int step = 0; step < STEPS; ++step, row += 4)
                    copy_rows(step, true, smaller(row, rows - 1) * stride);
        }
    }

    DEVICE bool has(int i) const { return 32 * i + lane < rows; }
    DEVICE int source(int i) const { return Shape::GATED ? sources[i] : 32 * i + lane; }
    DEVICE const char* scale_address(const Params& params, int i, int column_offset) const {
        return scales + (larger(source(i), 0) * int(params.a_scales.row_stride) + column_offset);
    }

    DEVICE void copy_scales(const Params& params, u32 to, int index) const {
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
            const char* from = scale_address(params, i, index * int(params.a_scales.column_stride));
            copy_word_async_if(has(i) && source(i) != NONE, to + 128 * i, from);
            if (Shape::GATED && has(i) && source(i) == NONE) store_shared(to + 128 * i, 0.0f);
        }
    }

    DEVICE void widen_scales(const Params& params, u32 to, int index) const {
        const View& view = params.a_scales;
        u32 bits[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i)
            bits[i] = load_short_scale_if(has(i) && source(i) != NONE, view.dtype,
                                          scale_address(params, i, scale_offset(view, index)));
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i)
            if (has(i)) store_shared(to + 128 * i, widen_short_scale(view.dtype, bits[i]));
    }

    template <ElementType TYPE>
    DEVICE void quantize(const Params& params, u32 stage, u32 scales_to, int k_block) const {
        constexpr int RUNS = ELEMENTS / RUN_LENGTH, AT_ONCE = 32 / RUNS;
        constexpr int IN_FLIGHT = Shape::GATED ? 1 : (Format::FP4 || ROWS == 8 ? 16 : 32) / Run<TYPE>::WORDS;
        const int run = lane % RUNS, index = k_block * RUNS + run;
        const int live_rows = index * RUN_LENGTH < params.tiling.k ? rows : 0;
        stage += run / 8 * Shape::TOKEN_BLOCK_BYTES, scales_to += run * RUN_LENGTH / SCALE_K * ROWS * sizeof(float);
#pragma unroll 1
        for (int top = 0; top < rows; top += IN_FLIGHT * AT_ONCE) {
            Run<TYPE> values[IN_FLIGHT];
#pragma unroll
            for (int i = 0, row = top + lane / RUNS; i < IN_FLIGHT; ++i, row += AT_ONCE)
                values[i].load_if(row < live_rows, data + u32(row * int(params.a.row_stride)), index);
#pragma unroll
            for (int i = 0, row = top + lane / RUNS; i < IN_FLIGHT; ++i, row += AT_ONCE) {
                if (i > 0 && top + i * AT_ONCE >= rows) break;
                const float scale = block_scale(E4M3, params.mixed.power_of_two, values[i].largest_in_block(SCALE_K));
                const uint4 codes = values[i].e4m3(inverse_of_normal(scale));
                store_shared_words(stage + swizzled_chunk(row, run % 8),
                                   {int(codes.x), int(codes.y), int(codes.z), int(codes.w)});
                store_shared(scales_to + row * sizeof(float), scale);
            }
        }
    }
};
