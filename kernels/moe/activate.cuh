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
    constexpr int WARPS = AUXILIARY_THREADS / 32, ROWS = ACTIVATED_ROWS;
    const Activation& activation = params.activation;
    const View& sums = params.sums;
    const int run = has_gate(activation) ? activation.run.value : 0, size = sums.dtype == FP32 ? 4 : 2;
    const bool vector = (run | activation.width) % 4 == 0 && sums.column_stride == size &&
                        (u64(sums.base) | sums.row_stride) % (4 * size) == 0;
    const auto gate_of = [&](u32 hidden) { return int(hidden + activation.run.quotient(hidden) * run); };
    wait_for_prior_kernel();
    let_next_kernel_start();
    const int2 rows = live_rows(params);
    for (u32 work = blockIdx.x * WARPS + threadIdx.x / 32; work < params.work; work += gridDim.x * WARPS) {
        u32 piece = work;
        const int top = rows.x + ROWS * params.per_row.take_from(piece), column = 128 * piece + 4 * lane_index();
        if (top >= rows.y) return;
        // Past the last row or column it repeats that, so that the warp stays whole.
        float4 values[2][ROWS];
        const auto load_all = [&](auto load) {
#pragma unroll
            for (int i = 0; i < 2 * ROWS; ++i)
                values[i % 2][i / 2] = load(smaller(top + i / 2, rows.y - 1), i % 2 * run);
        };
        const auto load_quads = [&](ElementType known) {
            View view = sums;
            view.dtype = known;
            const int gate = gate_of(smaller(column, activation.width - 4));
            load_all([&](int row, int up) { return load_quad(view, {0, row, gate + up}, true); });
        };
        if (vector)
            sums.dtype == FP32 ? load_quads(FP32) : sums.dtype == BF16 ? load_quads(BF16) : load_quads(FP16);
        else
            load_all([&](int row, int up) {
                const auto one = [&](int i) {
                    return load_float(sums, row, gate_of(smaller(column + i, activation.width - 1)) + up);
                };
                return float4{one(0), one(1), one(2), one(3)};
            });
        HiddenStore(activation, params.hidden, top, column)(values[0], values[1], rows.y - top);
    }
}
