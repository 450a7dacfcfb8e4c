// Zeroes a grouped product's padding. One warp of each block takes whole rows, apart from the tiles.
#pragma once
#include "params/product.cuh"
#include "ptx/warm.cuh"
#include "ptx/warp.cuh"
#include "schedule/padding.cuh"

// Moving an address on has to wait until a store has read it, so these share one.
DEVICE void zero_plain_row(const View& d, int row, int n) {
    constexpr int AT_ONCE = 8, PER_STORE = 8;
    uint4* to = (uint4*)d.row(0, row) + lane_index();
#pragma unroll 1
    for (int column = 0; column < n; column += 32 * AT_ONCE * PER_STORE, to += 32 * AT_ONCE) {
        pin(to);  // adding, since a multiply would hold up the tensor core
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (32 * i * PER_STORE < n - column - lane_index() * PER_STORE) __stcs(to + 32 * i, uint4{});
    }
}

template <class Bits>
DEVICE void zero_row(const View& d, int row, int n) {
    char* to = d.row(0, row) + lane_index() * d.column_stride;
#pragma unroll 1
    for (int column = 0; column < n; column += 32, to += 32 * d.column_stride) {
        pin(to);
        if (column + lane_index() < n) __stcs((Bits*)to, Bits{});
    }
}

// More teams take more registers.
template <int TEAMS = 1>
DEVICE void zero_padding(const Params& params) {
    const View& d = params.epilogue.d;
    for_each_padding_row<TEAMS>(params.groups, params.tiling.m, blockIdx.x, gridDim.x, [&](int row) {
        if (params.epilogue.plain)
            zero_plain_row(d, row, params.tiling.n);
        else if (d.dtype == FP32)
            zero_row<u32>(d, row, params.tiling.n);
        else
            zero_row<u16>(d, row, params.tiling.n);
    });
    finish_async_copies();
}
