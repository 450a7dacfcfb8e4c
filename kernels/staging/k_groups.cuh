// Finds the scales of each E4M3 group along K, and its place in a restaged operand. A whole warp does it, and may only
// move forward. src/cpu/k_runs.rs finds the same scales.
#pragma once
#include "params/groups.cuh"
#include "ptx/warm.cuh"
#include "ptx/warp.cuh"
#include "schedule/segments.cuh"

DEVICE u32 unread_shared_word() {
    __shared__ u32 word;
    return shared_address(&word);
}

struct KGroup {
    int begin, size;          // in elements
    int lead;                 // the elements of its first block that come before it
    int first_scale, blocks;  // in columns of scales
    int place;                // its first block in workspace. On the grid, neighbours share a scale but not a block.
    int lacks_scales;         // it then has one block, of NaN
};

struct KGroupCursor {
    const KGroups& params;
    const ScaleLayout layout = params.scale_layout == EITHER && run_out_by_groups() ? ON_GRID : params.scale_layout;
    SegmentReader reader{params.groups, params.k};
    KGroup mine = {};
    int scales_taken = 0;

    DEVICE KGroup of_group(int group) {
#pragma unroll 1
        while (reader.position <= group) advance();
        return of_lane(group % 32);
    }

    // The first group that ends after this block of workspace. Past the last, it has no blocks.
    DEVICE KGroup from_block(int block) {
        u32 lanes;
#pragma unroll 1
        while (!(lanes = warp_ballot(mine.blocks > 0 && block < mine.place + mine.blocks)) &&
               reader.position < params.groups.count)
            advance();
        return lanes ? of_lane(lowest_bit(lanes)) : KGroup{};
    }

   private:
    static DEVICE int blocks_of(int elements) { return (elements + BLOCK_K - 1) / BLOCK_K; }

    DEVICE bool run_out_by_groups() const {
        int needed = 0;
#pragma unroll 1
        for (SegmentReader all{params.groups, params.k}; all.position < params.groups.count;)
            needed += blocks_of(all.next_ranges().rows);
        return warp_sum(needed) > params.scale_columns;
    }

    DEVICE void advance() {
        const Segment range = reader.next_ranges();
        const int own_blocks = blocks_of(range.rows), end = scales_taken + running_sum(own_blocks);
        scales_taken = warp_broadcast(end, 31);
        mine = {range.begin, range.rows, 0, end - own_blocks, own_blocks};
        if (layout == ON_GRID) {
            mine.lead = range.begin % BLOCK_K, mine.first_scale = range.begin / BLOCK_K;
            mine.blocks = range.rows ? blocks_of(mine.lead + range.rows) : 0;
        } else if (range.rows) {
            const bool is_ambiguous = layout == EITHER && range.begin != mine.first_scale * BLOCK_K;
            mine.lacks_scales = end > params.scale_columns || is_ambiguous;
            if (mine.lacks_scales) mine.blocks = 1;
        }
        mine.first_scale = smaller(mine.first_scale, larger(params.scale_columns - 1, 0));
        mine.place = mine.first_scale + range.group;
    }

    DEVICE KGroup of_lane(int lane) const {
        const auto of = [&](int field) { return warp_broadcast(field, lane); };
        return {of(mine.begin),  of(mine.size),  of(mine.lead),        of(mine.first_scale),
                of(mine.blocks), of(mine.place), of(mine.lacks_scales)};
    }
};
