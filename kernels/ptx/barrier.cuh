// mbarrier, by shared address.
#pragma once
#include "ptx/thread.cuh"

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void barrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void arrive_for_warp(u32 barrier) {
    __syncwarp();
    if (lane_index() == 0) barrier_arrive(barrier);
}
// `barrier` comes from in_peer.
DEVICE void barrier_arrive_in_cluster(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Is one of the expected arrivals, once this thread's asynchronous copies have landed.
DEVICE void barrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
// Sleeps until the phase ends. At the power limit, a warp that spins costs the others clock rate.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{.reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 10000000; @!p bra W;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
}
// For data that other blocks wrote.
DEVICE void barrier_wait_for_peers(u32 barrier, u32 parity) {
    asm volatile(
        "{.reg .pred p; W: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra W;}" ::"r"(
            barrier),
        "r"(parity)
        : "memory");
}
