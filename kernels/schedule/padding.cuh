// Finds the dead rows that share an aligned block with a live one.
#pragma once
#include "schedule/segments.cuh"

// Calls visit(row) for those of them that leave `block` when divided by `blocks`. A whole warp runs this.
template <class Visit>
DEVICE void for_each_padding_row(const Groups& groups, int m, u32 block, u32 blocks, Visit visit) {
    const auto visit_ranges = [&](int begin, int end) {
        const int first = begin + (block + blocks - begin % blocks) % blocks;
#pragma unroll 1
        for (u32 lanes = warp_ballot(first < end); lanes; lanes &= lanes - 1) {
            const int stop = warp_broadcast(end, lowest_bit(lanes));
#pragma unroll 1
            for (int row = warp_broadcast(first, lowest_bit(lanes)); row < stop; row += blocks) visit(row);
        }
    };
    for (SegmentReader reader{groups, m}; !reader.done();) {
        const Segment mine = reader.next();
        const int end = mine.begin + mine.rows;
        const bool by_ids = groups.kind == ROW_IDS, counts = mine.rows > 0 && by_ids == (mine.group == Segment::DEAD);
        // The rows after a live one, and then those before a live one.
        int from = by_ids ? mine.begin : end, to = smaller(align_up(groups, from, m), by_ids ? end : m);
#pragma unroll 1
        for (int side = 0; side <= by_ids; ++side) {
            visit_ranges(from, counts ? to : 0);
            from = larger(to, align_down(groups, end)), to = end < m ? end : 0;
        }
    }
}
