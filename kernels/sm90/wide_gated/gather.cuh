// The two warps that gather a wide gated tile's tokens, 64 rows each, and bring all scales. They wait for no load.
//
// They share schedulers with consumer warps, so their loop only adds; see load_scales.cuh.
#pragma once
#include "formats/indices.cuh"
#include "ptx/warp.cuh"
#include "sm90/wide_gated/shape.cuh"

template <class Shape>
struct SlabGather {
    static constexpr int ROWS = 64, COPIES = ROWS / 4, NONE = -1;
    const Params& params;
    const int slab, rows, lane = rematerialized_lane();
    int sources[2];  // the tokens of rows lane and lane + 32
    u32 offsets[COPIES];
    bool lacks_tokens = false;
    const char* weight_scales;

    DEVICE SlabGather(const Params& params, const Work& tile, int slab)
        : params(params), slab(slab), rows(uniform(tile.rows) - ROWS * slab) {
        const View& table = params.mixed.sources;
        weight_scales = WeightRows<Shape>(params, tile).scales(params, tile.group, Shape::column_of_run(lane % 4));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const bool is_live = 32 * half + lane < rows;
            int source = tile.m0 + ROWS * slab + 32 * half + lane;
            if (table.base && is_live)
                source = load_index(table.dtype == INT64, table.base + source * table.column_stride);
            sources[half] = is_live && u32(source) < params.mixed.tokens ? source : NONE;
            lacks_tokens |= warp_ballot(is_live && sources[half] == NONE) != 0;
        }
#pragma unroll
        for (int i = 0; i < COPIES; ++i) offsets[i] = offset_of(source_of_copy(i));
    }

    // Eight lanes take a row. Past K, which ends on a multiple of 16 bytes, and for a token that does not exist, it
    // writes zeros.
    DEVICE void copy_codes(u32 stage, int k_block) const {
        const int left = params.tiling.k * Shape::Format::ELEMENT_BYTES - k_block * BLOCK_K;
        const char* from = params.a.base + k_block * BLOCK_K;
        // The swizzle of four rows differs from that of the four before in one bit.
        const u32 first = stage + (ROWS * slab + lane / 8) * BLOCK_K + (lane % 8 ^ lane / 8) * 16;
        const auto place = [&](int copy) { return (first ^ copy % 2 * 64) + 4 * copy * BLOCK_K; };
        if (lacks_tokens || left < BLOCK_K) {
#pragma unroll 1
            for (int i = 0; i < COPIES; ++i) {
                const int source = source_of_copy(i);
                copy_quad_or_zeros(source != NONE && lane % 8 * 16 < left, place(i), from + offset_of(source));
            }
            return;
        }
#pragma unroll
        for (int i = 0; i < COPIES; ++i) {
            if (i % 4 == 0 && 4 * i >= rows) break;
            copy_quad_if(true, place(i), from + offsets[i]);
        }
    }

    DEVICE void copy_scales(u32 to, const char* token_scales) const {
#pragma unroll
        for (int half = 0; half < 2; ++half)
            copy_part_of_word(own(to, half), token_scales + scale_offset_of(half), sources[half] != NONE ? 4 : 0);
        copy_word_async_if(has_weights(), own(to, 2), weight_scales);
    }

    DEVICE void widen_scales(u32 to, const char* token_scales) const {
        const ElementType of_tokens = params.a_scales.dtype, of_weights = params.b_scales.dtype;
        u32 bits[3] = {0, 0, load_scale_bits(of_weights, weight_scales)};
#pragma unroll
        for (int half = 0; half < 2; ++half)
            if (sources[half] != NONE) bits[half] = load_scale_bits(of_tokens, token_scales + scale_offset_of(half));
#pragma unroll
        for (int half = 0; half < 2; ++half) store_shared(own(to, half), widen_scale(of_tokens, bits[half]));
        if (has_weights()) store_shared(own(to, 2), widen_scale(of_weights, bits[2]));
    }

   private:
    DEVICE int source_of_copy(int i) const {
        return warp_broadcast(i < COPIES / 2 ? sources[0] : sources[1], 4 * i + lane / 8);
    }
    DEVICE u32 offset_of(int source) const { return larger(source, 0) * int(params.a.row_stride) + lane % 8 * 16; }
    DEVICE int scale_offset_of(int half) const { return larger(sources[half], 0) * int(params.a_scales.row_stride); }
    // The weights' scales follow the second slab's.
    DEVICE bool has_weights() const { return slab == 1 && lane < Shape::SCALE_RUNS; }
    DEVICE u32 own(u32 scales, int half) const { return scales + (ROWS * slab + 32 * half + lane) * sizeof(float); }
};

template <class Shape>
DEVICE void gather_slabs(const Params& params, int slab) {
    StageRing<Shape> ring{params.pipeline};
    TileQueue queue;
    wait_for_prior_kernel();
    for (Work tile = queue.take(); tile.k_blocks; tile = queue.take()) {
        SlabGather<Shape> gather(rematerialized(params), tile, slab);
        const bool has_codes = Shape::gathers(params, uniform(tile.rows)) && gather.rows > 0;
        const char* token_scales = params.a_scales.base;
#pragma unroll 1
        for (int k = 0; k < tile.k_blocks; ++k, ring.advance()) {
            ring.wait_until_empty();
            if constexpr (Shape::Format::SCALED) {
                if (all_scales_are_fp32(params))
                    gather.copy_scales(ring.scales(), token_scales);
                else
                    gather.widen_scales(ring.scales(), token_scales), arrive_for_warp(ring.full());
                token_scales += scale_step(params.a_scales, k), gather.weight_scales += scale_step(params.b_scales, k);
            }
            if (has_codes) gather.copy_codes(ring.operands(), k);
            barrier_arrive_after_copies(ring.full());
        }
    }
    finish_async_copies();
}
