// The warp that loads a warpgroup's queries, and fills their rows with -inf outside the windows.
#pragma once
#include "epilogue/quad.cuh"
#include "indexer/fill.cuh"
#include "indexer/memory.cuh"
#include "indexer/tasks.cuh"

// wgmma gives a thread columns 2c and 2c + 1 of every eight. In this order they are a run of heads of one query, so
// that little is left to add across threads.
template <class Shape>
DEVICE void stage_queries(const Indexer& p, const typename Shape::QuerySlot& slot, int request, int first_row) {
    constexpr int COLUMNS = Shape::COLUMNS, HEADS = Shape::HEADS;
    const int last_chunk = p.head_bytes / 16 - 1;
    float weights[COLUMNS / 32];
#pragma unroll
    for (int i = 0; i < COLUMNS / 32; ++i) {
        const int own = 32 * i + lane_index(), row = first_row + own / HEADS, head = own % HEADS;
        const int within = own % (COLUMNS / 4), column = within / 2 * 8 + own / (COLUMNS / 4) * 2 + within % 2;
        const bool live = row < p.rows && head < p.heads;
        const char* from = p.queries.row(request, row) + head * p.queries.column_stride;
        const u32 offset = column * p.head_bytes, to = slot.queries() + (offset ^ (offset / 128 & last_chunk) * 16);
#pragma unroll 2
        for (int chunk = 0; chunk <= last_chunk; ++chunk)
            live ? copy_quad_async(to ^ 16 * chunk, from + 16 * chunk, 16) : store_shared_words(to ^ 16 * chunk, {});
        const char* weight = p.weights.row(request, row) + head * p.weights.column_stride;
        weights[i] = !live                     ? 0
                     : p.weights.dtype == FP32 ? *(const float*)weight
                                               : widen_half(p.weights.dtype, *(const u16*)weight);
    }
    // Halved, since the math warps rectify by x + |x|.
#pragma unroll
    for (int i = 0; i < COLUMNS / 32; ++i)
        store_shared(slot.notes() + Shape::NOTE_WEIGHTS + 4 * (32 * i + lane_index()), 0.5f * weights[i]);
}

template <class Shape>
DEVICE void load_queries(const Indexer& p, int warpgroup) {
    constexpr int QUERIES = Shape::QUERIES, WARPGROUPS = Shape::WARPGROUPS;
    typename Shape::QuerySlot slot{warpgroup};
    const auto hand_over = [&](int4 task) {
        if (lane_index() == 0) store_shared_words(slot.notes(), task);
        finish_async_copies(), fence_for_tma();
        __syncwarp();
        if (lane_index() == 0) barrier_arrive(slot.full());
        slot.advance(WARPGROUPS);
    };
    for_each_task(p, blockIdx.x, gridDim.x, [&](const Task& task) {
        const int first_row = task.first_row + (p.shares_keys ? warpgroup * QUERIES : 0);
        const int rows = clamped(p.rows - first_row, QUERIES);
        const Window own = window_of(p, task.request, lane_index() < rows ? first_row + lane_index() : p.rows);
        if (task.slabs) {
            slot.wait_until_empty();
            if (rows) stage_queries<Shape>(p, slot, task.request, first_row);
            const u64 key_zero =
                u64(p.logits.row(task.request, first_row + lane_index()) - own.origin * p.logits.column_stride);
            if (lane_index() < QUERIES)
                store_shared_words(slot.notes() + Shape::NOTE_WINDOWS + 16 * lane_index(),
                                   {own.begin, own.end, int(key_zero), int(key_zero >> 32)});
            hand_over({task.first_slab, task.slabs, rows, 0});
        }
        // Warpgroups that have the same queries take turns at filling them.
#pragma unroll 1
        for (int i = p.shares_keys ? 0 : warpgroup; i < rows && task.fill_begin < task.fill_end;
             i += p.shares_keys ? 1 : WARPGROUPS)
            fill_outside_window(p, task, first_row + i, own, i);
        return true;
    });
    slot.wait_until_empty();
    hand_over({});
}
