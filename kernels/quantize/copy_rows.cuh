// Copies weights into `data`, whose words or bytes follow each other along K. `work` counts those.
#pragma once
#include "formats/codes.cuh"
#include "formats/quad.cuh"

DEVICE void copy_rows(const WeightCast& params) {
    const Cast& cast = params.cast;
    const StoredWeights& weights = params.weights;
    wait_for_prior_kernel();
    for (u32 index = blockIdx.x * AUXILIARY_THREADS + threadIdx.x; index < cast.work;
         index += gridDim.x * AUXILIARY_THREADS) {
        u32 column = index, row = cast.per_row.take_from(column);
        const QuadPlace at = {int(cast.per_batch.take_from(row)), int(row), int(column)};
        if (cast.data.dtype != INT32) {
            *quad_address(cast.data, at) = *quad_address(weights.data, at);
            continue;
        }
        const auto load = [&](QuadPlace from) { return *(const u32*)quad_address(weights.data, from); };
        u32 word = weights.words_have_rows ? 0 : load(at);
        for (int i = 0; weights.words_have_rows && i < 8; ++i)
            word |= u32(code_of_row<4>(weights, load({at.batch, at.row / 8, 8 * at.column + i}), at.row)) << 4 * i;
        *(u32*)quad_address(cast.data, at) = word;
    }
}
