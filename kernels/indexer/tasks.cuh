// Which logits a block computes. Each producer warp works this out for itself.
//
// A schedule only balances the work. Its first and last cuts are taken to be the two ends, so whatever it holds, the
// stretches between cuts cover every key; where they overlap, two blocks write the same bits.
#pragma once
#include "params/indexer.cuh"
#include "ptx/warp.cuh"

// The keys that a query sees, and the key that belongs in column 0.
struct Window {
    int begin, end, origin;
};

struct Task {
    int request, first_row;
    int first_slab, slabs;
    int fill_begin, fill_end;  // columns in which to write -inf outside the windows
    Window window;             // of the query with the lane's number
};

struct Cut {
    int request, slab;
};

// Past L1, which could otherwise keep what a rehearsal read.
DEVICE int integer_at(const View& view, int batch, int row, int column = 0) {
    const char* from = view.row(batch, row) + column * view.column_stride;
    return view.dtype == INT64 ? saturated(__ldcg((const i64*)from)) : __ldcg((const int*)from);
}

DEVICE Window window_of(const Indexer& p, int request, int row) {
    if (row >= p.rows) return {};
    const int start = p.starts.base ? integer_at(p.starts, request, row) : 0, end = integer_at(p.ends, request, row);
    const int origin = p.compressed ? larger(smaller(start, p.keys), -p.width) : 0;
    const int limit = smaller(p.keys - p.width, origin) + p.width;
    const int begin = clamped(start, limit);
    return {begin, larger(clamped(end, limit), begin), origin};
}

// Those at the two ends of an item. Each lane reads one word of them, so that they cost one trip to memory.
DEVICE void read_cuts(const Indexer& p, int item, Cut& from, Cut& to) {
    const int word = integer_at(p.schedule, 0, item + lane_index() / 2 % 2, lane_index() % 2);
    const auto cut = [&](int end) {
        const int stated = clamped(warp_broadcast(word, 2 * end), p.requests);
        const int segment = clamped(warp_broadcast(word, 2 * end + 1), (1 << 30) / SEGMENT_KEYS);
        const int request = item + end == 0 ? 0 : item + end == p.items ? p.requests : stated;
        return Cut{request, item + end > 0 && request < p.requests ? segment * (SEGMENT_KEYS / SLAB_KEYS) : 0};
    };
    from = cut(0), to = cut(1);
}

// Narrows [begin, end) to one of the equal parts.
DEVICE void take_part(const Divisor& parts, int part, int& begin, int& end) {
    const int each = parts.quotient(larger(end - begin, 0) + parts.value - 1);
    begin += part * each, end = smaller(end, begin + each);
}

struct KeyWindows {
    DEVICE Window operator()(const Indexer& p, int request, int row) const { return window_of(p, request, row); }
};

// Calls visit(task) for as long as that returns true.
template <class Visit, class Windows = KeyWindows>
DEVICE void for_each_task(const Indexer& p, u32 block, u32 blocks, Visit visit, Windows windows = {}) {
    const int in_request = p.units_in_request.value;
    for (u32 index = block; index < p.items * p.parts.value; index += blocks) {
        u32 part = index;
        const int item = p.parts.take_from(part);
        Cut from = {-1, 0}, to = from;
        if (p.schedule.base) read_cuts(p, item, from, to);
        const int unit_end = p.schedule.base ? (to.request + (to.slab > 0)) * in_request : item + 1;
#pragma unroll 1
        for (int unit = p.schedule.base ? from.request * in_request : item; unit < unit_end; ++unit) {
            u32 place = unit;
            const int request = p.units_in_request.take_from(place), first_row = place * p.unit_rows;
            const Window own = windows(p, request, lane_index() < p.unit_rows ? first_row + lane_index() : p.rows);
            const bool sees_keys = own.begin < own.end;
            const int lowest = request == from.request ? from.slab : 0;
            int begin = larger(warp_minimum(sees_keys ? own.begin : p.keys) / SLAB_KEYS, lowest);
            int end = (warp_maximum(sees_keys ? own.end : 0) + SLAB_KEYS - 1) / SLAB_KEYS;
            if (request == to.request) end = smaller(end, to.slab);
            int fill_begin = 0, fill_end = p.fill && lowest == 0 ? p.width : 0;
            take_part(p.parts, part, begin, end), take_part(p.parts, part, fill_begin, fill_end);
            const Task task = {request, first_row, begin, larger(end - begin, 0), fill_begin, fill_end, own};
            if ((begin < end || fill_begin < fill_end) && !visit(task)) return;
        }
    }
}
