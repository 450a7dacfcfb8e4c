// The schedule of a product grouped by M. Every block walks all the groups and takes each `clusters`-th piece of work,
// so dead rows cost no tile and there is no workspace. The includer supplies warp_sum, and what segments.cuh asks for.
//
// A group's tiles are walked raster group by raster group, down one column and up the next. So any two that follow each
// other have either their weights or their tokens in common, and a pair of blocks can share them however many rows
// there are.
#pragma once
#include "params/product.cuh"
#include "schedule/segments.cuh"
#include "schedule/tile.cuh"

// A tile has up to SLABS slabs of SLAB rows, and takes less time if it has fewer.
template <int SLAB, int SLABS, int COLUMNS>
struct GroupedSchedule {
    const Tiling& t;
    const Groups& groups;
    Worker worker;
    bool is_low = false;  // tiles have a slab less

    u32 index = worker.cluster;  // of the worker's next piece of work, from the first of the segments at hand

    template <class Visit>
    DEVICE void for_each_tile(Visit visit) {
        for (SegmentReader reader{groups, t.m}; !reader.done();) {
            const Segment whole = reader.next();
            const Segment mine = {whole.group, whole.begin, whole.group == Segment::DEAD ? 0 : whole.rows};
            if (SLABS > 1 && groups.kind != ROW_IDS && groups.count <= 32) fit_to_rounds(mine.rows);
            visit_segments(mine, visit);
        }
    }

   private:
    template <class Visit>
    DEVICE void visit_segments(const Segment& mine, Visit visit) {
        const u32 work_end = running_sum(work_of(mine.rows));
        const u32 total = warp_broadcast(work_end, 31);
        for (; index < total && worker.takes_another(); index += worker.clusters) {
            const int owner = lowest_bit(warp_ballot(index < work_end));
            const Segment segment = {warp_broadcast(mine.group, owner), warp_broadcast(mine.begin, owner),
                                     warp_broadcast(mine.rows, owner)};
            visit(tile_of(segment, index + work_of(segment.rows) - warp_broadcast(work_end, owner)));
        }
        index -= total;
    }

    DEVICE bool is_paired() const { return t.sharing_blocks > 1; }
    DEVICE u32 height() const { return SLABS - is_low; }
    static DEVICE u32 slabs_of(u32 rows) { return (rows + SLAB - 1) / SLAB; }
    DEVICE u32 tiles_down(int rows) const {
        constexpr u32 LOW = SLABS > 1 ? SLABS - 1 : 1;
        return is_low ? (slabs_of(rows) + LOW - 1) / LOW : (slabs_of(rows) + SLABS - 1) / SLABS;
    }
    DEVICE u32 work_of(int rows) const { return (tiles_down(rows) * (t.last_column + 1) + is_paired()) >> is_paired(); }

    // With all the sizes in view, the last round can be made short. Lower tiles win if they fill it better, where a
    // tile's loads count as one more slab.
    DEVICE void fit_to_rounds(int rows) {
        const auto rounds = [&](bool low) {
            is_low = low;
            return t.clusters.quotient(warp_sum(work_of(rows)) + worker.clusters - 1);
        };
        const u32 of_low = rounds(true), of_full = rounds(false);
        is_low = of_low * SLABS < of_full * (SLABS + 1);
    }

    DEVICE Tile tile_of(const Segment& segment, u32 work) const {
        const u32 down = tiles_down(segment.rows);
        u32 rest = is_paired() ? 2 * work + worker.rank : work;
        const u32 raster_group = t.per_raster_group.take_from(rest), top = raster_group * t.raster_height.value;
        const u32 raster_height = smaller(t.raster_height.value, down - top);
        const u32 across = rest / raster_height, step = rest - across * raster_height;
        const int row = top + (across % 2 ? raster_height - 1 - step : step);
        // The last tiles give up a slab each, so that none is nearly empty.
        const int lowered = row - larger(down - (down * height() - slabs_of(segment.rows)), 0);
        const int offset = (row * height() - larger(lowered, 0)) * SLAB;
        // Every other raster group starts on the weights that are still in L2. A pair's spare block lies past the last
        // column.
        const u32 column = raster_group % 2 && across <= t.last_column ? t.last_column - across : across;
        const bool turns = step == (worker.rank ? 0 : raster_height - 1);
        Tile tile = {};
        tile.batch = tile.group = segment.group;
        tile.m0 = segment.begin + offset, tile.n0 = column * COLUMNS;
        tile.rows = smaller(segment.rows - offset, (height() - (lowered >= 0)) * SLAB);
        if (is_paired()) tile.share = turns ? TOKENS : WEIGHTS;
        return tile;
    }
};
