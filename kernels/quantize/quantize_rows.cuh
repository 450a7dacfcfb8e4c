// The quick quantiser, for aligned rows with a scale for each 16, 32, ... or 512 values. It reads each value once.
#pragma once
#include "quantize/run.cuh"

// `work` counts runs, and `per_row` has a whole number of blocks.
template <ElementType TYPE>
struct PlacedRun {
    u32 batch, row, column;
    bool live;
    Run<TYPE> run;

    DEVICE void load(const Cast& cast, u32 index) {
        live = index < cast.work;
        row = cast.per_row.take_from(index), batch = cast.per_batch.take_from(row), column = RUN_LENGTH * index;
        live = live && column < cast.columns;
        run.load_if(live, cast.values.row(batch, row), index);
    }

    DEVICE void quantize(const Cast& cast) const {
        const u32 largest = run.largest_in_block(cast.block_columns.value);
        if (!live) return;
        const float scale = block_scale(cast, largest), inverse = inverse_of_normal(scale);
        char* to = cast.data.row(batch, row);
        if (cast.data.dtype == E4M3)
            *(uint4*)(to + column) = run.e4m3(inverse);
        else
            *(uint2*)(to + column / 2) = run.e2m1(inverse);
        if ((column & (cast.block_columns.value - 1)) == 0) {
            const bool is_last = column + cast.block_columns.value >= cast.columns;
            store_scale(cast.scales, batch, row, column >> cast.block_columns.shift, is_last, scale);
        }
    }
};

template <ElementType TYPE>
DEVICE void quantize_runs(const Cast& cast, u32 block, u32 blocks) {
    constexpr int IN_FLIGHT = TYPE == FP32 ? 1 : 2, PER_BLOCK = IN_FLIGHT * AUXILIARY_THREADS;
    for (u32 first = block * PER_BLOCK; first < cast.work; first += blocks * PER_BLOCK) {
        PlacedRun<TYPE> runs[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) runs[i].load(cast, first + i * AUXILIARY_THREADS + threadIdx.x);
#pragma unroll
        for (const PlacedRun<TYPE>& run : runs) run.quantize(cast);
    }
}

DEVICE void quantize_share(const Cast& cast, u32 block, u32 blocks) {
    if (cast.values.dtype == BF16) quantize_runs<BF16>(cast, block, blocks);
    if (cast.values.dtype == FP16) quantize_runs<FP16>(cast, block, blocks);
    if (cast.values.dtype == FP32) quantize_runs<FP32>(cast, block, blocks);
}

DEVICE void quantize_rows(const Cast& cast) {
    if (cast.precedes_product) let_next_kernel_start();
    wait_for_prior_kernel();
    quantize_share(cast, blockIdx.x, gridDim.x);
}
