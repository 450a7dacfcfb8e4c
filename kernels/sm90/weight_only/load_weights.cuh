// The warps that fill the panels, each its share of the rows. They wait for no load. A lone warp issues an instruction
// every four cycles or so, and their pace bounds the kernel, so their loops only add.
#pragma once
#include "formats/quad.cuh"
#include "sm90/weight_only/shape.cuh"

template <class Shape>
struct PanelLoads : WeightSource<Shape> {
    using Type = typename Shape::Type;
    using Row = typename Shape::Row;
    using Source = WeightSource<Shape>;
    using Source::weights, Source::row, Source::live;
    static constexpr int ROWS = Shape::COLUMNS / Shape::WEIGHT_WARPS;
    const Params& params;
    const int group, column;

    DEVICE PanelLoads(const WeightOnlyParams& all, const Tile& tile, int producer)
        : Source(all, tile, producer * ROWS), params(all.product), group(uniform(tile.group)), column(producer * ROWS) {
        row = uniform(row), live = uniform(live);
    }

    // L2 stays coherent, so these are safe even if the prior kernel writes the weights.
    DEVICE void prefetch_codes(const Maps& maps, int k_block) const {
        if constexpr (Shape::BY_TMA) {
            if (live > 0 && elect_one()) tma_prefetch(map(maps), corner(k_block));
        } else {
#pragma unroll 1
            for (int own = rematerialized_lane(); own < smaller(live, ROWS); own += 32)
                prefetch_to_l2(weights.data.row(group, row + own) + k_block * Row::BYTES);
        }
    }

    DEVICE void prefetch_scales(int k_block) const {
        if constexpr (Row::SCALES > 0)
#pragma unroll 1
            for (int own = rematerialized_lane(); own < smaller(live, ROWS); own += 32)
                prefetch_to_l2(weights.scales.row(group, weights.block_rows.quotient(row + own)) +
                               scale_offset(weights.scales, Source::block_of(params, k_block, 0)));
    }

    // Past K it writes zeros.
    DEVICE void copy_codes(const Maps& maps, u32 panel, int k_block, u32 barrier) const {
        panel += column * Shape::PITCH;
        if constexpr (Shape::BY_TMA) {
            if (elect_one()) {
                barrier_arrive_expecting(barrier, live > 0 ? ROWS * Row::BYTES : 0);
                if (live > 0) tma_load(panel, map(maps), corner(k_block), barrier, params.pipeline.weight_policy);
            }
            __syncwarp();
        } else {
            copy_rows(panel, k_block);
        }
    }

    // Rows that lie STEP apart have their scales at the same place in a word, or else they go one by one.
    DEVICE void copy_scales(u32 panel, int k_block) const {
        if constexpr (Row::SCALES > 0) {
            constexpr int STEP = 32 / Row::SCALES;
            const int lane = rematerialized_lane(), own = lane / Row::SCALES,
                      block = Source::block_of(params, k_block, lane % Row::SCALES);
            const View& scales = weights.scales;
            const char* from = scales.row(group, 0) + scale_offset(scales, block);
            const u32 to = panel + Shape::SCALES + (column * Row::SCALES + lane) * 4;
            const auto word_around = [](const char* at) { return (const char*)(u64(at) & ~3ull); };
            if (live >= ROWS &&
                (Type::SHARES_ROWS ? weights.block_rows.value == 1 : STEP * scales.row_stride % 4 == 0)) {
                from = word_around(from + (row + own) * scales.row_stride);
#pragma unroll
                for (int i = 0; i < ROWS / STEP; ++i, from += STEP * scales.row_stride)
                    pin(from), copy_word_async_if(true, to + 128 * i, from);
            } else if (Type::SHARES_ROWS && live >= ROWS && row % 32 == 0) {
#pragma unroll
                for (int top = 0; top < ROWS; top += 32) {
                    const char* shared = word_around(from + weights.block_rows.quotient(row + top) * scales.row_stride);
#pragma unroll
                    for (int i = top / STEP; i < (top + 32) / STEP; ++i) copy_word_async_if(true, to + 128 * i, shared);
                }
            } else {
#pragma unroll 1
                for (int top = 0; top < smaller(live, ROWS); top += STEP)
                    copy_word_async_if(
                        top + own < live, to + 128 / STEP * top,
                        word_around(from + weights.block_rows.quotient(row + top + own) * scales.row_stride));
            }
            if constexpr (Type::HAS_ZERO_POINTS) copy_zero_points(panel, lane, block);
        }
    }

