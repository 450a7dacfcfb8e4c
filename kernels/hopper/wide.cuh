// Many tokens. Each warpgroup owns 64 rows of the tile, and multiplies them in PIECES runs of WIDTH columns.
#pragma once
#include "epilogue/cluster_sum.cuh"
#include "epilogue/plain.cuh"
#include "epilogue/slab.cuh"
#include "hopper/skeleton.cuh"
#include "ptx/wgmma.cuh"

template <int WARPGROUPS, int WIDTH, int PIECES, int MATH_REGISTERS_, int HELPER_REGISTERS_>
struct Wide : TileShape<64 * WARPGROUPS, WIDTH * PIECES, 4 * WARPGROUPS> {
    using Shape = TileShape<64 * WARPGROUPS, WIDTH * PIECES, 4 * WARPGROUPS>;
    using Sum = ClusterSum<Shape::MATH_WARPS, Shape::COLUMNS / 8>;
    // A tile's first and last steps are different code.
    static constexpr int MIN_K_BLOCKS = 2, MATH_REGISTERS = MATH_REGISTERS_, HELPER_REGISTERS = HELPER_REGISTERS_;
    static constexpr bool MAY_SHARE = true;
    static constexpr int SLAB = 64, PIECE_VALUES = WIDTH / 2;

    struct Scales {
        float token[2], weight[Shape::SCALE_RUNS];
    };

    const Maps& maps;
    const Params& params;
    const int warp;
    StageRing<Shape> ring{params.staging};
    const StageRelease release{params.tiling};
    const SlabStore<WIDTH> slab{shared_base() + params.staging.scratch_offset + warp * SlabStore<WIDTH>::BYTES};
    const u32 tokens = descriptor_start(ring.operands() + warp / 4 * 64 * BLOCK_K);
    const u32 weights = descriptor_start(ring.operands() + Shape::A_BYTES);
    TileQueue queue;
    Tile tile, next;
    Scales upcoming;
    bool last_piece_unstored = false;
    float sum[PIECES * PIECE_VALUES];

    DEVICE Wide(const Maps& maps, const Params& params, int warp) : maps(maps), params(params), warp(warp) {}

    static DEVICE void multiply_tiles(const Maps& maps, const Params& params, int warp) {
        Wide(maps, params, warp).run();
    }

    DEVICE void run() {
        open_next_tile();
        while (next.k_blocks) {
            if (uniform(next.rows) <= warp / 4 * 64 && params.tiling.splits == 1) {
                pass_over_tile();
                continue;
            }
            const int k_blocks = next.k_blocks;
            step(Flag<true>{}, Flag<false>{});
#pragma unroll 2
            for (int k = 2; k < k_blocks; ++k) step(Flag<false>{}, Flag<false>{});
            step(Flag<false>{}, Flag<true>{});
            if (params.epilogue.tma_store)
                last_piece_unstored = true;
            else if (params.tiling.splits > 1)
                store_cluster_sum();
            else
                slab.template by_quads<PIECES>(params, tile, 16 * warp, sum);
        }
        store_last_piece();
        slab.wait_until_free();
    }

    // One K block. Whatever can wait is done while the tensor cores are busy: storing a finished piece, of the
    // tile before too, and waiting for the next stage and its scales.
    template <class First, class Last>
    DEVICE void step(First, Last) {
        const int stage = ring.stage;
        const u32 offset = stage * (Shape::STAGE_BYTES / DESCRIPTOR_UNIT);
        const Scales scales = upcoming;
        ring.advance();
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            float block[PIECE_VALUES];
            start_block_product<WIDTH>(block, tokens + offset,
                                       weights + offset + piece * WIDTH * BLOCK_K / DESCRIPTOR_UNIT);
            if (First::value && piece == 0) store_last_piece(), tile = next;
            if (Last::value && piece > 0 && params.epilogue.tma_store) store_piece(piece - 1);
            if (piece == PIECES - 1) Last::value ? open_next_tile() : open_stage();
            finish_block_product(block);
            if (piece == PIECES - 1) release(stage);
#pragma unroll
            for (int i = 0; i < PIECE_VALUES; ++i) {
                const int at = piece * PIECE_VALUES + i;
                const float scale = scales.token[i / 2 % 2] * scales.weight[at / 4 * 8 / Shape::SCALE_RUN];
                sum[at] = fmaf(block[i], scale, First::value ? 0.0f : sum[at]);
                // Else the compiler delays these past the next barrier wait, and spills.
                asm volatile("" : "+f"(sum[at])::"memory");
            }
        }
    }

    // This warpgroup has no live row in the tile, but the stages still count on its release.
    DEVICE void pass_over_tile() {
        store_last_piece();
#pragma unroll 1
        for (int k = 0; k < next.k_blocks; ++k, ring.advance()) {
            ring.wait_until_full();
            __syncwarp();
            release(ring.stage);
        }
        open_next_tile();
    }

    DEVICE void open_next_tile() {
        next = queue.take();
        if (next.k_blocks) open_stage();
    }

    DEVICE void open_stage() {
        ring.wait_until_full();
#pragma unroll
        for (int i = 0; i < Shape::SCALE_RUNS; ++i) upcoming.weight[i] = load_shared(ring.weight_scales() + 4 * i);
#pragma unroll
        for (int i = 0; i < 2; ++i)
            upcoming.token[i] = load_shared(ring.token_scales() + 4 * (16 * warp + 8 * i + lane_index() / 4));
    }

    DEVICE void store_piece(int piece) {
        const Corner corner = {tile.n0 + piece * WIDTH, tile.m0 + 16 * warp, tile.batch};
        const int rows = uniform(tile.rows) - 16 * warp;
        if (rows <= 0) return;
        slab.stage(params.epilogue.d.dtype, sum + piece * PIECE_VALUES);
        if (rows >= 16 || params.groups.kind == UNGROUPED)
            slab.by_tma(maps.d, corner, params.staging.output_policy);
        else
            slab.by_rows(params, corner, rows);
    }

    DEVICE void store_last_piece() {
        if (last_piece_unstored) store_piece(PIECES - 1);
        last_piece_unstored = false;
    }

    DEVICE void store_cluster_sum() {
        const Sum total = cluster_sum_of<Sum>(params);
        wait_until_mailboxes_are_free(params);
        total.exchange(warp, sum);
        const PlainStore plain(params, tile);
        total.drain(warp, [&](int source_warp, int index, float4 fragment) {
            if (params.epilogue.plain)
                plain.fragment(16 * source_warp, 8 * index, fragment);
            else
                finish_fragment(params, tile, 16 * source_warp, 8 * index, fragment);
        });
    }
};
