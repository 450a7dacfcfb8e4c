// The quick quantiser, for aligned rows with a scale for each 8, 16, ... or 256 values. It reads each value once:
// a thread holds 8, and the threads of a block find their largest by shuffles.
#pragma once
#include "epilogue/quad.cuh"
#include "quantize/formats.cuh"

// `work` counts runs of 8, and `per_row` has a whole number of blocks.
struct RunOfEight {
    u32 batch, row, column;
    bool live;
    uint4 bits[2] = {};

    template <ElementType TYPE>
    DEVICE void load(const Cast& cast, u32 index) {
        live = index < cast.work;
        row = cast.per_row.take_from(index), batch = cast.per_batch.take_from(row), column = 8 * index;
        live = live && column < cast.columns;
        const uint4* from = (const uint4*)(cast.values.row(batch, row) + column * cast.values.column_stride);
        if (live) bits[0] = from[0];
        if (live && TYPE == FP32) bits[1] = from[1];
    }

    template <ElementType TYPE>
    DEVICE void quantize(const Cast& cast) const {
        const u32 words[8] = {bits[0].x, bits[0].y, bits[0].z, bits[0].w, bits[1].x, bits[1].y, bits[1].z, bits[1].w};
        float values[8];
        u32 largest = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            values[i] = TYPE == FP32 ? __uint_as_float(words[i]) : widen_half(TYPE, words[i / 2] >> i % 2 * 16);
            largest = max(largest, magnitude_bits(values[i]));
        }
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
            if (8 * distance < cast.block_columns.value)
                largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        if (!live) return;
        const float scale = block_scale(cast, largest), inverse = __frcp_rn(scale);
        if ((column & (cast.block_columns.value - 1)) == 0) {
            const bool is_last = column + cast.block_columns.value >= cast.columns;
            store_scale(cast.scales, batch, row, column >> cast.block_columns.shift, is_last, scale);
        }
        const auto pair = [&](int i) { return u32(pack_e4m3(values[i] * inverse, values[i + 1] * inverse)); };
        char* to = cast.data.row(batch, row);
        if (cast.data.dtype == E4M3)
            return void(*(uint2*)(to + column) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16});
        u32 codes = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) codes |= e2m1_code(values[i] * inverse) << 4 * i;
        *(u32*)(to + column / 2) = codes;
    }
};

template <ElementType TYPE>
DEVICE void quantize_runs(const Cast& cast) {
    constexpr int IN_FLIGHT = 4;
    for (u32 first = blockIdx.x * CAST_THREADS * IN_FLIGHT; first < cast.work;
         first += gridDim.x * CAST_THREADS * IN_FLIGHT) {
        RunOfEight runs[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) runs[i].template load<TYPE>(cast, first + i * CAST_THREADS + threadIdx.x);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) runs[i].template quantize<TYPE>(cast);
    }
}

DEVICE void quantize_rows(const Cast& cast) {
    if (cast.values.dtype == BF16) quantize_runs<BF16>(cast);
    if (cast.values.dtype == FP16) quantize_runs<FP16>(cast);
    if (cast.values.dtype == FP32) quantize_runs<FP32>(cast);
}
