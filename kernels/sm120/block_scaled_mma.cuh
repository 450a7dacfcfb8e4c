// The one instruction that only sm_120 has, and its emulation, with which Hopper runs all the rest of these kernels.
#pragma once
#include "formats/scales.cuh"
#include "ptx/mma.cuh"
#include "ptx/thread.cuh"
#include "sm120/scale_lanes.cuh"

constexpr u32 UE8M0_ONE = 127;

// d (16 x 8) += A (16 x 32) * B (8 x 32)^T in E4M3, with a UE8M0 scale for each row of either.
DEVICE void mma_block_scaled(float* d, const u32 (&a)[4], u32 b_low, u32 b_high, u32 a_scale, u32 b_scale) {
#if __CUDA_ARCH__ >= 1200
    asm("mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e4m3.e4m3.f32.ue8m0"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {0, 0}, {%11}, {0, 0};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high), "r"(a_scale), "r"(b_scale));
#else
    float product[4] = {};
    mma_e4m3(product, a, b_low, b_high);
    const int row = lane_index() / 4, column = lane_index() % 4 * 2;
    const float of_a = widen_short_scale(UE8M0, a_scale & 255), of_b = widen_short_scale(UE8M0, b_scale & 255);
#pragma unroll
    for (int i = 0; i < 4; ++i)
        d[i] = fmaf(product[i],
                    __shfl_sync(ALL_LANES, of_a, lane_of_row_scale(row + i / 2 * 8)) *
                        __shfl_sync(ALL_LANES, of_b, lane_of_column_scale(column + i % 2)),
                    d[i]);
#endif
}
