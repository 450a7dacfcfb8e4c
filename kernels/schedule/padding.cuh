// Finds the dead rows that are to be zeroed.
#pragma once
#include "schedule/segments.cuh"

// Those in or after the lanes' segments.
template <class Visit>
DEVICE void visit_padding(const Groups& groups, int m, Segment mine, u32 block, u32 blocks, Visit visit) {
    const int end = mine.begin + mine.rows;
    const bool by_ids = groups.kind == ROW_IDS, counts = mine.rows > 0 && by_ids == (mine.group == Segment::DEAD);
    // The rows after a live one, and then those before a live one.
    int from = by_ids ? mine.begin : end;
    int to = groups.zero_padding == ALL_ZEROED ? end : smaller(align_up(groups, from, m), by_ids ? end : m);
#pragma unroll 1
    for (int side = 0; side <= by_ids; ++side) {
        const int first = from + (block + blocks - from % blocks) % blocks;
#pragma unroll 1
        for (u32 lanes = warp_ballot(counts && first < to); lanes; lanes &= lanes - 1) {
            const int stop = warp_broadcast(to, lowest_bit(lanes));
#pragma unroll 1
            for (int row = warp_broadcast(first, lowest_bit(lanes)); row < stop; row += blocks) visit(row);
        }
        from = larger(to, align_down(groups, end)), to = end < m ? end : 0;
    }
}

// Calls visit(row) for this block's share of them. A whole warp runs this.
//
// Reading many ids takes longer than a short product. So the blocks form teams, which take turns at windows of ids,
// unless a window's padding would depend on the next one's ids.
template <int TEAMS, class Visit>
DEVICE void for_each_padding_row(const Groups& groups, int m, u32 block, u32 blocks, Visit visit) {
    constexpr int WINDOW = SegmentReader::WINDOW;
    const bool stands_alone = groups.zero_padding == ALL_ZEROED || align_down(groups, WINDOW) == WINDOW,
               in_teams = TEAMS > 1 && groups.kind == ROW_IDS && stands_alone && m >= TEAMS * WINDOW && blocks >= TEAMS;
    int top = 0;
    if (in_teams) top = block % TEAMS * WINDOW, blocks = (blocks + TEAMS - 1 - block % TEAMS) / TEAMS, block /= TEAMS;
#pragma unroll 1
    do {
        const int end = in_teams ? smaller(top + WINDOW, m) : m;
        for (SegmentReader reader{groups, end, top, top, top}; !reader.done();)
            visit_padding(groups, end, reader.next(), block, blocks, visit);
        top += TEAMS * WINDOW;
    } while (in_teams && top < m);
}
