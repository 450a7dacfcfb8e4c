// The activation as a kernel of its own.
#pragma once
#include "formats/indices.cuh"
#include "moe/activation.cuh"
#include "params/moe.cuh"
#include "ptx/warp.cuh"

// Whatever the offsets hold, the experts' rows run from the first to the largest without a gap.
DEVICE int2 live_rows(const Activate& params) {
    if (!params.offsets.base) return {0, params.rows};
    const auto offset = [&](int expert) { return clamped(load_index(params.offsets, 0, expert), params.rows); };
    int end = 0;
    for (int expert = lane_index(); expert <= params.experts; expert += 32) end = larger(end, offset(expert));
    return {offset(0), warp_maximum(end)};
}

DEVICE void activate(const Activate& params) {
    constexpr int WARPS = AUXILIARY_THREADS / 32;
    const Activation& activation = params.activation;
    const View& sums = params.sums;
    const int run = activation.run.value, size = sums.dtype == FP32 ? 4 : 2;
    const bool vector =
        run % 4 == 0 && sums.column_stride == size && (u64(sums.base) | sums.row_stride) % (4 * size) == 0;
    const auto gate_of = [&](u32 hidden) { return int(hidden + activation.run.quotient(hidden) * run); };
    wait_for_prior_kernel();
    const int2 rows = live_rows(params);
    for (u32 work = blockIdx.x * WARPS + threadIdx.x / 32; work < params.work; work += gridDim.x * WARPS) {
        u32 piece = work;
        const int row = params.per_row.take_from(piece), column = 128 * piece + 4 * lane_index();
        if (row < rows.x || row >= rows.y) continue;
        // A lane past the last column repeats it, so that its warp stays whole.
        const auto load = [&](int up) {
            if (vector) return load_quad(sums, {0, row, gate_of(smaller(column, activation.width - 4)) + up}, true);
            const auto one = [&](int i) {
                return load_float(sums, row, gate_of(smaller(column + i, activation.width - 1)) + up);
            };
            return float4{one(0), one(1), one(2), one(3)};
        };
        const float4 gates[] = {load(0)}, ups[] = {load(run)};
        HiddenStore(activation, params.hidden, row, column)(gates, ups, 1);
    }
}
