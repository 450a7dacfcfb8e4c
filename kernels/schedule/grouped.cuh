// The schedules of products grouped by M. A whole warp runs one, after the prior kernel has ended. Every block walks
// all the groups and takes each `clusters`-th tile, so dead rows cost no tile and there is no workspace.
//
// Whatever the layout holds, segments stay inside the tensors and do not overlap. src/cpu/segments.rs does the same.
// The includer supplies lane_index, warp_ballot, warp_minimum, warp_broadcast, warp_shift_up, lowest_bit and
// warm_cache.
#pragma once
#include "params.cuh"
#include "schedule/tile.cuh"

// Rows of one group, and the dead rows on either side that are to be zeroed.
struct Segment {
    int group, begin, rows, zero_before, zero_after;
};

DEVICE int clamped(int value, int most) { return value < 0 ? 0 : smaller(value, most); }
DEVICE int larger(int a, int b) { return a < b ? b : a; }

struct alignas(16) FourIds {
    int ids[4];
};

// Reads the layout front to back.
struct SegmentReader {
    static constexpr int DEAD = -1, WINDOW = 128, WARM_AHEAD = 2048, PER_SECTOR = 8;
    const Groups& groups;
    const int m;
    int position = 0;  // a row for ids, else a group
    int covered = 0;   // rows before this one belong to earlier segments
    int warmed = 0;
    int id_here = DEAD;    // of the row at `position`; DEAD also where it has not been read
    int window = -WINDOW;  // the first of the rows that the lanes hold, four each
    u32 keys[4] = {};      // a row's place in the window above its id, so that the least key is the nearest row

    DEVICE bool done() const { return position >= (groups.kind == ROW_IDS ? m : groups.count); }

    // Lane i gets the range of group position + i.
    DEVICE Segment next_ranges() {
        const int lane = lane_index(), group = position + lane, first = groups.kind == OFFSETS;
        warm_up_to(position, groups.count + first);
        if (first && position == 0) covered = clamped(at(0), m);
        const int value = group < groups.count ? clamped(at(group + first), m) : 0;
        position += 32;
        if (groups.kind == COUNTS) return {group, 0, value, 0, 0};

        int furthest = larger(value, covered);
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
            furthest = larger(furthest, warp_shift_up(furthest, distance));
        const int before = warp_shift_up(furthest, 1), begin = align_up(lane == 0 ? covered : before);
        covered = warp_broadcast(furthest, 31);
        return {group, begin, larger(value - begin, 0), 0, groups.zero_padding ? align_up(value) - value : 0};
    }

    // Every lane gets the next run of equal ids, of at most `longest` rows. At the end, it has none.
    DEVICE Segment next_run(int longest) {
        if (id_here == DEAD) position = end_of_run(position, m);
        const int begin = position, group = id_here;
        if (begin == m) return {};
        const int end = end_of_run(begin, smaller(m, begin + longest));
        const int zero_from = groups.zero_padding ? larger(covered, align_down(begin)) : begin;
        position = covered = groups.zero_padding && id_here == DEAD ? end_of_run(end, align_up(end)) : end;
        return {group, begin, end - begin, begin - zero_from, covered - end};
    }

   private:
    DEVICE const char* address(int index) const { return groups.layout + index * groups.stride; }
    DEVICE int at(int index) const { return *(const int*)address(index); }
    DEVICE int align_down(int row) const { return groups.alignment.quotient(row) * groups.alignment.value; }
    DEVICE int align_up(int row) const { return smaller(align_down(row + (groups.alignment.value - 1)), m); }

    // Each read depends on the one before, so they had better hit L1.
    DEVICE void warm_up_to(int index, int size) {
#pragma unroll 1
        for (; warmed < smaller(index + WARM_AHEAD, size); warmed += 32 * PER_SECTOR)
            warm_cache(address(smaller(warmed + lane_index() * PER_SECTOR, size - 1)));
    }

