// Split K without workspace. Fragments are dealt round the cluster; each block pushes its share of a fragment into
// the owner's mailbox, and the owner adds the shares in rank order, so the bits are the same every run.
#pragma once
#include "formats/quad.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"

template <int WARPS, int FRAGMENTS_PER_WARP>
struct ClusterSum {
    static constexpr int FRAGMENTS = WARPS * FRAGMENTS_PER_WARP, FRAGMENT_BYTES = 32 * sizeof(float4);
    u32 mailbox, barrier;
    int splits, rank;
    u32 reciprocal;  // of `splits`, in 16 fractional bits

    // The mailbox is full after the other blocks' bytes, and this block's warps.
    DEVICE void init_barrier() const {
        const u32 owned = (FRAGMENTS - rank + splits - 1) * reciprocal >> 16;
        barrier_init(barrier, 1 + WARPS);
        barrier_arrive_expecting(barrier, owned * (splits - 1) * FRAGMENT_BYTES);
    }

    // Every block's mailbox must be ready. It is used once, so a split launch has one tile for each cluster.
    DEVICE void exchange(int warp, const float* sum) const {
#pragma unroll
        for (int i = 0; i < FRAGMENTS_PER_WARP; ++i) {
            const u32 fragment = i * WARPS + warp, first = round_down(fragment);
            const u32 owner = fragment - first;
            // The way between SMs is narrow, even to a block's own.
            if (owner != rank) send_to_peer(in_peer(slot(first + rank), owner), sum + 4 * i, in_peer(barrier, owner));
            store_shared4_if(owner == rank, slot(fragment), sum + 4 * i);
        }
        arrive_for_warp(barrier);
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
            float4 total = {};
#pragma unroll 1
            for (int source = 0; source < splits; source += 4) {
                float4 shares[4] = {};
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    if (source + i < splits) shares[i] = load_shared4(slot(first + source + i));
#pragma unroll
                for (int i = 0; i < 4; ++i) add_quad(total, shares[i]);
            }
            finish((first + rank) % WARPS, (first + rank) / WARPS, total);
        }
    }

    DEVICE u32 round_down(u32 fragment) const { return (fragment * reciprocal >> 16) * splits; }
    DEVICE u32 slot(int index) const { return mailbox + index * FRAGMENT_BYTES + lane_index() * sizeof(float4); }
};
