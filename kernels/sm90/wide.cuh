// Many tokens. Each warpgroup owns 64 rows of the tile, and stores them in PIECES runs of WIDTH columns.
#pragma once
#include "epilogue/held_c.cuh"
#include "sm90/skeleton.cuh"
#include "sm90/wide_accumulator.cuh"
#include "sm90/wide_store.cuh"

template <class Format, int WARPGROUPS, int WIDTH, int PIECES, int CONSUMER_REGISTERS_, int PRODUCER_REGISTERS_>
struct Wide : TileShape<Format, 64 * WARPGROUPS, WIDTH * PIECES, 4 * WARPGROUPS> {
    using Shape = TileShape<Format, 64 * WARPGROUPS, WIDTH * PIECES, 4 * WARPGROUPS>;
    using Loads = TileLoads<Wide>;
    using Sum = ClusterSum<Shape::CONSUMER_WARPS, Shape::COLUMNS / 8>;
    using Accumulator = WideAccumulator<Shape, WIDTH>;
    // A tile's first and last steps are different code.
    static constexpr int MIN_K_BLOCKS = 2, CONSUMER_REGISTERS = CONSUMER_REGISTERS_,
                         PRODUCER_REGISTERS = PRODUCER_REGISTERS_;
    static constexpr int SLAB = 64;
    static constexpr bool MAY_SHARE = VARIANT != SPLIT_DENSE, STORES_BY_TMA = true;
    // In the registers that the tile before has left, so that its stores still overlap the math.
    static constexpr bool MAY_HOLD_C = !Format::SCALED && !SPECIALIZED;
    // A block of a split has only one tile, and can read them while it waits for its first stage.
    static constexpr bool STARTS_FROM_ADDENDS = VARIANT == SPLIT_DENSE;
    // A warpgroup that scales its sums takes as long alone as beside another. So with only one slab of live rows, the
    // two take a piece each. Each then sees the tile shifted so that its piece is the last.
    static constexpr bool MAY_HALVE = Format::SCALED && WARPGROUPS == 2 && PIECES == 2 && WIDTH % Shape::SCALE_RUN == 0;
    static constexpr bool UNROLLS = Format::PARTS == 1 && WARPGROUPS < 3 && (PIECES == 1 || Format::WEIGHT_ROWS > 1);

    const Params& params;
    const int warp;
    StageRing<Shape> ring{params.pipeline};
    const StageRelease release{params.tiling};
    const u32 first_stage = descriptor_start(ring.operands());
    const u32 own_row = 16 * warp + lane_index() / 4,
              own_scale = UNROLLS && Format::WEIGHT_ROWS > 1 ? kept(own_row * sizeof(float)) : own_row * sizeof(float);
    const WideStore<Shape, WIDTH, Sum> store;
    Accumulator accumulator{params};
    TileQueue queue;
    Work tile = {}, next = {};        // with `tile` left unset, the compiler has taken `next` for it
    int last_piece_unstored = false;  // as a bool, it makes the largest 16-bit tile spill

    DEVICE Wide(const Maps& maps, const Params& params, int warp)
        : params(params), warp(warp), store(maps, params, warp) {}

    static DEVICE void multiply_tiles(const Maps& maps, const Params& params, int warp) {
        Wide(maps, params, warp).run();
    }

    DEVICE void run() {
        next = queue.take();
        if (STARTS_FROM_ADDENDS) store.load_addends(next, accumulator.values);
        if (next.k_blocks) open_stage<false>();
        for (;;) {
            if (next.k_blocks && uniform(next.rows) > fewest_rows()) {
                multiply_tile<false>();
                last_piece_unstored ? add_held_c() : store_at_once();
                accumulator.retire(params.epilogue.type());
                continue;
            }
            leave_tile();
            if (!next.k_blocks) break;
            if (MAY_HALVE && params.epilogue.store == OVERLAPPED && uniform(next.rows) > 0)
                multiply_halved_tile();
            else
                pass_over(ring, release, next.k_blocks), open_next_tile();
        }
        store.slab.wait_until_free();
    }

