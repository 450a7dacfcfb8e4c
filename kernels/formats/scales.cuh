// Reads scales in the format and strides that the caller keeps them in.
#pragma once
#include "params/view.cuh"
#include "ptx/convert.cuh"
#include "ptx/memory.cuh"

__device__ const float UNIT_SCALE = 1;

// The row of scales that serves a row of data. Scales that are left to the epilogue are absent here, with strides of 0.
DEVICE const char* scale_row(const View& scales, int batch, int data_row) {
    return SPECIALIZED || scales.base ? scales.row(batch, data_row >> scales.row_shift) : (const char*)&UNIT_SCALE;
}

DEVICE i64 scale_offset(const View& scales, int k_block) {
    return scales.dtype == UE8M0X4 ? (k_block >> 2) * scales.column_stride + (k_block & 3)
                                   : k_block * scales.column_stride;
}

// From this block's scale to the next one's.
DEVICE i64 scale_step(const View& scales, int k_block) {
    return scales.dtype != UE8M0X4 ? scales.column_stride : (k_block & 3) == 3 ? scales.column_stride - 3 : 1;
}

DEVICE bool has_16_bits(ElementType type) { return type == BF16 || type == FP16; }

// For the types shorter than FP32. Loading is apart from widening so that several loads can be in flight.
DEVICE u32 load_short_scale_if(bool wanted, ElementType type, const char* at) {
    return load_half_or_byte(wanted && has_16_bits(type), wanted && !has_16_bits(type), at);
}

// UE8M0 code 0 is 2^-127, which FP32 holds as a subnormal, and code 255 is NaN.
DEVICE float widen_short_scale(ElementType type, u32 bits) {
    if (type == FP16) return widen_fp16(bits);
    return type == BF16 ? widen_bf16(bits) : __uint_as_float(bits << 23 | (bits == 0 || bits == 255 ? 1 << 22 : 0));
}

// The same two steps for any type.
DEVICE u32 load_scale_bits(ElementType type, const char* from) {
    return type == FP32 ? load_and_fetch_ahead<4>(from).x : load_short_scale_if(true, type, from);
}
DEVICE float widen_scale(ElementType type, u32 bits) {
    return type == FP32 ? __uint_as_float(bits) : widen_short_scale(type, bits);
}

DEVICE float load_scale(const View& scales, int batch, int data_row, int k_block) {
    const char* at = scale_row(scales, batch, data_row) + scale_offset(scales, k_block);
    if (scales.dtype == FP32) return *(const float*)at;
    return widen_short_scale(scales.dtype, load_short_scale_if(true, scales.dtype, at));
}
