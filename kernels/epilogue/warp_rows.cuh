// A warp's 16 rows of a tile as a fragment for the epilogue, in the accumulator's own registers.
#pragma once
#include "epilogue/epilogue.cuh"
#include "ptx/memory.cuh"

// What it applies is fit for vector access, and has no gaps.
template <int COLUMNS>
struct WarpRows {
    static constexpr bool IS_LARGE = true, TAKES_C = true;
    const Tile& tile;
    int n, row;
    float* sums;

    template <class Change>
    DEVICE void for_each(Change change) {
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i) change(sums[i]);
    }

    DEVICE void apply(const View& view, Term term) {
        const int lane = rematerialized_lane(), first = tile.n0 + lane % 4 * 2;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int own_row = row + lane / 4 + 8 * half, columns = own_row < tile.rows ? n - first : 0;
            const char* from = view.row(tile.batch, tile.m0 + own_row) + first * view.column_stride;
            const auto floats = [&](int at) { return at < columns ? *(const float2*)(from + 4 * at) : float2{}; };
            const auto pair = [&](int at) { return at < columns ? *(const u32*)(from + 2 * at) : 0; };
            if (view.dtype == FP32)
                apply_to_row(sums + 2 * half, term, floats, [](float2 both) { return both; });
            else
                apply_to_row(sums + 2 * half, term, pair, [&](u32 both) {
                    return float2{widen_16bit(view.dtype, both), widen_16bit(view.dtype, both >> 16)};
                });
        }
    }

    template <class Load, class Widen>
    static DEVICE void apply_to_row(float* sums, Term term, Load load, Widen widen) {
        constexpr int IN_FLIGHT = common_divisor(COLUMNS / 8, 8);
#pragma unroll
        for (int start = 0; start < COLUMNS / 8; start += IN_FLIGHT) {
            decltype(load(0)) pairs[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) pairs[i] = load(8 * (start + i));
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                const float2 pair = widen(pairs[i]);
                apply_term(sums[4 * (start + i)], term, pair.x), apply_term(sums[4 * (start + i) + 1], term, pair.y);
            }
        }
    }
};
