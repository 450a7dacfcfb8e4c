// Stores a tile by way of the stage that was last used. That adds up the warps' shares of K in a fixed order, and turns
// the fragments into whole rows.
#pragma once
#include "epilogue/epilogue.cuh"
#include "epilogue/signal.cuh"
#include "portable/shape.cuh"

template <class Shape>
struct PortableStore {
    static constexpr int COLUMNS = Shape::COLUMNS, ROW_BYTES = COLUMNS * sizeof(float);
    static constexpr int ALL_BYTES = Shape::K_WARPS * Shape::ROWS * ROW_BYTES;
    static constexpr int PASSES = ALL_BYTES <= Shape::LEAST_BYTES ? 1 : ALL_BYTES <= 2 * Shape::LEAST_BYTES ? 2 : 4;
    // In one pass: the rows of a warp, of the block, and of one turn of its threads.
    static constexpr int WARP_ROWS = 8 * Shape::ACROSS / PASSES, ROWS = Shape::ROWS / PASSES;
    static constexpr int ROW_STEP = 4 * PORTABLE_THREADS / COLUMNS;
    static_assert(ALL_BYTES <= PASSES * Shape::LEAST_BYTES && WARP_ROWS % 8 == 0);
    const Params& params;
    const Tile tile;
    const u32 stage;
    const int warp;

    DEVICE void operator()(const typename Shape::Values& values) const {
#pragma unroll 1
        for (int pass = 0; pass < PASSES && pass * WARP_ROWS < tile.rows; ++pass) {
            __syncthreads();
#pragma unroll
            for (int which = 0; which < PASSES; ++which)
                if (which == pass) put(values, which * WARP_ROWS / 8);
            __syncthreads();
            finish(pass);
        }
        if (Shape::ROWS % 64 == 0 && params.epilogue.signal) {
            __syncthreads();
            if (warp / 4 * 64 < tile.rows) signal_stored<COLUMNS>(params, tile, warp);
        }
    }

   private:
    // The four pairs of rows in a fragment go to different banks.
    DEVICE u32 address(int share, int row, int column) const {
        return stage + (share * ROWS + row) * ROW_BYTES + (column ^ row % 8 / 2 * 8) * sizeof(float);
    }

    DEVICE void put(const typename Shape::Values& values, int first) const {
        const u32 lane = rematerialized_lane(), row = Shape::first_token(warp) / PASSES + lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < 2 * Shape::DOWN; ++i) {
            const u32 to = address(Shape::share_of_k(warp), row, Shape::first_weight(warp) + 8 * i + lane / 4);
#pragma unroll
            for (int j = 0; j < WARP_ROWS / 4; ++j)
                store_shared(to + (j / 2 * 8 + j % 2) * ROW_BYTES, values[i / 2][first + j / 2][i % 2 * 2 + j % 2]);
        }
    }

    DEVICE float4 total(int row, int column) const {
        float4 sum = load_shared4(address(0, row, column));
#pragma unroll
        for (int share = 1; share < Shape::K_WARPS; ++share) add_quad(sum, load_shared4(address(share, row, column)));
        return sum;
    }

    // Its row in the tile.
    static DEVICE int tile_row(int pass, u32 row) {
        return (row / WARP_ROWS * PASSES + pass) * WARP_ROWS + row % WARP_ROWS;
    }

    DEVICE void finish(int pass) const {
        const u32 thread = 32 * warp + rematerialized_lane(), first = thread / (COLUMNS / 4),
                  column = thread % (COLUMNS / 4) * 4;
        const Epilogue& out = params.epilogue;
        if (first >= ROWS) return;
        if (out.plain)
            return out.d.dtype == BF16 ? finish_plain<BF16>(pass, first, column)
                                       : finish_plain<FP16>(pass, first, column);
#pragma unroll 1
        for (u32 row = first; row < ROWS; row += ROW_STEP)
            finish_quad(out, place_in_tile(tile, params.tiling.n, tile_row(pass, row), column), total(row, column));
    }

    template <ElementType TYPE>
    DEVICE void finish_plain(int pass, u32 first, u32 column) const {
        static_assert(ROW_STEP <= WARP_ROWS || ROWS <= ROW_STEP);
        constexpr int TURNS = (ROWS + ROW_STEP - 1) / ROW_STEP;
        const View& d = params.epilogue.d;
        const int top = tile_row(pass, first), rows = tile.n0 + column < params.tiling.n ? tile.rows - top : 0;
        char* to = d.row(tile.batch, tile.m0 + top) + (tile.n0 + column) * sizeof(u16);
        float4 quads[TURNS];
#pragma unroll
        for (int i = 0; i < TURNS; ++i) quads[i] = total(first + i * ROW_STEP, column);
#pragma unroll
        for (int i = 0; i < TURNS; ++i) {
            const int below = tile_row(0, i * ROW_STEP);
            store_words_if(below < rows, to + below * d.row_stride, pack_16bit(TYPE, quads[i].x, quads[i].y),
                           pack_16bit(TYPE, quads[i].z, quads[i].w));
        }
    }
};
