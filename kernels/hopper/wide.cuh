// Many tokens. Each warpgroup owns 64 rows of the tile, and stores them in PIECES runs of WIDTH columns.
#pragma once
#include "hopper/skeleton.cuh"
#include "hopper/wide_store.cuh"
#include "hopper/wide_sums.cuh"

template <class Format, int WARPGROUPS, int WIDTH, int PIECES, int MATH_REGISTERS_, int HELPER_REGISTERS_>
struct Wide : TileShape<Format, 64 * WARPGROUPS, WIDTH * PIECES, 4 * WARPGROUPS> {
    using Shape = TileShape<Format, 64 * WARPGROUPS, WIDTH * PIECES, 4 * WARPGROUPS>;
    using Sum = ClusterSum<Shape::MATH_WARPS, Shape::COLUMNS / 8>;
    using Sums = WideSums<Shape, WIDTH>;
    // A tile's first and last steps are different code.
    static constexpr int MIN_K_BLOCKS = 2, MATH_REGISTERS = MATH_REGISTERS_, HELPER_REGISTERS = HELPER_REGISTERS_;
    static constexpr int SLAB = 64;
    static constexpr bool MAY_SHARE = true;
    // A warpgroup that scales its sums takes as long alone as beside another. So with only one slab of live rows, the
    // two take a piece each. Each then sees the tile shifted so that its piece is the last.
    static constexpr bool MAY_HALVE = Format::SCALED && WARPGROUPS == 2 && PIECES == 2 && WIDTH % Shape::SCALE_RUN == 0;

    const Params& params;
    const int warp;
    StageRing<Shape> ring{params.staging};
    const StageRelease release{params.tiling};
    const u32 first_stage = descriptor_start(ring.operands());
    const WideStore<Shape, WIDTH, Sum> store;
    Sums sums{params};
    TileQueue queue;
    Tile tile, next;
    bool next_is_halved = false, last_piece_unstored = false;

    DEVICE Wide(const Maps& maps, const Params& params, int warp)
        : params(params), warp(warp), store(maps, params, warp) {}

    static DEVICE void multiply_tiles(const Maps& maps, const Params& params, int warp) {
        Wide(maps, params, warp).run();
    }

    DEVICE void run() {
        open_next_tile();
        for (;;) {
            const int k_blocks = next.k_blocks;
            const bool is_idle = uniform(next.rows) <= warp / 4 * 64 && params.tiling.splits == 1,
                       is_halved = next_is_halved;
            if (!k_blocks || is_idle || is_halved) leave_tile();
            if (!k_blocks) break;
            if (is_idle) {
                pass_over_tile();
                continue;
            }
            step<true, false>(is_halved);
            if (params.staging.prefetches_c) store.prefetch_c(tile);
            is_halved ? middle_steps<true>(k_blocks) : middle_steps<false>(k_blocks);
            step<false, true>(is_halved);
            last_piece_unstored = params.epilogue.store == OVERLAPPED;
            if (!last_piece_unstored) {
                store.whole_tile(tile, sums.values);
                // Else the compiler takes them to be needed throughout those stores, and spills.
#pragma unroll
                for (float& value : sums.values) value = 0;
            }
            sums.retire(params.epilogue.d.dtype);
        }
        store.slab.wait_until_free();
    }

    // Most of the time is spent here, so no branch on halving is left inside.
    template <bool HALVED>
    DEVICE void middle_steps(int k_blocks) {
#pragma unroll(Format::PARTS == 1 && WARPGROUPS < 3 && !HALVED && (PIECES == 1 || Format::WEIGHT_ROWS > 1) ? 2 : 1)
        for (int k = 2; k < k_blocks; ++k) step<false, false>(HALVED);
    }

    // One K block. Whatever can wait is done while the tensor cores are busy: storing a finished piece, of the
    // tile before too, and waiting for the next stage.
    template <bool FIRST, bool LAST>
    DEVICE void step(bool is_halved) {
        constexpr int COUNT = Sums::PIECES;
        constexpr int PER_ROW = BLOCK_K / DESCRIPTOR_UNIT;
        const int stage = ring.stage;
        const u32 start = first_stage + stage * (Shape::STAGE_BYTES / DESCRIPTOR_UNIT), scales = ring.scales();
        const u32 tokens = start + (is_halved ? 0 : warp / 4 * 64 * PER_ROW);
        const u32 weights = start + (Shape::ROWS + (is_halved ? column_shift() : 0)) * PER_ROW;
        sums.begin_step();
        ring.advance();
#pragma unroll
        for (int piece = 0; piece < COUNT; ++piece) {
            if (MAY_HALVE && piece == 0 && is_halved) continue;
            const bool is_last = piece == COUNT - 1;
            sums.template add<FIRST>(
                {tokens, weights + piece * WIDTH * PER_ROW, scales}, piece,
                [&] {
                    if (FIRST && piece == 0) leave_tile();
                    if (LAST && piece > 0 && params.epilogue.store == OVERLAPPED && !is_halved)
                        store.piece(tile, piece - 1, sums.values);
                },
                [&] {
                    if (is_last) LAST ? open_next_tile() : open_stage();
                },
                [&] {
                    if (is_last) release(stage);
                });
        }
    }

    // This warpgroup has no live row in the tile, but the stages still count on its release.
    DEVICE void pass_over_tile() {
#pragma unroll 1
        for (int k = 0; k < next.k_blocks; ++k, ring.advance()) {
            ring.wait_until_full();
            __syncwarp();
            release(ring.stage);
        }
        open_next_tile();
    }

    DEVICE int column_shift() const { return (warp / 4 - 1) * WIDTH; }

    DEVICE void open_next_tile() {
        next = queue.take();
        next_is_halved = MAY_HALVE && uniform(next.rows) <= 64 && params.epilogue.store == OVERLAPPED;
        const int row_shift = next_is_halved ? warp / 4 * 64 : 0;
        sums.first_row = 16 * warp - row_shift,
        sums.first_run = next_is_halved ? (warp / 4 - 1) * (WIDTH / Shape::SCALE_RUN) : 0;
        next.m0 -= row_shift, next.rows += row_shift, next.n0 += next_is_halved ? column_shift() : 0;
        if (next.k_blocks) open_stage();
    }

    DEVICE void open_stage() {
        ring.wait_until_full();
        sums.open(ring.scales());
    }

    DEVICE void leave_tile() {
#pragma unroll
        for (int piece = Sums::PIECES - 1; piece < PIECES; ++piece)
            if (last_piece_unstored) store.piece(tile, piece, sums.retired());
        last_piece_unstored = false, tile = next;
    }
};
