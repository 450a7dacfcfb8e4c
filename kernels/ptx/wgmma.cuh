// Warpgroup matrix multiplication.
#pragma once
#include "base.cuh"
// Written by the build, since each width spells out its registers: Wgmma<N>::e4m3, bf16 and fp16, and the first
// two with `_from_registers`.
#include "wgmma_widths.cuh"

// Descriptors count 16-byte units from the start of the block's own shared memory.
constexpr int DESCRIPTOR_UNIT = 16;
// What a row of a stage adds to a descriptor.
constexpr int ROW_UNITS = BLOCK_K / DESCRIPTOR_UNIT;
DEVICE u32 descriptor_start(u32 address) { return (address & 0x3FFFF) / DESCRIPTOR_UNIT; }
// A K-major tile whose rows of 128, 64 or 32 bytes are swizzled by as many, and which is aligned to eight of them.
DEVICE u64 tile_descriptor(u32 start, int row_bytes = 128) {
    return start | u64(8 * row_bytes / DESCRIPTOR_UNIT) << 32 |
           u64(row_bytes == 128  ? 1
               : row_bytes == 64 ? 2
                                 : 3)
               << 62;
}
// A transposed tile of 16-bit values: chunks of 64 x 64, in which each k has 128 swizzled bytes.
DEVICE u64 transposed_descriptor(u32 start) { return tile_descriptor(start + (64 * 128 / DESCRIPTOR_UNIT << 16)); }

// Keeps the compiler from moving uses of these registers across this point.
template <int COUNT>
DEVICE void pin(float* values) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
template <int COUNT>
DEVICE void pin(u32* words) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

DEVICE void open_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts d = A (64 x K) * B (N x K)^T in E4M3. `a` and `b` come from descriptor_start.
template <int N, int K, int ROW_BYTES = 128>
DEVICE void start_e4m3_product(float* d, u32 a, u32 b) {
    pin<N / 2>(d);
    open_product();
#pragma unroll
    for (int step = 0; step < K / 32; ++step)
        Wgmma<N>::e4m3(d, tile_descriptor(a + 2 * step, ROW_BYTES), tile_descriptor(b + 2 * step, ROW_BYTES), step);
    commit_product();
}

// The same with four registers of A for each 32 of K. They must keep their values until the product has ended.
template <int N, int K>
DEVICE void start_e4m3_product(float* d, u32 (&a)[K / 8], u32 b) {
    pin<N / 2>(d), pin<K / 8>(a);
    open_product();
#pragma unroll
    for (int step = 0; step < K / 32; ++step)
        Wgmma<N>::e4m3_from_registers(d, a + 4 * step, tile_descriptor(b + 2 * step), step);
    commit_product();
}

// The same for K = 64 in 16 bits, and it may add to d.
template <int N, bool IS_FP16, bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void start_16bit_product(float* d, u32 a, u32 b, bool accumulate) {
    open_product();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        const u64 left = A_TRANSPOSED ? transposed_descriptor(a + 128 * step) : tile_descriptor(a + 2 * step);
        const u64 right = B_TRANSPOSED ? transposed_descriptor(b + 128 * step) : tile_descriptor(b + 2 * step);
        if constexpr (IS_FP16)
            Wgmma<N>::template fp16<A_TRANSPOSED, B_TRANSPOSED>(d, left, right, accumulate || step);
        else
            Wgmma<N>::template bf16<A_TRANSPOSED, B_TRANSPOSED>(d, left, right, accumulate || step);
    }
    commit_product();
}

// Adds to d, in BF16, with four registers of A for each 16 of K = 64.
template <int N>
DEVICE void start_bf16_product(float* d, u32 (&a)[16], u32 b, bool accumulate = true) {
    open_product();
#pragma unroll
    for (int step = 0; step < 4; ++step)
        Wgmma<N>::bf16_from_registers(d, a + 4 * step, tile_descriptor(b + 2 * step), accumulate || step);
    commit_product();
}

DEVICE void finish_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

template <int N>
DEVICE void finish_product(float* d) {
    finish_products();
    pin<N / 2>(d);
}