   private:
    DEVICE const TensorMap& map(const Maps& maps) const {
        return WeightRows<Shape>::is_in_up_tensor(params, column) ? maps.b.short_box : maps.b.full_box;
    }
    DEVICE Corner corner(int k_block) const {
        return {k_block * Row::BYTES, row, weights.data.batch_stride ? group : 0};
    }

    // Half a warp takes a row. Rows that lie PERIOD apart start at the same place among 16 bytes.
    DEVICE void copy_rows(u32 panel, int k_block) const {
        constexpr int PERIOD = 16 / Row::ALIGNMENT;
        const int lane = rematerialized_lane(), own = lane / 16, at = lane % 16 * 16,
                  left = params.tiling.k - k_block * Row::ELEMENTS;
        const i64 stride = weights.data.row_stride;
        const char* first = weights.data.row(group, row + own) + (k_block * Row::BYTES + at);
        const u32 to = kept(panel + own * Shape::PITCH + at), policy = params.pipeline.weight_policy;
        // The quick way reads whole quads, which must not pass the tensor's end.
        if (left >= Row::ELEMENTS && live >= ROWS + (left == Row::ELEMENTS)) {
#pragma unroll 1
            for (int top = 0; top < PERIOD; top += 2, first += 2 * stride) {
                const int start = u64(first) % 16;
                const char* from = first - start;
                if (at >= start + Row::BYTES) continue;
#pragma unroll
                for (int below = 0; below < ROWS; below += PERIOD, from += PERIOD * stride)
                    pin(from), stream_quad(to + (top + below) * Shape::PITCH, from, policy);
            }
            return __syncwarp();
        }
#pragma unroll 1
        for (int top = 0; top < smaller(live, ROWS); top += 2, first += 2 * stride) {
            const int start = u64(first) % 16, bytes = start + Row::bytes_of(smaller(left, Row::ELEMENTS)) - at;
            copy_part_of_quad_if(top + own < live && at < start + Row::BYTES, to + top * Shape::PITCH, first - start,
                                 clamped(bytes, 16), policy);
        }
    }

    // A word has as many rows as a row has scales in a K block.
    DEVICE void copy_zero_points(u32 panel, int lane, int block) const {
        const View& points = weights.zero_points;
        if (!points.base) return;
        const char* from =
            quad_address(points, {group, int(u32(row + lane / Row::SCALES * Row::SCALES) / Row::SCALES), block});
#pragma unroll
        for (int top = 0; top < ROWS; top += 32, from += 32 / Row::SCALES * points.row_stride)
            copy_word_async_if(top + lane / Row::SCALES * Row::SCALES < live,
                               panel + Shape::ZERO_POINTS + (column + top + lane) * 4, from);
    }
};

template <class Shape>
DEVICE void load_weights(const WeightOnlyParams& params, const Maps& maps, int producer) {
    const Pipeline& pipeline = params.product.pipeline;
    WeightOnlyRing ring = WeightOnlyRing::of_weights<Shape>(params);
    TileQueue queue;
    bool is_first = true;
    for (Work tile = queue.take(); tile.k_blocks; tile = queue.take(), is_first = false) {
        const PanelLoads<Shape> loads(rematerialized(params), tile, producer);
        const int k_begin = uniform(tile.k_begin);
        // The codes of the early blocks take a turn of their own, before the prior kernel has ended.
        const int early = is_first ? smaller(pipeline.early_blocks, tile.k_blocks) : 0;
#pragma unroll 1
        for (int turn = -early; turn < tile.k_blocks; ++turn) {
            if (is_first && turn == 0) {
#pragma unroll 1
                for (int k = early; k < smaller(pipeline.prefetch_end, tile.k_blocks); ++k)
                    loads.prefetch_codes(maps, k_begin + k);
                loads.prefetch_scales(k_begin);
                wait_for_prior_kernel();
            }
            const int k = turn < 0 ? turn + early : turn, later = turn < 0 ? k : 0;
            const u32 panel = shared_base() + ring.start() + later * Shape::PANEL_BYTES;
            ring.wait_until_empty();
            if (turn < 0 || turn >= early) loads.copy_codes(maps, panel, k_begin + k, ring.full() + 8 * later);
            if (turn < 0) continue;
            loads.copy_scales(panel, k_begin + k);
            if (Shape::HAS_COPIES) barrier_arrive_after_copies(ring.full());
            ring.advance();
        }
    }
    finish_async_copies();
}
