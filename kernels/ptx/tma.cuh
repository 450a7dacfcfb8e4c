// The tensor memory accelerator. Every map has three axes: column, row, batch. A policy is the upper word of an L2
// cache hint.
#pragma once
#include "base.cuh"

struct alignas(64) TensorMap {
    u64 opaque[16];
};

struct Corner {
    int column, row, batch;
};

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
// For a map in global memory. Whoever uses it afterwards calls acquire_map first.
DEVICE void redirect_map(TensorMap& map, const char* base, u32 columns, u64 row_stride) {
    asm volatile(
        "tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;"
        "tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 0, %2;"
        "tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %3;"
        "fence.proxy.tensormap::generic.release.gpu;" ::"l"(&map),
        "l"(base), "r"(columns), "l"(row_stride)
        : "memory");
}
DEVICE void acquire_map(const TensorMap& map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}
DEVICE void tma_prefetch(const TensorMap& map, Corner at) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.column),
                 "r"(at.row), "r"(at.batch));
}
// For sm_120, a destination in the cluster's window would be a call into the driver's code.
#if __CUDA_ARCH__ >= 1200
#define OWN_SHARED_MEMORY "shared::cta"
#else
#define OWN_SHARED_MEMORY "shared::cluster"
#endif
DEVICE void tma_load(u32 to, const TensorMap& map, Corner at, u32 barrier, u32 policy) {
    asm volatile("cp.async.bulk.tensor.3d." OWN_SHARED_MEMORY
                 ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(barrier), "l"(u64(policy) << 32)
                 : "memory");
}
// Data and signal land at the same offsets in both blocks of a cluster of two.
DEVICE void tma_load_for_pair(u32 to, const TensorMap& map, Corner at, u32 barrier, u32 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
        "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(barrier), "h"(u16(3)), "l"(u64(policy) << 32)
        : "memory");
}
DEVICE void tma_store(const TensorMap& map, Corner at, u32 from, u32 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::"l"(
            &map),
        "r"(at.column), "r"(at.row), "r"(at.batch), "r"(from), "l"(u64(policy) << 32)
        : "memory");
}
DEVICE void tma_add(const TensorMap& map, Corner at, u32 from, u32 policy) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group.L2::cache_hint"
        " [%0, {%1, %2, %3}], [%4], %5;" ::"l"(&map),
        "r"(at.column), "r"(at.row), "r"(at.batch), "r"(from), "l"(u64(policy) << 32)
        : "memory");
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Frees the shared memory that this thread's stores read. The data may not have reached global memory yet.
template <int STILL_READING>
DEVICE void tma_store_wait_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_READING) : "memory");
}
DEVICE void tma_store_wait_written() {
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
}
// Orders this thread's ordinary reads and writes of shared memory before TMA's and wgmma's. A barrier alone does not.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
