// Fills one stage after the other, straight on from tile to tile. A tile with no K still takes one, of zeros.
#pragma once
#include "portable/scale_loads.cuh"
#include "portable/shape.cuh"
#include "portable/tile_list.cuh"

template <class Shape>
struct StageLoads {
    static constexpr bool SCALED = Shape::Format::SCALED;
    static constexpr bool DECODES = requires { Shape::Weights::DECODES; };
    const TileList<Shape>& list;
    typename Shape::Tokens tokens;
    typename Shape::Weights weights;
    ScaleLoads<Shape> scales;
    int opened = 0, k = 0, k_end = 0;
    int last_quick = -1;  // the last k from which a stage can be loaded quickly
    bool is_quick = false;

    DEVICE bool has_slow_scales(const Params& params) const { return SCALED && !scales.are_simple(params); }

    DEVICE bool goes_on_quickly(const Params& params) const { return k <= last_quick && !has_slow_scales(params); }

    // Memory would idle between two kernels. L2 stays coherent, so this is safe even if the prior one writes B.
    DEVICE void prefetch_weights(const Params& params) const {
        const Tile tile = list.place(0);
        const int row = tile.n0 + threadIdx.x,
                  depth = smaller(params.pipeline.prefetch_end * Shape::ELEMENTS, params.tiling.k);
        const char* from = params.b.row(tile.group, row);
        const int skipped = -u64(from) % 16, bytes = (Shape::Weights::row_bytes(depth) - skipped) & ~15;
        if (threadIdx.x < Shape::COLUMNS && row < params.tiling.n && bytes > 0)
            prefetch_run_to_l2(from + skipped, bytes);
    }

    // The first half of filling a stage: all that takes a branch. Most stages need none of it.
    DEVICE void begin(const Params& params, u32 stage, bool is_last_list) {
        is_quick = goes_on_quickly(params);
        if (is_quick) return;
        if constexpr (SCALED) scales.make_room();
        int left = k_end - k;
        if (left <= 0 && opened == list.count) return is_last_list ? let_next_kernel_start() : void();
        if (left <= 0 || sums_batches<typename Shape::Format>(params)) left = open(rematerialized(params));
        is_quick = k <= last_quick;
        if constexpr (SCALED)
            if (!is_quick || has_slow_scales(params)) scales.next(params, stage, k, k_end);
        if (is_quick) return;
        if constexpr (DECODES)
            weights.decode(rematerialized(params), stage, left);
        else
            weights.next(params.b, params.pipeline.b.transposed, stage, left);
        tokens.next(params.a, params.pipeline.a.transposed, Shape::tokens_in(params, stage), left);
        k += Shape::ELEMENTS;
    }

    // The second half, which hides among the math. It closes one group of copies, also after the last tile.
    DEVICE void end(const Params& params, u32 stage) {
        weights.next_quickly(is_quick, params.b, params.pipeline.b.transposed, stage);
        tokens.next_quickly(is_quick, params.a, params.pipeline.a.transposed, Shape::tokens_in(params, stage));
        if constexpr (SCALED) scales.next_quickly(is_quick, params, stage);
        k += is_quick ? Shape::ELEMENTS : 0;
        close_group_of_copies();
    }

   private:
    // The next tile, or in a sum over batches the next block. It returns the elements that remain of the rows.
    DEVICE int open(const Params& params) {
        if (k >= k_end) {
            const KRun run = list.run_of_k(params, opened++);
            k = run.begin, k_end = run.end;
        }
        Tile tile = list.place(opened - 1);
        int column = k, end = k_end;
        if (sums_batches<typename Shape::Format>(params)) {
            u32 block = u32(k) / Shape::BLOCK;
            tile.batch = tile.group = params.tiling.blocks_in_batch.take_from(block);
            column = block * Shape::BLOCK, end = params.tiling.k;
        }
        const Pipeline& pipeline = params.pipeline;
        if constexpr (DECODES) weights.start_at(tile, column);
        const bool are_aligned =
            tokens.open(params.a, pipeline.a.transposed, params.a.row(tile.batch, tile.m0), tile.rows, column) &
            weights.open(params.b, pipeline.b.transposed, params.b.row(tile.group, tile.n0), params.tiling.n - tile.n0,
                         column);
        // In a sum over batches, that is this block at most.
        const int room = smaller(end - column - weights.READS_PAST,
                                 sums_batches<typename Shape::Format>(params) ? Shape::ELEMENTS : end);
        last_quick = are_aligned ? k + room - Shape::ELEMENTS : -1;
        if constexpr (SCALED) scales.open(params, tile, k);
        return end - column;
    }
};
