// The keys of a sparse query: blocks from a list, side by side in its columns.
#pragma once
#include "indexer/tasks.cuh"

struct KeyList {
    const PortableIndexer& p;
    const int request, row;
    const int start =
        p.blocks.base && row < p.indexer.rows && p.indexer.starts.base ? integer_at(p.indexer.starts, request, row) : 0;
    const int end = p.blocks.base && row < p.indexer.rows ? integer_at(p.indexer.ends, request, row) : 0;
    const int mask = (1 << p.block_shift) - 1;

    // Those of the entries that count.
    DEVICE int columns() const {
        const i64 entries = (i64(end) - start + mask) >> p.block_shift;
        return smaller(clamped(saturated(entries), p.listed) << p.block_shift, p.indexer.width);
    }

    // Negative if the query does not see it. The column is one of those.
    DEVICE int key(int column) const {
        const i64 block = integer_at(p.blocks, request, row, column >> p.block_shift);
        const int found = saturated(block * (mask + 1) + (column & mask) + (p.blocks_follow_start ? start & mask : 0));
        return found >= start && found < smaller(end, p.indexer.keys) ? found : -1;
    }
};
