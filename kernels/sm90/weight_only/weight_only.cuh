// The mixed-input kernel for BF16 tokens, and weights in any format as their checkpoint holds them. Each consumer warp
// decodes 16 rows of weights into registers. The four producer warps load weights (two), load tokens, and run the
// schedule.
#pragma once
#include "epilogue/cluster_sum.cuh"
#include "sm90/skeleton.cuh"
#include "sm90/weight_only/load_tokens.cuh"
#include "sm90/weight_only/load_weights.cuh"

// `Decoder` is CodeDecoder or GgufDecoder, `Loop` MmaLoop or WgmmaLoop, and `Output` ProductStore or GatedStore.
template <class Shape, template <class> class Decoder, template <class> class Loop, template <class, int> class Output,
          int CONSUMER_REGISTERS, int PRODUCER_REGISTERS>
struct WeightOnly : Shape {
    static constexpr int SLAB = Shape::ROWS, MIN_K_BLOCKS = 1, TOKEN_PRODUCERS = Shape::WEIGHT_WARPS,
                         VALUES = Shape::ROWS / 2;
    static constexpr int CONSUMER_WARPS = Shape::K_WAYS * Shape::CONSUMER_WARPS;
    using Store = Output<Shape, 1>;
    using Sum = ClusterSum<Shape::CONSUMER_WARPS, Shape::ROWS / 8>;

    static DEVICE void run(const WeightOnlyParams& params, const Maps& maps) {
        const int warp = warp_index();
        if (warp >= CONSUMER_WARPS) return produce(params, maps, warp - CONSUMER_WARPS);
        if (elect_one()) init_ring_barriers(params, warp);
        if constexpr (Shape::Type::HAS_GRID)
            for (int i = threadIdx.x; i < 256; i += 32 * CONSUMER_WARPS)
                ((u32*)(shared_bytes() + Shape::TABLE))[i] = IQ2_GRID.points[i];
        open_block(params.product);
        if (params.product.tiling.is_split()) cluster_wait();
        claim_registers<CONSUMER_REGISTERS>();
        wait_for_prior_kernel();
        multiply_tiles(params, warp % Shape::CONSUMER_WARPS, warp / Shape::CONSUMER_WARPS);
    }

   private:
    static DEVICE void init_ring_barriers(const WeightOnlyParams& params, int warp) {
#pragma unroll 1
        for (int stage = warp; stage < Shape::MOST_STAGES; stage += CONSUMER_WARPS) {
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
            if (producer == 1) warm_parameters(params);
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

    static DEVICE void multiply_tiles(const WeightOnlyParams& params, int warp, int way) {
        Loop<Shape> loop{WeightOnlyRing::of_weights<Shape>(params), WeightOnlyRing::of_tokens<Shape>(params)};
        TileQueue queue;
        u32 store_parity = 0;
        for (Work tile = queue.take(); tile.k_blocks; tile = queue.take()) {
            tile.batch = tile.group;  // as it was, but now in one register
            float sums[VALUES] = {};
            Decoder<Shape> decoder(rematerialized(params), tile, 16 * warp + rematerialized_lane() / 4);
            loop.multiply(decoder, tile, sums, way);
            if constexpr (Shape::K_WAYS > 1) {
                add_ways(sums, warp, way);
                if (way) continue;
            }
            decoder.template finish<VALUES>(rematerialized(params), tile, sums);
            Store{rematerialized(params.product), warp, store_parity}(tile, sums);
        }
        Store{params.product, warp, store_parity}.close();
    }

    // Into the first warpgroup's sums.
    static DEVICE void add_ways(float* sums, int warp, int way) {
        const u32 own = shared_base() + Shape::SECOND_SUMS + (32 * warp + lane_index()) * sizeof(float4);
        constexpr int FRAGMENT_BYTES = 32 * Shape::CONSUMER_WARPS * sizeof(float4);
#pragma unroll
        for (int i = 0; i < VALUES / 4; ++i) store_shared4_if(way, own + i * FRAGMENT_BYTES, sums + 4 * i);
        sync_warps(1 + warp, 2);
#pragma unroll
        for (int i = 0; i < VALUES / 4; ++i) {
            const float4 other = load_shared4(own + i * FRAGMENT_BYTES);
            sums[4 * i] += other.x, sums[4 * i + 1] += other.y, sums[4 * i + 2] += other.z, sums[4 * i + 3] += other.w;
        }
        pin<VALUES>(sums);
        sync_warps(1 + warp, 2);
    }
};
