// The warp that loads keys and their scales.
#pragma once
#include "indexer/memory.cuh"
#include "indexer/tasks.cuh"

// TMA reads a page that does not exist as zeros, so no page number can fault.
DEVICE Corner key_corner(const Indexer& p, int request, int key) {
    if (!p.pages.base) return {0, key, 0};
    u32 slot = key;
    const int index = p.page_size.take_from(slot);
    return {0, int(slot), key < p.keys ? integer_at(p.pages, request, 0, index) : -1};
}

// A slab comes in BOXES loads, each from one page. Each lane looks one of them up, well before its turn.
template <int BOXES, class KeyRing>
DEVICE void load_slabs(const Indexer& p, const IndexerMaps& maps, const Task& task, KeyRing& ring) {
    constexpr int BOX = SLAB_KEYS / BOXES, AT_ONCE = 32 / BOXES;
    int key = task.first_slab * SLAB_KEYS + lane_index() * BOX;
    Corner upcoming = key_corner(p, task.request, key);
#pragma unroll 1
    for (int left = uniform(task.slabs); left > 0; left -= AT_ONCE) {
        const Corner mine = upcoming;
        if (left > AT_ONCE) upcoming = key_corner(p, task.request, key += 32 * BOX);
#pragma unroll 1
        for (int slab = 0; slab < smaller(left, AT_ONCE); ++slab, ring.advance(1)) {
            int slots[BOXES], pages[BOXES];
#pragma unroll
            for (int i = 0; i < BOXES; ++i)
                slots[i] = warp_broadcast(mine.row, BOXES * slab + i),
                pages[i] = warp_broadcast(mine.batch, BOXES * slab + i);
            ring.wait_until_empty();
            if (elect_one()) {
                barrier_arrive_expecting(ring.full(), SLAB_KEYS * (p.head_bytes + sizeof(float)));
#pragma unroll
                for (int i = 0; i < BOXES; ++i) {
                    tma_load(ring.keys() + i * BOX * p.head_bytes, maps.keys, {0, slots[i], pages[i]}, ring.full(),
                             p.key_policy);
                    tma_load(ring.scales() + i * 128, maps.scales, {slots[i], 0, pages[i]}, ring.full(), p.key_policy);
                }
            }
            __syncwarp();
        }
    }
}

template <class Shape>
DEVICE void load_keys(const Indexer& p, const IndexerMaps& maps) {
    typename Shape::KeyRing ring{0};
    for_each_task(p, blockIdx.x, gridDim.x, [&](const Task& task) {
        (p.box_keys == 64   ? load_slabs<1>(p, maps, task, ring)
         : p.box_keys == 32 ? load_slabs<2>(p, maps, task, ring)
                            : load_slabs<4>(p, maps, task, ring));
        return true;
    });
}

// The first load comes after a chain of reads: schedule, lengths, page table. So while the prior kernel may still run,
// a warp follows that chain once and pulls all it meets into L2. If that kernel then writes any of it, only time is
// lost.
template <class Shape>
DEVICE void rehearse_first_task(const Indexer& p, const IndexerMaps& maps) {
    for_each_task(p, blockIdx.x, gridDim.x, [&](const Task& task) {
        const int key = lane_index() * p.box_keys;
        const Corner corner = key_corner(p, task.request, task.first_slab * SLAB_KEYS + key);
        if (key < smaller(task.slabs, p.early_slabs) * SLAB_KEYS)
            tma_prefetch(maps.keys, corner), tma_prefetch(maps.scales, {corner.row, 0, corner.batch});
        __syncwarp();
        for (int i = lane_index(); i < Shape::COLUMNS; i += 32) {
            const int row = task.first_row + i / Shape::HEADS, head = i % Shape::HEADS;
            if (row >= p.rows || head >= p.heads) continue;
            prefetch_to_l2(p.queries.row(task.request, row) + head * p.queries.column_stride);
            prefetch_to_l2(p.weights.row(task.request, row) + head * p.weights.column_stride);
        }
        return false;
    });
}
