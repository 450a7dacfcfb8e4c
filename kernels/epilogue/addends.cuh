// Adds a bias or C to a warp's accumulator, in its registers.
#pragma once
#include "epilogue/quad.cuh"
#include "ptx/memory.cuh"
#include "schedule/tile.cuh"

// `sum` covers 16 rows of the tile from `row`. The view is fit for vector access, and its columns have no gaps.
template <int COLUMNS>
DEVICE void add_to_fragments(const View& view, const Tile& tile, int n, int row, float* sum) {
    constexpr int IN_FLIGHT = common_divisor(COLUMNS / 8, 8);
    const int lane = rematerialized_lane(), first = tile.n0 + lane % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int own_row = row + lane / 4 + 8 * half, columns = own_row < tile.rows ? n - first : 0;
        const char* from = view.row(tile.batch, tile.m0 + own_row) + first * view.column_stride;
        const auto add = [&](auto load, auto widen) {
#pragma unroll
            for (int start = 0; start < COLUMNS / 8; start += IN_FLIGHT) {
                decltype(load(0)) pairs[IN_FLIGHT];
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i) pairs[i] = load(8 * (start + i));
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i) {
                    const float2 pair = widen(pairs[i]);
                    sum[4 * (start + i) + 2 * half] += pair.x, sum[4 * (start + i) + 2 * half + 1] += pair.y;
                }
            }
        };
        if (view.dtype == FP32)
            add([&](int column) { return column < columns ? *(const float2*)(from + 4 * column) : float2{}; },
                [](float2 pair) { return pair; });
        else
            add([&](int column) { return column < columns ? *(const u32*)(from + 2 * column) : 0; },
                [&](u32 pair) { return float2{widen_16bit(view.dtype, pair), widen_16bit(view.dtype, pair >> 16)}; });
    }
}
