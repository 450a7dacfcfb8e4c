// Copies scales from `values` to `scales`, in another type or layout, each row `block_rows` times. Here the rows
// are the quick axis, since the layouts that engines ask for are column-major.
#pragma once
#include "ptx/thread.cuh"
#include "quantize/formats.cuh"

DEVICE void convert_scales(const Cast& cast) {
    wait_for_prior_kernel();
    for (u32 index = blockIdx.x * AUXILIARY_THREADS + threadIdx.x; index < cast.work;
         index += gridDim.x * AUXILIARY_THREADS) {
        u32 row = index, block = cast.per_row.take_from(row);
        const int batch = cast.per_batch.take_from(block);
        const float scale = load_scale(cast.values, batch, cast.block_rows.quotient(row), block);
        store_scale(cast.scales, batch, row, block, block + 1 == cast.columns, scale);
    }
}
