// The quick quantiser, for aligned rows with a scale for each 16, 32, ... or 512 values. It reads each value once:
// a thread holds 16, and the threads of a block find their largest by shuffles.
#pragma once
#include "epilogue/quad.cuh"
#include "quantize/formats.cuh"

// `work` counts runs, and `per_row` has a whole number of blocks.
template <ElementType TYPE>
struct Run {
    static constexpr int LENGTH = 16, WORDS = TYPE == FP32 ? 16 : 8;
    u32 batch, row, column;
    bool live;
    u32 words[WORDS] = {};

    DEVICE void load(const Cast& cast, u32 index) {
        live = index < cast.work;
        row = cast.per_row.take_from(index), batch = cast.per_batch.take_from(row), column = LENGTH * index;
        live = live && column < cast.columns;
        const uint4* from = (const uint4*)cast.values.row(batch, row) + index * (WORDS / 4);
#pragma unroll
        for (int i = 0; i < WORDS; i += 4)
            if (live) {
                const uint4 quad = from[i / 4];
                words[i] = quad.x, words[i + 1] = quad.y, words[i + 2] = quad.z, words[i + 3] = quad.w;
            }
    }

    DEVICE float value(int i) const {
        if constexpr (TYPE == FP32) return __uint_as_float(words[i]);
        if constexpr (TYPE == BF16) return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
        return widen_fp16(words[i / 2] >> i % 2 * 16);
    }

    // 16-bit values are compared two at a time.
    DEVICE u32 largest_bits() const {
        u32 most = 0;
#pragma unroll
        for (const u32 word : words)
            most = TYPE == FP32 ? max(most, word & 0x7FFFFFFF) : larger_halves(most, word & 0x7FFF7FFF);
        return TYPE == FP32 ? most : magnitude_bits(widen_half(TYPE, max(most >> 16, most & 0xFFFF)));
    }

    DEVICE u32 four_e4m3(int i, float inverse) const {
        const auto pair = [&](int at) { return u32(pack_e4m3(value(at) * inverse, value(at + 1) * inverse)); };
        return pair(i) | pair(i + 2) << 16;
    }

    DEVICE u32 eight_e2m1(int first, float inverse) const {
        u32 codes = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) codes |= e2m1_code(value(first + i) * inverse) << 4 * i;
        return codes;
    }

    DEVICE void quantize(const Cast& cast) const {
        u32 largest = largest_bits();
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            const u32 other = __shfl_xor_sync(ALL_LANES, largest, distance);
            if (LENGTH * distance < cast.block_columns.value) largest = max(largest, other);
        }
        if (!live) return;
        const float scale = block_scale(cast, largest), inverse = __frcp_rn(scale);
        char* to = cast.data.row(batch, row);
        if (cast.data.dtype == E4M3)
            *(uint4*)(to + column) = {four_e4m3(0, inverse), four_e4m3(4, inverse), four_e4m3(8, inverse),
                                      four_e4m3(12, inverse)};
        else
            *(uint2*)(to + column / 2) = {eight_e2m1(0, inverse), eight_e2m1(8, inverse)};
        if ((column & (cast.block_columns.value - 1)) == 0) {
            const bool is_last = column + cast.block_columns.value >= cast.columns;
            store_scale(cast.scales, batch, row, column >> cast.block_columns.shift, is_last, scale);
        }
    }
};

template <ElementType TYPE>
DEVICE void quantize_runs(const Cast& cast) {
    constexpr int IN_FLIGHT = TYPE == FP32 ? 1 : 2, PER_BLOCK = IN_FLIGHT * AUXILIARY_THREADS;
    for (u32 first = blockIdx.x * PER_BLOCK; first < cast.work; first += gridDim.x * PER_BLOCK) {
        Run<TYPE> runs[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) runs[i].load(cast, first + i * AUXILIARY_THREADS + threadIdx.x);
#pragma unroll
        for (const Run<TYPE>& run : runs) run.quantize(cast);
    }
}

DEVICE void quantize_rows(const Cast& cast) {
    wait_for_prior_kernel();
    if (cast.values.dtype == BF16) quantize_runs<BF16>(cast);
    if (cast.values.dtype == FP16) quantize_runs<FP16>(cast);
    if (cast.values.dtype == FP32) quantize_runs<FP32>(cast);
}
