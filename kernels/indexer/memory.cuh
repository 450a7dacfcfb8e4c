// The shared memory of the logits kernel: a ring of slabs of keys, and two slots of queries for each warpgroup.
#pragma once
#include "params/indexer.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"
#include "ptx/tma.cuh"

struct IndexerMaps {
    TensorMap keys, scales;
};

// A warpgroup multiplies COLUMNS / HEADS queries at once. With 64 columns it is bound by memory, and the block is kept
// to half an SM so that the next kernel can set up beside it.
//
// With MX formats, heads have 128 values and are multiplied in BF16, which takes more memory and more registers.
template <int COLUMNS_, int HEADS_, bool MX_>
struct IndexerShape {
    static constexpr int COLUMNS = COLUMNS_, HEADS = HEADS_, QUERIES = COLUMNS / HEADS;
    static constexpr bool MX = MX_;
    static constexpr int WARPGROUPS = (COLUMNS > 64) != MX ? 3 : 2, CONSUMER_WARPS = 4 * WARPGROUPS;
    static constexpr int STAGES = 4 * WARPGROUPS, SLOTS = 2 * WARPGROUPS;
    static constexpr int SLAB_BYTES = SLAB_KEYS * 128, QUERY_BYTES = COLUMNS * (MX ? 256 : 128);
    // TMA starts each box of scales at a multiple of 128 bytes, and the smallest has 16 of them.
    static constexpr int SCALE_BYTES = SLAB_KEYS / 16 * 128;
    // A slot's notes: the task, each query's window and row of logits, and a weight for each column.
    static constexpr int NOTE_WINDOWS = 16, NOTE_WEIGHTS = NOTE_WINDOWS + 8 * 16, NOTE_BYTES = NOTE_WEIGHTS + 128 * 4;
    static constexpr int FIRST_QUERY = STAGES * SLAB_BYTES, SCALES = FIRST_QUERY + SLOTS * QUERY_BYTES;
    static constexpr int NOTES = SCALES + STAGES * SCALE_BYTES, BARRIERS = NOTES + SLOTS * NOTE_BYTES;
    static constexpr int BYTES = BARRIERS + 16 * (STAGES + SLOTS);

    // A place in a ring of COUNT buffers, whose pairs of barriers start with number FIRST.
    template <int FIRST, int COUNT>
    struct Ring {
        int index;
        u32 parity = 0;
        const u32 base = uniform(shared_base());  // or each use reads a slow special register

        DEVICE u32 full() const { return base + BARRIERS + 16 * (FIRST + index); }
        DEVICE u32 empty() const { return full() + 8; }
        DEVICE void wait_until_full() const { barrier_wait(full(), parity); }
        DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
        DEVICE void advance(int step) {
            if ((index += step) >= COUNT) index -= COUNT, parity ^= 1;
        }
    };

    struct KeyRing : Ring<0, STAGES> {
        DEVICE u32 keys() const { return this->base + this->index * SLAB_BYTES; }
        DEVICE u32 scales() const { return this->base + SCALES + this->index * SCALE_BYTES; }
    };

    struct QuerySlot : Ring<STAGES, SLOTS> {
        DEVICE u32 queries() const { return this->base + FIRST_QUERY + this->index * QUERY_BYTES; }
        DEVICE u32 notes() const { return this->base + NOTES + this->index * NOTE_BYTES; }
    };
};
