// The kernel for what TMA cannot put into a stage as it lies: FP4 weights, and tokens to be gathered or quantised. As
// in the narrow kernel, the weights take wgmma's 64-row side. A tile's wgmmas are only as wide as its live rows need.
#pragma once
#include "epilogue/cluster_sum.cuh"
#include "sm90/mixed/fp4_accumulator.cuh"
#include "sm90/mixed/loads.cuh"
#include "sm90/mixed/producer.cuh"
#include "sm90/skeleton.cuh"

// `Output` is ProductStore or GatedStore.
template <class Shape, template <class, int> class Output, int CONSUMER_REGISTERS_, int PRODUCER_REGISTERS_>
struct MixedInput : Shape {
    static constexpr int SLABS = Shape::SLABS, WIDTH_STEP = Shape::ROWS > 128 ? 48 : round_up(Shape::ROWS / 4, 8);
    static constexpr int SLAB = Shape::ROWS, MIN_K_BLOCKS = 1;
    static constexpr int CONSUMER_REGISTERS = CONSUMER_REGISTERS_, PRODUCER_REGISTERS = PRODUCER_REGISTERS_;
    static constexpr bool MAY_SHARE = false;
    using Loads = MixedLoads<Shape>;
    using Store = Output<Shape, SLABS>;
    using Sum = ClusterSum<Shape::CONSUMER_WARPS, SLABS * Shape::ROWS / 8>;

    const Params& params;
    StageRing<Shape> ring{params.pipeline};
    MixedAccumulator<Shape> accumulator;
    u32 store_parity = 0;  // all that a store keeps from tile to tile

    DEVICE MixedInput(const Params& params, int warp) : params(params), accumulator{{{params, warp}}} {}

    static DEVICE void produce(const Params& params, int producer) { produce_stages<Shape>(params, producer); }
    static DEVICE void multiply_tiles(const Maps&, const Params& params, int warp) { MixedInput(params, warp).run(); }

    DEVICE void run() {
        TileQueue queue;
        for (Work tile = queue.take(); tile.k_blocks; tile = queue.take()) {
            tile.batch = tile.group;  // as it was, but now in one register
#pragma unroll
            for (int i = 0; i < SLABS * accumulator.VALUES; ++i)
                accumulator.values[i / accumulator.VALUES][i % accumulator.VALUES] = 0;
            multiply_tile<WIDTH_STEP>(tile, uniform(tile.rows));
            Store{rematerialized(params), accumulator.warp, store_parity}(tile, accumulator.values[0]);
        }
        Store{params, accumulator.warp, store_parity}.close();
    }

    template <int WIDTH>
    DEVICE void multiply_tile(const Work& tile, int rows) {
        constexpr int WIDER = WIDTH + WIDTH_STEP < Shape::ROWS ? WIDTH + WIDTH_STEP : Shape::ROWS;
        if constexpr (WIDTH < Shape::ROWS)
            if (rows > WIDTH) return multiply_tile<WIDER>(tile, rows);
#pragma unroll 1
        for (int k = 0; k < tile.k_blocks;) {
            ring.wait_until_full();
            if constexpr (Shape::EXPANDS_AHEAD)
                if (const int stages = accumulator.template add_while_folded<WIDTH>(ring, tile.k_blocks - k)) {
                    k += stages;
                    continue;
                }
            accumulator.template add<WIDTH>(ring.operands(), ring.scales(), tile, tile.k_begin + k);
            if (Shape::Format::FP4) fence_for_tma();  // it refills the codes, which ordinary loads have read
            arrive_for_warp(ring.empty());
            ++k, ring.advance();
        }
        accumulator.template finish<WIDTH>();
    }
};
