// Writes -inf outside a query's window. A whole warp does it.
#pragma once
#include "indexer/tasks.cuh"
#include "ptx/memory.cuh"

DEVICE void fill_columns(const View& logits, char* row, int begin, int end) {
    char* to = row + (begin + lane_index()) * logits.column_stride;
#pragma unroll 4
    for (int column = begin; column < end; column += 32, to += 32 * logits.column_stride) {
        pin(to);  // adding, since a multiply would hold up the tensor core
        if (column + lane_index() >= end) continue;
        if (logits.dtype == FP32)
            *(u32*)to = 0xFF800000;
        else
            *(u16*)to = logits.dtype == BF16 ? 0xFF80 : 0xFC00;
    }
}

// The window is that of lane `owner`.
DEVICE void fill_outside_window(const Indexer& p, const Task& task, int query, const Window& own, int owner) {
    char* row = p.logits.row(task.request, query);
    fill_columns(p.logits, row, task.fill_begin, smaller(task.fill_end, warp_broadcast(own.begin - own.origin, owner)));
    fill_columns(p.logits, row, larger(task.fill_begin, warp_broadcast(own.end - own.origin, owner)), task.fill_end);
}
