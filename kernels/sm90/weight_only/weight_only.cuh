// The mixed-input kernel for BF16 tokens, and weights in any format as their checkpoint holds them. A warpgroup decodes
// 64 rows of weights into wgmma's registers while the tensor cores multiply the chunk before. Scales go into the
// decoded values, so nothing is promoted. Its four producer warps load tokens, load weights (two), and run the
// schedule.
#pragma once
#include "epilogue/cluster_sum.cuh"
#include "sm90/skeleton.cuh"
#include "sm90/weight_only/decoder.cuh"
#include "sm90/weight_only/load_tokens.cuh"
#include "sm90/weight_only/load_weights.cuh"

// `Output` is ProductStore or GatedStore.
template <class Shape, template <class, int> class Output, int CONSUMER_REGISTERS, int PRODUCER_REGISTERS>
struct WeightOnly : Shape {
    static constexpr int SLAB = Shape::ROWS, MIN_K_BLOCKS = 1, TOKEN_PRODUCERS = Shape::WEIGHT_WARPS,
                         VALUES = Shape::ROWS / 2;
    // A tile's wgmmas are only as wide as its live rows need.
    static constexpr int WIDTH_STEP = Shape::ROWS < 64 ? Shape::ROWS : Shape::ROWS / 4;
    // Where registers are short, there are enough other warpgroups to fill in.
    static constexpr int BUFFERS =
        Shape::Type::IS_GGUF || Shape::COLUMNS == 64 || (!Shape::GATED && Shape::ROWS > 32 && Shape::ROWS < 256) ? 2
                                                                                                                 : 1;
    static constexpr bool FETCHES = !Shape::Type::IS_GGUF;
    using Store = Output<Shape, 1>;
    using Sum = ClusterSum<Shape::CONSUMER_WARPS, Shape::ROWS / 8>;

    const WeightOnlyParams& params;
    const int warp;
    WeightOnlyRing panels = WeightOnlyRing::of_weights<Shape>(params),
                   stages = WeightOnlyRing::of_tokens<Shape>(params);
    float sums[VALUES];
    u32 store_parity = 0;

    DEVICE WeightOnly(const WeightOnlyParams& params, int warp) : params(params), warp(warp) {}

    static DEVICE void run(const WeightOnlyParams& params, const Maps& maps) {
        const int warp = warp_index();
        if (warp >= Shape::CONSUMER_WARPS) return produce(params, maps, warp - Shape::CONSUMER_WARPS);
        if (elect_one()) init_ring_barriers(params, warp);
        if constexpr (Shape::Type::HAS_GRID)
            for (int i = threadIdx.x; i < 256; i += 32 * Shape::CONSUMER_WARPS)
                ((u32*)(shared_bytes() + Shape::TABLE))[i] = IQ2_GRID.points[i];
        open_block(params.product);
        if (params.product.tiling.is_split()) cluster_wait();
        claim_registers<CONSUMER_REGISTERS>();
        wait_for_prior_kernel();
        WeightOnly(params, warp).multiply_tiles();
    }

   private:
    static DEVICE void init_ring_barriers(const WeightOnlyParams& params, int warp) {
#pragma unroll 1
        for (int stage = warp; stage < Shape::MOST_STAGES; stage += Shape::CONSUMER_WARPS) {
            const auto init = [&](WeightOnlyRing ring, int arrivals) {
                ring.stage = stage;
                if (stage < ring.stages)
                    barrier_init(ring.full(), arrivals), barrier_init(ring.empty(), Shape::CONSUMER_WARPS);
            };
            init(WeightOnlyRing::of_weights<Shape>(params),
                 (32 * Shape::HAS_COPIES + Shape::BY_TMA) * Shape::WEIGHT_WARPS);
            init(WeightOnlyRing::of_tokens<Shape>(params), TokenStages<Shape>::arrivals());
        }
        barrier_init_fence();
    }

