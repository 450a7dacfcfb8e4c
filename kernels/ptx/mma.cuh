// Warp matrix multiplication, with FP32 sums: d (16 x 8) += A (16 x K) * B (8 x K)^T.
#pragma once
#include "base.cuh"

#define DEFINE_MMA(name, shape_and_types)                                                                          \
    DEVICE void name(float* d, const u32(&a)[4], u32 b_low, u32 b_high) {                                          \
        asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                       \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));                                \
    }

DEFINE_MMA(mma_fp16, "m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_e4m3, "m16n8k32.row.col.f32.e4m3.e4m3.f32")
DEFINE_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
