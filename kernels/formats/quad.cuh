// Loads and stores four neighbouring values of a row, in any floating-point type and strides.
#pragma once
#include "params/view.cuh"
#include "ptx/convert.cuh"
#include "ptx/thread.cuh"

struct QuadPlace {
    int batch, row, column;
    int count;  // columns that exist from here on; none if below 1
};

DEVICE float widen_16bit(ElementType type, u16 bits) { return type == BF16 ? widen_bf16(bits) : widen_fp16(bits); }
DEVICE float4 widen_16bit_quad(ElementType type, uint2 bits) {
    return {widen_16bit(type, bits.x), widen_16bit(type, bits.x >> 16), widen_16bit(type, bits.y),
            widen_16bit(type, bits.y >> 16)};
}
DEVICE u32 pack_16bit(ElementType type, float low, float high) {
    return type == BF16 ? pack_bf16(low, high) : pack_fp16(low, high);
}

DEVICE char* quad_address(const View& view, QuadPlace at) {
    return view.row(at.batch, at.row) + at.column * view.column_stride;
}

DEVICE float load_float(ElementType type, const char* from) {
    return type == FP32 ? *(const float*)from : widen_16bit(type, *(const u16*)from);
}
DEVICE float load_float(const View& view, int row, int column) {
    return load_float(view.dtype, quad_address(view, {0, row, column}));
}

DEVICE float4 load_quad(const View& view, QuadPlace at, bool vector) {
    const char* from = quad_address(view, at);
    if (vector && view.dtype == FP32) return *(const float4*)from;
    if (vector) {
        const ushort4 bits = *(const ushort4*)from;
        return {widen_16bit(view.dtype, bits.x), widen_16bit(view.dtype, bits.y), widen_16bit(view.dtype, bits.z),
                widen_16bit(view.dtype, bits.w)};
    }
    float values[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i, from += view.column_stride)
        if (i < at.count) values[i] = load_float(view.dtype, from);
    return {values[0], values[1], values[2], values[3]};
}

DEVICE void store_float_quad(const View& view, QuadPlace at, bool vector, float4 quad) {
    char* to = quad_address(view, at);
    if (vector) return void(*(float4*)to = quad);
    const float values[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < 4; ++i, to += view.column_stride)
        if (i < at.count) *(float*)to = values[i];
}

DEVICE void store_16bit_quad(const View& view, QuadPlace at, bool vector, float4 quad) {
    char* to = quad_address(view, at);
    const uint2 pairs = {pack_16bit(view.dtype, quad.x, quad.y), pack_16bit(view.dtype, quad.z, quad.w)};
    if (vector) return void(*(uint2*)to = pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i, to += view.column_stride)
        if (i < at.count) *(u16*)to = (i < 2 ? pairs.x : pairs.y) >> i % 2 * 16;
}

DEVICE void store_quad(const View& view, QuadPlace at, bool vector, float4 quad) {
    view.dtype == FP32 ? store_float_quad(view, at, vector, quad) : store_16bit_quad(view, at, vector, quad);
}

DEVICE void store_float(const View& view, int row, int column, float value) {
    store_quad(view, {0, row, column, 1}, false, {value});
}

DEVICE float dot(float4 a, float4 b) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w))); }
DEVICE float4 scaled_plus(float4 quad, float scale, float4 term) {
    return {fmaf(quad.x, scale, term.x), fmaf(quad.y, scale, term.y), fmaf(quad.z, scale, term.z),
            fmaf(quad.w, scale, term.w)};
}
DEVICE void add_quad(float4& sum, float4 term) { sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w; }