    static DEVICE void produce(const WeightOnlyParams& params, const Maps& maps, int producer) {
        const Params& product = params.product;
        give_up_registers<PRODUCER_REGISTERS>();
        if (producer < Shape::WEIGHT_WARPS) {
            if (Shape::BY_TMA && producer == 1 && elect_one()) prefetch_map(maps.b.full_box);
            if (producer == 0 && elect_one()) init_other_barriers<WeightOnly>(product);
            if (producer == 1)
                warm_parameters(product),
                    warm_parameters(*(const Params*)((const char*)(&params + 1) - sizeof(Params)));
            open_block(product);
            load_weights<Shape>(params, maps, producer);
        } else if (producer == Shape::WEIGHT_WARPS) {
            if (!Shape::GATED && product.a.dtype == BF16 && elect_one())
                prefetch_map(product.tiling.m < Shape::ROWS ? maps.a.short_box : maps.a.full_box);
            open_block(product);
            load_tokens<Shape>(params, maps);
        } else {
            schedule_tiles<WeightOnly>(product);
            if (!Shape::GATED && product.groups.zero_padding) wait_for_prior_kernel(), zero_padding(product);
        }
        // A warp that arrives and then exits without waiting hangs the barrier.
        if (product.tiling.is_split()) cluster_wait();
    }

    DEVICE void multiply_tiles() {
        TileQueue queue;
        for (Work tile = queue.take(); tile.k_blocks; tile = queue.take()) {
            tile.batch = tile.group;  // as it was, but now in one register
#pragma unroll
            for (float& sum : sums) sum = 0;
            PanelDecoder<Shape> decoder(rematerialized(params), tile, 16 * warp + rematerialized_lane() / 4);
            if constexpr (Shape::Type::HAS_USUAL_WAY)
                decoder.is_usual() ? multiply<true>(decoder, tile) : multiply<false>(decoder, tile);
            else
                multiply<false>(decoder, tile);
            decoder.template finish<VALUES>(rematerialized(params), tile, sums);
            Store{rematerialized(params.product), warp, store_parity}(tile, sums);
        }
        Store{params.product, warp, store_parity}.close();
    }

    template <bool USUAL>
    DEVICE void multiply(PanelDecoder<Shape>& decoder, const Work& tile) {
        const int rows = uniform(tile.rows), k_begin = uniform(tile.k_begin);
        u32 registers[BUFFERS][16] = {}, last_stage = 0;  // the barrier that frees it
        const auto open_panel = [&](int k) {
            panels.wait_until_full();
            decoder.template open<USUAL>(panels.start(), k_begin + k);
            decoder.template fetch<USUAL>(0);
        };
        pin<VALUES>(sums);
        if (FETCHES) open_panel(0);
#pragma unroll 1
        for (int k = 0; k < tile.k_blocks; ++k) {
            if (!FETCHES) open_panel(k);
#pragma unroll
            for (int chunk = 0; chunk < Shape::CHUNKS; ++chunk) {
                const int in_stage = chunk % Shape::STAGE_CHUNKS;
                if (BUFFERS == 1) finish_products(), pin<16>(registers[0]);
                decoder.template decode<USUAL>(registers[chunk % BUFFERS], chunk);
                pin<16>(registers[chunk % BUFFERS]);
                if (chunk < Shape::CHUNKS - 1) {
                    decoder.template fetch<USUAL>(chunk + 1);
                } else {
                    if (Shape::BY_TMA) fence_for_tma();  // it refills the codes, which ordinary loads have read
                    arrive_for_warp(panels.empty()), panels.advance();
                    if (FETCHES && k + 1 < tile.k_blocks) open_panel(k + 1);
                }
                // Its branch keeps ptxas from moving the next wait into the decoding.
                if (in_stage == 0) stages.wait_until_full();
                if (Shape::GATED && in_stage == 0) fence_for_tma();  // ordinary copies have filled it
                if (BUFFERS == 2) finish_products(), pin<16>(registers[(chunk + 1) % 2]);
                if (in_stage == 0 && last_stage) arrive_for_warp(last_stage);
                start<WIDTH_STEP>(rows, registers[chunk % BUFFERS],
                                  descriptor_start(shared_base() + stages.start() + in_stage * Shape::CHUNK_BYTES));
                if (in_stage == Shape::STAGE_CHUNKS - 1) last_stage = stages.empty(), stages.advance();
            }
        }
        finish_product<Shape::ROWS>(sums);
        pin<16>(registers[BUFFERS - 1]);
        arrive_for_warp(last_stage);
    }

    template <int WIDTH>
    DEVICE void start(int rows, u32 (&weights)[16], u32 tokens) {
        if constexpr (WIDTH < Shape::ROWS)
            if (rows > WIDTH) return start<WIDTH + WIDTH_STEP>(rows, weights, tokens);
        start_bf16_product<WIDTH>(sums, weights, tokens);
    }
};
