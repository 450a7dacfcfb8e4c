// The gate and up product for many tokens, with the activation and its quantiser. As in the wide kernel, each warpgroup
// owns 64 tokens, and with only that many in a tile of E4M3 the two take a piece each.
#pragma once
#include "sm90/skeleton.cuh"
#include "sm90/wide_accumulator.cuh"
#include "sm90/wide_gated/gather.cuh"
#include "sm90/wide_gated/loads.cuh"
#include "sm90/wide_gated/store.cuh"

template <class Format, int CONSUMER_REGISTERS_, int PRODUCER_REGISTERS_>
struct WideGated : WideGatedShape<Format> {
    using Shape = WideGatedShape<Format>;
    using Loads = WideGatedLoads<Shape>;
    using Store = WideGatedStore<Shape>;
    static constexpr int WIDTH = 128, SLAB = 64, MIN_K_BLOCKS = 1;
    static constexpr int CONSUMER_REGISTERS = CONSUMER_REGISTERS_, PRODUCER_REGISTERS = PRODUCER_REGISTERS_;
    static constexpr bool MAY_SHARE = true;

    const Params& params;
    const int warp;
    StageRing<Shape> ring{params.pipeline};
    const StageRelease release{params.tiling};
    const u32 first_stage = descriptor_start(ring.operands());
    const u32 own_scale = kept((16 * warp + lane_index() / 4) * sizeof(float));
    WideAccumulator<Shape, WIDTH> accumulator{params};
    bool is_gathered = false;

    DEVICE WideGated(const Params& params, int warp) : params(params), warp(warp) {}

    static DEVICE void produce(const Params& params, int producer) { gather_slabs<Shape>(params, producer); }
    static DEVICE void multiply_tiles(const Maps&, const Params& params, int warp) { WideGated(params, warp).run(); }

    DEVICE void run() {
        TileQueue queue;
        for (Work tile = queue.take(); tile.k_blocks; tile = queue.take()) {
            const int rows = uniform(tile.rows);
            const bool is_halved = Format::SCALED && rows <= SLAB;
            is_gathered = Shape::gathers(params, rows);
#pragma unroll
            for (float& value : accumulator.values) value = 0;
            if (is_halved)
                multiply<Format::SCALED>(tile.k_blocks);
            else if (Format::SCALED || rows > warp / 4 * SLAB)
                multiply<false>(tile.k_blocks);
            else
                pass_over(ring, release, tile.k_blocks);
            Store{rematerialized(params), tile, accumulator.values, warp, is_halved}.run();
        }
    }

    template <bool HALVED>
    DEVICE void multiply(int k_blocks) {
        open_stage<HALVED>();
#pragma unroll(Format::SCALED && !HALVED ? 2 : 1)
        for (int left = k_blocks; left > 0; --left) {
            const int stage = ring.stage;
            const StagePlace at = place<HALVED>();
            accumulator.begin_step();
            ring.advance();
#pragma unroll
            for (int piece = HALVED; piece < accumulator.PIECES; ++piece) {
                const bool is_last = piece == accumulator.PIECES - 1;
                accumulator.template add<false>(
                    at, piece, [] {},
                    [&] {
                        if (is_last && left > 1) open_stage<HALVED>();
                    },
                    [&] {
                        if (is_last) release(stage);
                    });
            }
        }
    }

    template <bool HALVED>
    DEVICE StagePlace place() const {
        return place_in_stage<Shape, WIDTH, HALVED>(ring, first_stage, own_scale, warp);
    }

    template <bool HALVED>
    DEVICE void open_stage() {
        ring.wait_until_full();
        if (is_gathered) fence_for_tma();  // wgmma reads the gathered tokens in the async proxy
        accumulator.open(place<HALVED>());
    }
};
