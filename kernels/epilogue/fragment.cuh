// Turns accumulator fragments into quads. In a 16 x 8 fragment, lane 4g + c holds rows g and g + 8 of columns 2c
// and 2c + 1.
#pragma once
#include "epilogue/quad.cuh"
#include "schedule/tile.cuh"

DEVICE QuadPlace place_in_tile(const Tile& tile, int n, int row, int column) {
    return {tile.batch, tile.m0 + row, tile.n0 + column, row < tile.rows ? n - tile.n0 - column : 0};
}

// Of two lanes `distance` apart, the lower ends with both (x, y) pairs and the upper with both (z, w) pairs.
DEVICE float4 trade_pairs(float4 v, int distance) {
    const bool upper = lane_index() & distance;
    const float first = __shfl_xor_sync(ALL_LANES, upper ? v.x : v.z, distance);
    const float second = __shfl_xor_sync(ALL_LANES, upper ? v.y : v.w, distance);
    return upper ? float4{first, second, v.z, v.w} : float4{v.x, v.y, first, second};
}

// The fragment covers 16 rows and 8 columns of the tile, from (row, column).
DEVICE void finish_fragment(const Params& params, const Tile& tile, int row, int column, float4 fragment) {
    const int lane = lane_index();
    const QuadPlace at = place_in_tile(tile, params.tiling.n, row + lane / 4 + lane % 2 * 8, column + (lane & 2) * 2);
    finish_quad(params.epilogue, at, trade_pairs(fragment, 1));
}

// The fragment is transposed: it covers 8 rows and 16 columns of the tile.
DEVICE void finish_transposed_fragment(const Params& params, const Tile& tile, int row, int column, float4 fragment) {
    const int lane = rematerialized_lane(), g = lane / 4;
    const float4 one_row = trade_pairs({fragment.x, fragment.z, fragment.y, fragment.w}, 4);
    const float4 quad = trade_pairs({one_row.x, one_row.z, one_row.y, one_row.w}, 8);
    const QuadPlace at =
        place_in_tile(tile, params.tiling.n, row + lane % 4 * 2 + g % 2, column + (g & 4) + (g & 2) * 4);
    finish_quad(params.epilogue, at, quad);
}