    // With no more than these, the tile is halved, or this warpgroup has nothing to do.
    DEVICE int fewest_rows() const {
        if (params.tiling.is_split()) return -1;
        return MAY_HALVE && params.epilogue.store == OVERLAPPED ? 64 : warp / 4 * 64;
    }

    DEVICE void multiply_halved_tile() {
        const int row_shift = warp / 4 * 64;
        tile.m0 -= row_shift, tile.rows += row_shift, tile.n0 += (warp / 4 - 1) * WIDTH;
        accumulator.open(place<true>());
        multiply_tile<true>();
    }

    template <bool HALVED>
    DEVICE void multiply_tile() {
        int left = next.k_blocks - 2;
        step<HALVED, true, false>();
        if (!HALVED && params.pipeline.prefetches_c) ask_for_c();
#pragma unroll 1
        for (; UNROLLS && !HALVED && left >= 2; left -= 2) step<HALVED, false, false>(), step<HALVED, false, false>();
#pragma unroll 1
        for (; left > 0; --left) step<HALVED, false, false>();
        step<HALVED, false, true>();
        last_piece_unstored = params.epilogue.store == OVERLAPPED;
    }

    DEVICE void ask_for_c() {
        if constexpr (MAY_HOLD_C)
            if (params.epilogue.store == OVERLAPPED)
                return load_c<Shape::COLUMNS>(accumulator.pairs, params, tile, warp);
        store.prefetch_c(tile);
    }

    // For a tile whose stores overlap the next one's math.
    DEVICE void add_held_c() {
        if constexpr (MAY_HOLD_C)
            if (params.pipeline.prefetches_c)
                add_loaded_c<Shape::COLUMNS>(accumulator.values, accumulator.pairs, params.epilogue.c.dtype);
    }

    DEVICE void store_at_once() {
        store.whole_tile(tile, accumulator.values);
        // Else the compiler takes them to be needed throughout those stores, and spills.
#pragma unroll
        for (float& value : accumulator.values) value = 0;
    }

    // One K block. Whatever can wait is done while the tensor cores are busy: storing a finished piece, of the
    // tile before too, and waiting for the next stage.
    template <bool HALVED, bool FIRST, bool LAST>
    DEVICE void step() {
        const int stage = ring.stage;
        const StagePlace at = place<HALVED>();
        accumulator.begin_step();
        ring.advance();
#pragma unroll
        for (int piece = HALVED; piece < Accumulator::PIECES; ++piece) {
            const bool is_last = piece == Accumulator::PIECES - 1;
            accumulator.template add<FIRST && !STARTS_FROM_ADDENDS>(
                at, piece,
                [&] {
                    if (FIRST && piece == 0) leave_tile();
                    if (LAST && piece > HALVED && params.epilogue.store == OVERLAPPED)
                        store.piece(tile, piece - 1, accumulator.values);
                },
                [&] {
                    if (is_last) LAST ? open_next_tile() : open_stage<HALVED>();
                },
                [&] {
                    if (is_last) release(stage);
                });
        }
    }

    template <bool HALVED>
    DEVICE StagePlace place() const {
        return place_in_stage<Shape, WIDTH, HALVED>(ring, first_stage, own_scale, warp);
    }

    DEVICE void open_next_tile() {
        next = queue.take();
        if (next.k_blocks) open_stage<false>();
    }

    template <bool HALVED>
    DEVICE void open_stage() {
        ring.wait_until_full();
        accumulator.open(place<HALVED>());
    }

    DEVICE void leave_tile() {
#pragma unroll
        for (int piece = Accumulator::PIECES - 1; piece < PIECES; ++piece)
            if (last_piece_unstored) store.piece(tile, piece, accumulator.retired());
        last_piece_unstored = false, tile = next;
    }
};
