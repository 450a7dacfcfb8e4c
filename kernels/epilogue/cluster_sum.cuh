// Split K without workspace. Fragments are dealt round the cluster; each block pushes its share of a fragment into
// the owner's mailbox, and the owner adds the shares in rank order, so the bits are the same every run.
#pragma once
#include "epilogue/quad.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"

template <int WARPS, int FRAGMENTS_PER_WARP>
struct ClusterSum {
    static constexpr int FRAGMENTS = WARPS * FRAGMENTS_PER_WARP, FRAGMENT_BYTES = 32 * sizeof(float4);
    u32 mailbox, barrier;
    int splits, rank;

    DEVICE int expected_bytes() const { return (FRAGMENTS - rank + splits - 1) / splits * splits * FRAGMENT_BYTES; }

    // The mailbox is used once, so a split launch has one tile for each cluster.
    DEVICE void exchange(int warp, const float* sum) const {
        const u32 reciprocal = 65536 / splits + 1;
        cluster_wait();
#pragma unroll
        for (int i = 0; i < FRAGMENTS_PER_WARP; ++i) {
            const u32 fragment = i * WARPS + warp, first = (fragment * reciprocal >> 16) * splits;
            send_to_peer(in_peer(slot(first + rank), fragment - first), sum + 4 * i, in_peer(barrier, fragment - first));
        }
        barrier_wait_for_peers(barrier, 0);
    }

    // Without a split, each thread gets its own values back, which lets `drain` be a loop and not unrolled code.
    DEVICE void keep(int warp, const float* sum) const {
#pragma unroll
        for (int i = 0; i < FRAGMENTS_PER_WARP; ++i) store_shared4(slot(i * WARPS + warp), sum + 4 * i);
    }

    // Calls finish(source warp, index among its fragments, total) for this warp's part of the block's fragments.
    template <class Finish>
    DEVICE void drain(int warp, Finish finish) const {
#pragma unroll 1
        for (int first = warp * splits; first + rank < FRAGMENTS; first += WARPS * splits) {
            float4 total = load_shared4(slot(first));
#pragma unroll 1
            for (int source = 1; source < splits; ++source) add_quad(total, load_shared4(slot(first + source)));
            finish((first + rank) % WARPS, (first + rank) / WARPS, total);
        }
    }

    DEVICE u32 slot(int index) const { return mailbox + index * FRAGMENT_BYTES + lane_index() * sizeof(float4); }
};
