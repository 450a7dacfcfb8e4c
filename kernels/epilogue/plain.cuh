// Stores fragments of plain output straight from registers. Short kernels feel every instruction after their last
// product, so this is set up beforehand and takes no branch.
#pragma once
#include "epilogue/quad.cuh"
#include "ptx/memory.cuh"
#include "schedule/tile.cuh"

struct PlainStore {
    char* origin;  // of this lane's pair in the tile's first 8x8 matrix
    i64 row_stride;
    int rows, columns;  // live from there on
    ElementType dtype;

    DEVICE PlainStore(const Params& params, const Tile& tile, int lane = lane_index()) {
        const int row = lane / 4, column = tile.n0 + lane % 4 * 2;
        const View& d = params.epilogue.d;
        origin = d.row(tile.batch, tile.m0 + row) + column * sizeof(u16);
        row_stride = d.row_stride, dtype = params.epilogue.type();
        rows = tile.rows - row, columns = params.tiling.n - column;
        pin(origin);
    }

    // The fragment covers 16 rows and 8 columns of the tile, from (row, column).
    DEVICE void fragment(int row, int column, float4 values) const {
        matrix(row, column, pack_16bit(dtype, values.x, values.y));
        matrix(row + 8, column, pack_16bit(dtype, values.z, values.w));
    }

    // It covers 8 rows and 16 columns.
    DEVICE void transposed_fragment(int row, int column, float4 values) const {
        const u32 left = transpose_matrix(pack_16bit(dtype, values.x, values.y));
        const u32 right = transpose_matrix(pack_16bit(dtype, values.z, values.w));
        matrix(row, column, left);
        matrix(row, column + 8, right);
    }

    DEVICE void matrix(int row, int column, u32 pair) const {
        store_word_if(row < rows && column < columns, origin + row * row_stride + column * int(sizeof(u16)), pair);
    }
};
