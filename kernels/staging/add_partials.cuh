// Adds a product's partial sums in a fixed order, and finishes the output. Each warp takes every eighth of them.
#pragma once
#include "epilogue/epilogue.cuh"
#include "params/staging.cuh"
#include "ptx/memory.cuh"

DEVICE void add_partials(const PartialSums& params) {
    constexpr int WARPS = AUXILIARY_THREADS / 32;
    __shared__ float4 shares[WARPS][32];
    const int warp = threadIdx.x / 32;
    if (const View& c = params.epilogue.c; c.base && warp == 0) {
        u32 quad = smaller(32 * blockIdx.x + lane_index(), params.quads - 1);
        const int row = params.quads_in_row.take_from(quad);
        prefetch_to_l2(quad_address(c, {0, row, params.epilogue.gaps.place(4 * quad)}));
    }
    wait_for_prior_kernel();
    let_next_kernel_start();
    for (u32 first = 32 * blockIdx.x; first < params.quads; first += 32 * gridDim.x) {
        u32 quad = first + lane_index();
        const int parts = quad < params.quads ? params.parts : 0, row = params.quads_in_row.take_from(quad);
        float4 sum = {};
#pragma unroll 4
        for (int part = warp; part < parts; part += WARPS)
            add_quad(sum, ((const float4*)params.partials.row(part, row))[quad]);
        shares[warp][lane_index()] = sum;
        __syncthreads();
        if (warp == 0 && parts > 0) {
            for (int other = 1; other < WARPS; ++other) add_quad(sum, shares[other][lane_index()]);
            finish_quad(params.epilogue, {0, row, int(4 * quad), params.n - int(4 * quad)}, sum);
        }
        __syncthreads();
    }
}
