// Rounds `values` into `data`, the 16-bit tokens that some weights meet. `work` counts runs of four values.
#pragma once
#include "formats/quad.cuh"
#include "params/cast.cuh"

DEVICE void round_tokens(const Cast& cast) {
    // It never writes weights, so the product may ask for its own meanwhile.
    let_next_kernel_start();
    wait_for_prior_kernel();
    for (u32 index = blockIdx.x * AUXILIARY_THREADS + threadIdx.x; index < cast.work;
         index += gridDim.x * AUXILIARY_THREADS) {
        u32 quad = index, row = cast.per_row.take_from(quad);
        const QuadPlace at = {int(cast.per_batch.take_from(row)), int(row), int(4 * quad), 4};
        store_16bit_quad(cast.data, at, true, load_quad(cast.values, at, cast.vector));
    }
}
