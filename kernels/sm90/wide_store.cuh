// The ways in which a warp of a wide kernel stores its 16 rows of a tile.
#pragma once
#include "epilogue/cluster_sum.cuh"
#include "epilogue/e4m3_slab.cuh"
#include "epilogue/fragment.cuh"
#include "epilogue/signal.cuh"
#include "epilogue/slab.cuh"
#include "epilogue/warp_rows.cuh"
#include "sm90/skeleton.cuh"

template <class Shape, int WIDTH, class Sum>
struct WideStore {
    static constexpr int PIECES = Shape::COLUMNS / WIDTH;
    // As Kernel::may_split.
    static constexpr bool MAY_SPLIT = Shape::ROWS * Shape::COLUMNS < 128 * 256;
    const Maps& maps;
    const Params& params;
    const int warp;
    const SlabStore<WIDTH> slab{shared_base() + params.pipeline.scratch_offset + warp * params.pipeline.slab_bytes};

    DEVICE WideStore(const Maps& maps, const Params& params, int warp) : maps(maps), params(params), warp(warp) {}

    // For 16-bit or E4M3 output that TMA can address.
    template <class Word>
    DEVICE void piece(const Tile& tile, int index, const Word* sums) const {
        const Corner corner = {tile.n0 + index * WIDTH, tile.m0 + 16 * warp, tile.batch};
        const int rows = uniform(tile.rows) - 16 * warp;
        if (rows <= 0) return;
        if constexpr (QUANTIZES_OUTPUT && WIDTH == E4m3Slab::WIDTH) {
            E4m3Slab quantized{slab, params, corner};
            return quantized.take(sums, index), quantized.store(maps.d);
        }
        slab.stage(params.epilogue.type(), sums, index);
        if (tma_clips(rows))
            slab.by_tma(maps.d, params, corner);
        else
            slab.by_rows(params, corner, rows);
    }

    // All blocks end their tiles together, and would then all wait for memory.
    DEVICE void prefetch_c(const Tile& tile) const {
        const View& c = params.epilogue.adds_to_d ? params.epilogue.d : params.epilogue.c;
        const int lane = rematerialized_lane(), row = 16 * warp + lane / 2, size = c.column_stride;
        const int bytes = row < tile.rows ? smaller(params.tiling.n - tile.n0, Shape::COLUMNS) * size : 0;
        const char* from = c.row(tile.batch, tile.m0 + row) + i64(tile.n0) * size;
#pragma unroll
        for (int line = 0; line < Shape::COLUMNS * 4; line += 256)
            if (line + lane % 2 * 128 < bytes) prefetch_to_l2(from + line + lane % 2 * 128);
    }

    // The sums are zeros.
    DEVICE void load_addends(const Tile& tile, float* sums) const {
        if (!params.epilogue.is_identity && cluster_rank() == 0)
            apply_epilogue(params.epilogue, WarpRows<Shape::COLUMNS>{tile, params.tiling.n, 16 * warp, sums});
    }

    // For what does not overlap the math.
    DEVICE void whole_tile(const Tile& tile, float* sums) const {
        if (QUANTIZES_OUTPUT) return;
        const Epilogue& out = params.epilogue;
        const bool is_staged =
            out.store == STAGED && (out.d.dtype != FP32 || tma_clips(uniform(tile.rows) - 16 * warp));
        if (is_staged || (out.applied_early && cluster_rank() == 0))
            apply_epilogue(out, WarpRows<Shape::COLUMNS>{tile, params.tiling.n, 16 * warp, sums});
        if (MAY_SPLIT && params.tiling.is_split()) return cluster_sum(tile, sums);
        if (is_staged)
            staged(tile, sums);
        else
            slab.template by_quads<PIECES>(params, tile, 16 * warp, sums);
        if (out.signal) slab.wait_until_written(), signal_stored<Shape::COLUMNS>(params, tile, warp);
    }

   private:
    // TMA stops at a tensor's edge, but not at a group's.
    DEVICE bool tma_clips(int live_rows) const { return live_rows >= 16 || params.groups.kind == UNGROUPED; }

    DEVICE void staged(const Tile& tile, const float* sums) const {
        if (params.epilogue.d.dtype == FP32)
            return slab.template floats_by_tma<PIECES>(maps.d, params, {tile.n0, tile.m0 + 16 * warp, tile.batch},
                                                       sums);
#pragma unroll
        for (int index = 0; index < PIECES; ++index) piece(tile, index, sums);
    }

    DEVICE void cluster_sum(const Tile& tile, const float* sums) const {
        const Sum total = cluster_sum_of<Sum>(params);
        wait_until_mailboxes_are_free(params);
        total.exchange(warp, sums);
        const FragmentStore<false> output(params, tile);
        total.drain(
            warp, [&](int source_warp, int index, float4 fragment) { output(16 * source_warp, 8 * index, fragment); });
    }
};
