// Where a thread stands, and ordering between warps, blocks and kernels.
#pragma once
#include "base.cuh"

constexpr u32 ALL_LANES = ~0u;

DEVICE int lane_index() { return threadIdx.x % 32; }
// For a rare path: what is worked out from this stays there, and holds no register in the main loop.
DEVICE int rematerialized_lane() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane & 31;
}
// The same for what is worked out from a kernel's parameters.
template <class Parameters>
DEVICE const Parameters& rematerialized(const Parameters& params) {
    u64 zero;
    asm volatile("mov.u64 %0, 0;" : "=l"(zero));
    return *(const Parameters*)((const char*)&params + zero);
}
// The opposite: ptxas must hold this in a register, and cannot work it out again in the main loop.
DEVICE u32 kept(u32 value) { return __shfl_xor_sync(ALL_LANES, value, 0); }
DEVICE const char* kept(const char* address) { return (const char*)__shfl_xor_sync(ALL_LANES, u64(address), 0); }
// Lets ptxas prove that a branch on the value is uniform, without which it serialises every wgmma.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp_index() {
    const int warp = uniform(threadIdx.x / 32);
    __builtin_assume(warp >= 0);  // which spares signed divisions
    return warp;
}
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
    return elected;
}

// Unlike __syncthreads, warps may reach it at different places in the code.
DEVICE void block_sync() {
    __syncwarp();
    asm volatile("barrier.sync 0;" ::: "memory");
}

// For some of a block's warps. Barrier 0 is the block's.
DEVICE void sync_warps(int barrier, int warps) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

// On a card without clusters, each block counts as one.
DEVICE int cluster_rank() {
    int rank = 0;
    if constexpr (SINCE_HOPPER) asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}
DEVICE int cluster_index() {
    int index = blockIdx.x;
    if constexpr (SINCE_HOPPER) asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}
DEVICE int cluster_count() {
    int count = gridDim.x;
    if constexpr (SINCE_HOPPER) asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
    return count;
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }
// Each block then sees what the others wrote.
DEVICE void cluster_sync() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// A kernel without this instruction is never launched early.
DEVICE void wait_for_prior_kernel() {
    if constexpr (SINCE_HOPPER) asm volatile("griddepcontrol.wait;" ::: "memory");
}
// Those of kernels that have ended, without a wait for the one that has not.
DEVICE void see_earlier_writes() {
    if constexpr (SINCE_HOPPER) asm volatile("fence.acquire.gpu;" ::: "memory");
}
DEVICE void let_next_kernel_start() {
    if constexpr (SINCE_HOPPER) asm volatile("griddepcontrol.launch_dependents;");
}

template <int REGISTERS>
DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
DEVICE void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
