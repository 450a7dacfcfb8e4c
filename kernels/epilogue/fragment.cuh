// Stores the accumulator's 16 x 8 fragments straight from registers. Lane 4g + c holds rows g and g + 8 of columns 2c
// and 2c + 1. Short kernels feel every instruction after their last product, so plain output is set up beforehand.
#pragma once
#include "epilogue/epilogue.cuh"
#include "ptx/memory.cuh"

// From (row, column), a fragment covers 16 rows and 8 columns of the tile, or if TRANSPOSED 8 rows and 16 columns.
template <bool TRANSPOSED>
struct FragmentStore {
    const Params& params;
    const Tile& tile;
    char* origin;  // of this lane's pair in the tile's first 8x8 matrix
    i64 row_stride;
    int rows, columns;  // live from there on
    ElementType dtype;

    DEVICE FragmentStore(const Params& params, const Tile& tile, int lane = lane_index()) : params(params), tile(tile) {
        const int row = lane / 4, column = tile.n0 + lane % 4 * 2;
        const View& d = params.epilogue.d;
        origin = d.row(tile.batch, tile.m0 + row) + column * sizeof(u16);
        row_stride = d.row_stride, dtype = params.epilogue.type();
        rows = tile.rows - row, columns = params.tiling.n - column;
        pin(origin);
    }

    DEVICE void operator()(int row, int column, float4 values) const {
        const bool is_finished = params.epilogue.plain || (!TRANSPOSED && params.epilogue.applied_early);
        is_finished ? plain(row, column, values) : by_quads(row, column, values);
    }

    // It takes no branch.
    DEVICE void plain(int row, int column, float4 values) const {
        const auto pair = [&](float low, float high) {
            return TRANSPOSED ? transpose_matrix(pack_16bit(dtype, low, high)) : pack_16bit(dtype, low, high);
        };
        const u32 first = pair(values.x, values.y), second = pair(values.z, values.w);
        matrix(row, column, first);
        TRANSPOSED ? matrix(row, column + 8, second) : matrix(row + 8, column, second);
    }

    DEVICE void by_quads(int row, int column, float4 v) const {
        const int lane = TRANSPOSED ? rematerialized_lane() : lane_index(), g = lane / 4;
        if constexpr (TRANSPOSED) {
            v = trade_pairs({v.x, v.z, v.y, v.w}, 4), v = trade_pairs({v.x, v.z, v.y, v.w}, 8);
            row += lane % 4 * 2 + g % 2, column += (g & 4) + (g & 2) * 4;
        } else {
            v = trade_pairs(v, 1), row += g + lane % 2 * 8, column += (lane & 2) * 2;
        }
        finish_quad(params.epilogue, place_in_tile(tile, params.tiling.n, row, column), v);
    }

   private:
    DEVICE void matrix(int row, int column, u32 pair) const {
        store_word_if(row < rows && column < columns, origin + row * row_stride + column * int(sizeof(u16)), pair);
    }

    // Of two lanes `distance` apart, the lower ends with both (x, y) pairs and the upper with both (z, w) pairs.
    static DEVICE float4 trade_pairs(float4 v, int distance) {
        const bool upper = lane_index() & distance;
        const float first = __shfl_xor_sync(ALL_LANES, upper ? v.x : v.z, distance);
        const float second = __shfl_xor_sync(ALL_LANES, upper ? v.y : v.w, distance);
        return upper ? float4{first, second, v.z, v.w} : float4{v.x, v.y, first, second};
    }
};
