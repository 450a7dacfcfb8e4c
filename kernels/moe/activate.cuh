// The activation as a kernel of its own, on the FP32 sums of a grouped product.
#pragma once
#include "formats/indices.cuh"
#include "moe/activation.cuh"
#include "params/moe.cuh"
#include "ptx/warp.cuh"

DEVICE void activate(const Activate& params) {
    constexpr int WARPS = AUXILIARY_THREADS / 32;
    const Activation& activation = params.activation;
    const auto offset = [&](int expert) { return clamped(load_index(params.offsets, 0, expert), params.rows); };
    wait_for_prior_kernel();
    // Whatever the offsets hold, the experts' rows run from the first to the largest without a gap.
    const int begin = offset(0);
    int end = 0;
    for (int expert = lane_index(); expert <= params.experts; expert += 32) end = larger(end, offset(expert));
    end = warp_maximum(end);
    for (u32 work = blockIdx.x * WARPS + threadIdx.x / 32; work < params.work; work += gridDim.x * WARPS) {
        u32 piece = work;
        const int row = params.per_row.take_from(piece), column = 128 * piece + 4 * lane_index();
        if (row < begin || row >= end) continue;
        const float* sums = (const float*)params.sums.row(0, row);
        float gate[4], up[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 hidden = smaller(column + i, activation.width - 1);
            const u32 at = hidden + activation.run.quotient(hidden) * activation.run.value;
            gate[i] = sums[at], up[i] = sums[at + activation.run.value];
        }
        const float4 gates[] = {{gate[0], gate[1], gate[2], gate[3]}}, ups[] = {{up[0], up[1], up[2], up[3]}};
        HiddenStore(activation, params.hidden, row, column)(gates, ups, 1);
    }
}