    // Rows past the end count as dead.
    DEVICE FourIds four_ids(int first, bool all_inside) const {
        if (all_inside && groups.stride == sizeof(int) && u64(groups.layout) % sizeof(FourIds) == 0)
            return *(const FourIds*)((const int*)groups.layout + first);
        FourIds four = {};
#pragma unroll 1
        for (int i = 0; i < 4; ++i) {
            const int id = at(smaller(first + i, m - 1));
            four = {{four.ids[1], four.ids[2], four.ids[3], first + i < m ? id : DEAD}};
        }
        return four;
    }

    DEVICE void load_window(int top) {
        warm_up_to(window = top, m);
        const FourIds four = four_ids(top + 4 * lane_index(), top + WINDOW <= m);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            keys[i] = (4 * lane_index() + i) << 16 | u16(u32(four.ids[i]) < u32(groups.count) ? four.ids[i] : DEAD);
    }

    // The first row from `row` on whose id is not `id_here`, or `limit`. It leaves that row's id in `id_here`.
    DEVICE int end_of_run(int row, int limit) {
#pragma unroll 1
        for (int top = row & -WINDOW; top <= limit; top += WINDOW) {
            if (top != window) load_window(top);
            u32 nearest = ~0u;
#pragma unroll
            for (int i = 3; i >= 0; --i)
                if (int(keys[i] >> 16) >= row - top && short(keys[i]) != id_here) nearest = keys[i];
            nearest = warp_minimum(nearest);
            const int found = top + (nearest >> 16);
            if (nearest != ~0u && found <= limit) return id_here = short(nearest), found;
        }
        return limit;
    }
};

// Calls visit(tile) for each of the worker's tiles.
template <int ROWS, int COLUMNS, class Visit>
DEVICE void for_each_grouped_tile(const Tiling& t, const Groups& groups, Worker worker, Visit visit) {
    const Divisor& height = t.cluster_height;
    const u32 columns = t.last_column + 1;
    u32 index = worker.cluster;  // of the worker's next piece of work, from the first of the segments at hand
    for (SegmentReader reader{groups, t.m}; !reader.done();) {
        const bool by_ids = groups.kind == ROW_IDS;
        const Segment mine = by_ids ? reader.next_run(t.band_height.value * height.value) : reader.next_ranges();
        const u32 work = height.quotient(mine.rows + height.value - 1) * columns;
        u32 work_end = work;
#pragma unroll 1
        for (int distance = 1; distance < 32 && !by_ids; distance *= 2) {
            const u32 earlier = warp_shift_up(work_end, distance);
            if (lane_index() >= distance) work_end += earlier;
        }
        const u32 total = warp_broadcast(work_end, 31);  // also for ids, or ptxas cannot prove the loops uniform
        for (; index < total; index += worker.clusters) {
            const int owner = lowest_bit(warp_ballot(index < work_end)), rows = warp_broadcast(mine.rows, owner);
            u32 rest = index - warp_broadcast(work_end - work, owner);
            const u32 top = t.per_band.take_from(rest) * t.band_height.value;
            const u32 band_height = smaller(t.band_height.value, height.quotient(rows + height.value - 1) - top);
            const u32 column = rest / band_height;
            const int offset =
                (top + rest - column * band_height) * height.value + (t.cluster_rows > 1 ? worker.rank * ROWS : 0);
            Tile tile;
            tile.group = warp_broadcast(mine.group, owner);
            tile.batch = groups.kind == COUNTS ? tile.group : 0;
            tile.m0 = warp_broadcast(mine.begin, owner) + offset;
            tile.n0 = (column * t.cluster_columns + (t.cluster_columns > 1 ? worker.rank : 0)) * COLUMNS;
            tile.rows = clamped(rows - offset, ROWS);
            tile.k_begin = 0, tile.k_blocks = t.k_blocks;
            const int zero_after = warp_broadcast(mine.zero_after, owner);
            tile.zero_before = offset == 0 ? mine.zero_before : 0;
            tile.zero_after = tile.rows > 0 && offset + ROWS >= rows ? zero_after : 0;
            visit(tile);
        }
        index -= total;
    }
}
