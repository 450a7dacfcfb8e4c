// Reads the layout of a grouped product, whose rows may be those of K. A whole warp does it, after the prior kernel has
// ended.
//
// Whatever the layout holds, segments stay inside the tensors and do not overlap. src/cpu/segments.rs does the same.
// The includer supplies lane_index, warp_ballot, warp_broadcast, warp_shift_up, lowest_bit, highest_bit and warm_cache.
#pragma once
#include "formats/indices.cuh"
#include "params/groups.cuh"
#include "schedule/running_sum.cuh"

// Rows of one group. With ids, it can also be all the dead rows between two live ones.
struct Segment {
    static constexpr int DEAD = -1;
    int group, begin, rows;
};

struct alignas(16) FourIds {
    int ids[4];
};

DEVICE int align_down(const Groups& groups, int row) { return groups.alignment.quotient(row) * groups.alignment.value; }
DEVICE int align_up(const Groups& groups, int row, int m) {
    return smaller(align_down(groups, row + (groups.alignment.value - 1)), m);
}

// Every block reads the whole layout, so each lane takes a segment of its own.
struct SegmentReader {
    static constexpr int WINDOW = 32 * 32, PER_SECTOR = 8;
    const Groups& groups;
    const int m;
    int position = 0;  // of the next window: a row for ids, else a group
    int covered = 0;   // rows before this one belong to the segments of earlier windows
    int warmed = 0;
    u32 run_ends = 0;  // of the lane's 32 rows, those that are the last of a run and still to be handed out
    int run_begin = 0;

    DEVICE bool done() const { return position >= length() && !warp_ballot(run_ends != 0); }
    DEVICE Segment next() {
        return groups.listed ? next_listed() : groups.kind == ROW_IDS ? next_runs() : next_ranges();
    }

    // Lane i gets the range of group position + i.
    DEVICE Segment next_ranges() {
        const int lane = lane_index(), group = position + lane, first = groups.kind == OFFSETS;
        if (groups.count > 32) warm_ahead();
        if (first && position == 0) covered = clamped(at(0), m);
        int value = group < groups.count ? clamped(at(group + first), m) : 0;
        position += 32;
        if (groups.kind == COUNTS) return {group, 0, value};
        if (groups.kind == SIZES) value = running_sum(value + (lane == 0 ? smaller(covered, m - value) : 0), m);

        int furthest = larger(value, covered);
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
            furthest = larger(furthest, warp_shift_up(furthest, distance));
        const int before = warp_shift_up(furthest, 1), begin = align_up(groups, lane == 0 ? covered : before, m);
        covered = warp_broadcast(furthest, 31);
        return {group, begin, larger(value - begin, 0)};
    }

   private:
    DEVICE int length() const { return groups.listed ? groups.listed : groups.kind == ROW_IDS ? m : groups.count; }
    DEVICE const char* address(int index) const { return groups.layout + index * groups.stride; }
    DEVICE int at(int index) const { return load_index(groups.is_long, address(index)); }
    // All dead ids are alike.
    DEVICE u32 kind_of(int id) const { return u32(id) < u32(groups.count) ? id : groups.count; }

    DEVICE Segment next_listed() {
        const int lane = lane_index();
        position += 32;
        if (lane >= groups.listed) return {};
        if (groups.listing == SEGMENTS) {
            const FourIds words = ((const FourIds*)groups.layout)[lane];  // from our own routing, and so in range
            return {words.ids[0], words.ids[1], words.ids[2]};
        }
        const u32 id = at(lane);
        return id < u32(groups.count) ? Segment{int(id), lane, 1} : Segment{};
    }

    // A lane gets the next run of equal ids that ends among its rows.
    DEVICE Segment next_runs() {
#pragma unroll 1
        while (!warp_ballot(run_ends != 0)) open_window();
        const int begin = run_begin;
        if (run_ends) run_begin = position - WINDOW + 32 * lane_index() + lowest_bit(run_ends) + 1;
        run_ends &= run_ends - 1;
        const int id = at(smaller(begin, m - 1));
        return {u32(id) < u32(groups.count) ? id : Segment::DEAD, begin, run_begin - begin};
    }

    DEVICE void open_window() {
        warm_ahead();
        const int first = position + 32 * lane_index(), to_last = m - 1 - first;
        run_ends = changes_after(first);
        if (to_last < 32) run_ends = to_last < 0 ? 0 : (run_ends & ((1u << to_last) - 1)) | 1u << to_last;
        const int end = first + highest_bit(run_ends | 1) + 1;
        const u32 lanes = warp_ballot(run_ends != 0), earlier = lanes & ((1u << lane_index()) - 1);
        const int end_before = warp_broadcast(end, highest_bit(earlier | 1));
        const int last_end = warp_broadcast(end, highest_bit(lanes | 1));
        run_begin = earlier ? end_before : covered;
        covered = lanes ? last_end : covered;
        position += WINDOW;
    }

    // Bit i is set if row first + i differs from the next. From the last row on, the bits mean nothing.
    DEVICE u32 changes_after(int first) const {
        u32 bits = 0, later = kind_of(at(smaller(first + 32, m - 1)));
        const auto prepend = [&](int id) { bits = 2 * bits + (kind_of(id) != later), later = kind_of(id); };
        if (groups.stride == sizeof(int) && u64(groups.layout) % sizeof(FourIds) == 0 && m % 4 == 0) {
            // Each round of loads waits behind the SM's other ones, so a kernel that is for groups makes fewer.
#pragma unroll(VARIANT == GROUPED ? 4 : 2)
            for (int i = 28; i >= 0; i -= 4) {
                const FourIds four = *(const FourIds*)((const int*)groups.layout + smaller(first + i, m - 4));
                prepend(four.ids[3]), prepend(four.ids[2]), prepend(four.ids[1]), prepend(four.ids[0]);
            }
        } else {
#pragma unroll 2
            for (int i = 31; i >= 0; --i) prepend(at(smaller(first + i, m - 1)));
        }
        return bits;
    }

    // The reads follow one another, so they had better hit L1.
    DEVICE void warm_ahead() {
#pragma unroll 1
        for (; warmed < smaller(position + 2 * WINDOW, length()); warmed += 32 * PER_SECTOR)
            warm_cache(address(smaller(warmed + lane_index() * PER_SECTOR, length() - 1)));
    }
};
