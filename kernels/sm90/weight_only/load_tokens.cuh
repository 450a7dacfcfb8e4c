// The warp that fills the stages of tokens: by TMA, by gathering them for a gated kernel, or by rounding a few.
#pragma once
#include "sm90/mixed/tokens.cuh"
#include "sm90/tile_loads.cuh"
#include "sm90/weight_only/shape.cuh"

template <class Shape>
struct TokenStages {
    static constexpr int ELEMENTS = 64 * Shape::STAGE_CHUNKS;
    static constexpr bool MAY_ROUND = !Shape::GATED && Shape::ROWS <= 16;

    // A stage as TokenProducer sees it.
    struct Gathered {
        using Format = DecodedWeights<ELEMENTS>;
        static constexpr int ROWS = Shape::ROWS, TOKEN_BLOCK_BYTES = Shape::CHUNK_BYTES;
        static constexpr bool GATED = true, MAY_QUANTIZE = false, TOKENS_BY_TMA = false;
    };

    const Params& params;
    WeightOnlyRing ring;

    static DEVICE int arrivals() { return Shape::GATED ? 32 : 1; }

    DEVICE void fill(const Maps& maps, const Work& tile) {
        constexpr int IN_BLOCK = Shape::CHUNKS / Shape::STAGE_CHUNKS;
        const int begin = uniform(tile.k_begin) * IN_BLOCK, end = begin + tile.k_blocks * IN_BLOCK;
        if constexpr (Shape::GATED) return gather(tile, begin, end);
        if constexpr (MAY_ROUND) {
            if (params.a.dtype == FP32) return round<FP32>(tile, begin, end);
            if (params.a.dtype == FP16) return round<FP16>(tile, begin, end);
        }
        const Pipeline& pipeline = params.pipeline;
        const OperandPart<typename Shape::Format> part = {
            &maps.a, pipeline.a, pipeline.token_policy, 0, tile.m0, tile.batch, tile.rows, 0};
        const auto box = part.load(0);
#pragma unroll 1
        for (int index = begin; index < end; ++index, ring.advance()) {
            ring.wait_until_empty();
            if (elect_one()) {
                barrier_arrive_expecting(ring.full(), Shape::STAGE_CHUNKS * part.rows_loaded(0) * BLOCK_K);
#pragma unroll
                for (int chunk = 0; chunk < Shape::STAGE_CHUNKS; ++chunk)
                    tma_load(stage() + chunk * Shape::CHUNK_BYTES, *box.map,
                             {index * ELEMENTS + 64 * chunk, box.row, box.batch}, ring.full(), box.policy);
            }
            __syncwarp();
        }
    }

   private:
    DEVICE u32 stage() const { return shared_base() + ring.start(); }

    DEVICE void gather(const Tile& tile, int begin, int end) {
        const int lane = rematerialized_lane();
        TokenProducer<Gathered> tokens(rematerialized(params), tile, lane);
#pragma unroll 1
        for (int index = begin; index < end; ++index, ring.advance()) {
            ring.wait_until_empty();
            tokens.start(rematerialized(params), stage(), 0, index);
            barrier_arrive_after_copies(ring.full());
        }
    }

    // The first loads are under way while it waits for the stage.
    template <ElementType TYPE>
    DEVICE void round(const Tile& tile, int begin, int end) {
        constexpr int RUNS = ELEMENTS / RUN_LENGTH;
        const int rows = uniform(tile.rows);
#pragma unroll 1
        for (int index = begin; index < end; ++index, ring.advance()) {
#pragma unroll 1
            for (int top = 0; top < rows; top += 32 / RUNS) {
                const int lane = rematerialized_lane(), run = lane % RUNS, row = top + lane / RUNS;
                Run<TYPE> values;
                values.load_if(row < rows && (index * RUNS + run) * RUN_LENGTH < params.tiling.k,
                               params.a.row(tile.batch, tile.m0 + row), index * RUNS + run);
                ring.wait_until_empty();
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    const auto pair = [&](int i) {
                        return int(pack_bf16(values.value(8 * half + i), values.value(8 * half + i + 1)));
                    };
                    store_shared_words(stage() + run / 4 * Shape::CHUNK_BYTES + swizzled_chunk(row, run % 4 * 2 + half),
                                       {pair(0), pair(2), pair(4), pair(6)});
                }
            }
            fence_for_tma();
            arrive_for_warp(ring.full());
        }
    }
};

template <class Shape>
DEVICE void load_tokens(const WeightOnlyParams& params, const Maps& maps) {
    TokenStages<Shape> stages{params.product, WeightOnlyRing::of_tokens<Shape>(params)};
    TileQueue queue;
    Work tile = queue.take();
    wait_for_prior_kernel();
    // One warp speaks for the block. Not before the wait, or kernels could run ahead without limit.
    if (!params.product.pipeline.late_trigger) let_next_kernel_start();
    for (; tile.k_blocks; tile = queue.take()) stages.fill(maps, tile);
    let_next_kernel_start();
    finish_async_copies();
}
