// The warp that loads a warpgroup's queries, and fills their rows with -inf outside the windows.
#pragma once
#include "formats/mx.cuh"
#include "formats/quad.cuh"
#include "indexer/fill.cuh"
#include "indexer/memory.cuh"
#include "indexer/tasks.cuh"

// Most heads are rectified by x + |x|, and the rest by max, which takes another pipe.
DEVICE constexpr bool doubles_its_dots(int head) { return head % 4 > 0; }

// Each lane names a head, or null for zeros. Neighbouring lanes copy one head's chunks, since every block of a request
// reads the same heads, and many small requests for them would fall behind the keys.
DEVICE void copy_heads(const Indexer& p, const char* own_from, u32 own_to) {
    const int chunks = p.head_bytes / 16, shift = lowest_bit(chunks), chunk = lane_index() & (chunks - 1);
#pragma unroll 4
    for (int i = 0; i < chunks; ++i) {
        const int owner = (32 * i + lane_index()) >> shift;
        const char* from = (const char*)__shfl_sync(ALL_LANES, u64(own_from), owner);
        const u32 to = warp_broadcast(own_to, owner) ^ 16 * chunk;
        from ? copy_quad_async(to, from + 16 * chunk, 16) : store_shared_words(to, {});
    }
}

// A lane widens a head, or writes zeros. Chunk i gets pair i of each block, as a quad of lanes holds a key.
template <int BITS, int COLUMNS>
DEVICE void widen_head(const char* from, const char* scales, u32 to) {
    MxBlock<BITS> blocks[4];
#pragma unroll
    for (int block = 0; block < 4 && from; ++block) {
        blocks[block].scale = mx_scale(*(const u32*)scales, block);
#pragma unroll
        for (int i = 0; i < BITS / 4; ++i) blocks[block].quads[i] = ((const int4*)from)[block * BITS / 4 + i];
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const auto of = [&](int block) { return int(blocks[block].pair(i)); };
        store_shared_words((to ^ i % 8 * 16) + i / 8 * COLUMNS * 128, {of(0), of(1), of(2), of(3)});
    }
}

// wgmma gives a thread columns 2c and 2c + 1 of every eight. In this order they are a run of heads of one query, so
// that little is left to add across threads.
template <class Shape>
DEVICE void stage_queries(const Indexer& p, const typename Shape::QuerySlot& slot, int request, int first_row) {
    constexpr int COLUMNS = Shape::COLUMNS, HEADS = Shape::HEADS;
    const int last_chunk = p.head_bytes / 16 - 1;
    u32 weights[COLUMNS / 32];
#pragma unroll
    for (int i = 0; i < COLUMNS / 32; ++i) {
        const int own = 32 * i + lane_index(), row = first_row + own / HEADS, head = own % HEADS;
        const int within = own % (COLUMNS / 4), column = within / 2 * 8 + own / (COLUMNS / 4) * 2 + within % 2;
        const bool live = row < p.rows && head < p.heads, is_fp32 = p.weights.dtype == FP32;
        const char* weight = p.weights.row(request, row) + head * p.weights.column_stride;
        weights[i] = load_word_or_half(live && is_fp32, live && !is_fp32, weight);
        const char* from = live ? quad_address(p.queries, {request, row, head}) : nullptr;
        if constexpr (Shape::MX) {
            const char* scales = quad_address(p.query_scales, {request, row, head});
            const u32 to = slot.queries() + swizzled_chunk(column, 0);
            p.head_bytes == 64 ? widen_head<4, COLUMNS>(from, scales, to) : widen_head<8, COLUMNS>(from, scales, to);
        } else {
            const u32 offset = column * p.head_bytes;
            copy_heads(p, from, slot.queries() + (offset ^ (offset / 128 & last_chunk) * 16));
        }
    }
#pragma unroll
    for (int i = 0; i < COLUMNS / 32; ++i) {
        const float weight =
            p.weights.dtype == FP32 ? __uint_as_float(weights[i]) : widen_16bit(p.weights.dtype, weights[i]);
        store_shared(slot.notes() + Shape::NOTE_WEIGHTS + 4 * (32 * i + lane_index()),
                     doubles_its_dots(lane_index()) ? 0.5f * weight : weight);
    }
}

template <class Shape>
DEVICE void load_queries(const Indexer& p, int warpgroup) {
    constexpr int QUERIES = Shape::QUERIES, WARPGROUPS = Shape::WARPGROUPS;
    typename Shape::QuerySlot slot{warpgroup};
    const auto hand_over = [&](int4 task) {
        if (lane_index() == 0) store_shared_words(slot.notes(), task);
        finish_async_copies(), fence_for_tma();
        arrive_for_warp(slot.full());
        slot.advance(WARPGROUPS);
    };
    for_each_task(p, blockIdx.x, gridDim.x, [&](const Task& task) {
        const int first_query = p.shares_keys ? warpgroup * QUERIES : 0, first_row = task.first_row + first_query;
        const int rows = clamped(p.rows - first_row, QUERIES);
        const auto own_part = [&](int part) { return warp_broadcast(part, first_query + lane_index()); };
        const Window own = {own_part(task.window.begin), own_part(task.window.end), own_part(task.window.origin)};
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
