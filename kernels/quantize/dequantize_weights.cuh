// Weights of any format as their values. `work` counts runs of 16.
#pragma once
#include "formats/any_weights.cuh"

DEVICE void dequantize_weights(const WeightCast& params) {
    const Cast& cast = params.cast;
    wait_for_prior_kernel();
    for (u32 index = blockIdx.x * AUXILIARY_THREADS + threadIdx.x; index < cast.work;
         index += gridDim.x * AUXILIARY_THREADS) {
        u32 piece = index, row = cast.per_row.take_from(piece);
        const int batch = cast.per_batch.take_from(row), first = 16 * piece;
        WeightRun run{params.weights, batch, int(row), first, cast.columns - first};
        run.load();
#pragma unroll
        for (int i = 0; i < 16; i += 4)
            if (i < run.count)
                store_quad(cast.values, {batch, int(row), first + i, run.count - i}, cast.vector,
                           {run.values[i], run.values[i + 1], run.values[i + 2], run.values[i + 3]});
    }
}
