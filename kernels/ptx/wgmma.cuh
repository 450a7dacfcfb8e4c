// Warpgroup matrix multiplication.
#pragma once
#include "base.cuh"
// Written by the build: wgmma_e4m3<N>(d, a, b, accumulate), since each width spells out its registers.
#include "wgmma_widths.cuh"

// Descriptors count 16-byte units from the start of the block's own shared memory.
constexpr int DESCRIPTOR_UNIT = 16;
DEVICE u32 descriptor_start(u32 address) { return (address & 0x3FFFF) / DESCRIPTOR_UNIT; }
// A K-major tile of 128-byte rows with the 128-byte swizzle, aligned to 1024 bytes.
DEVICE u64 tile_descriptor(u32 start) { return start | u64(1024 / DESCRIPTOR_UNIT) << 32 | 1ull << 62; }

// Keeps the compiler from moving uses of these registers across this point.
template <int N>
DEVICE void pin(float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Starts d = A (64 x 128) * B (N x 128)^T. `a` and `b` come from descriptor_start.
template <int N>
DEVICE void start_block_product(float (&d)[N / 2], u32 a, u32 b) {
    pin(d);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4; ++step)
        wgmma_e4m3<N>(d, tile_descriptor(a + 2 * step), tile_descriptor(b + 2 * step), step);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int N>
DEVICE void finish_block_product(float (&d)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(d);
}
