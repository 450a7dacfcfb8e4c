// Few tokens. The weights take wgmma's 64-row side and the tokens its free side, so little is spent on padding.
#pragma once
#include "epilogue/cluster_sum.cuh"
#include "epilogue/fragment.cuh"
#include "sm90/product_16bit.cuh"
#include "sm90/skeleton.cuh"

template <class Format, int TOKENS, int WARPGROUPS>
struct Narrow : TileShape<Format, TOKENS, 64 * WARPGROUPS, 4 * WARPGROUPS> {
    using Shape = TileShape<Format, TOKENS, 64 * WARPGROUPS, 4 * WARPGROUPS>;
    static constexpr int SLAB = TOKENS, MIN_K_BLOCKS = 1, CONSUMER_REGISTERS = 0, PRODUCER_REGISTERS = 0,
                         FRAGMENTS = TOKENS / 8;
    static constexpr bool MAY_SHARE = false;
    using Loads = TileLoads<Narrow>;
    using Sum = ClusterSum<Shape::CONSUMER_WARPS, FRAGMENTS>;

    struct Part {
        float product[4 * FRAGMENTS], scales[4 * FRAGMENTS];
    };

    const Params& params;
    const int warp;
    StageRing<Shape> ring{params.pipeline};
    const StageRelease release{params.tiling};
    const u32 tokens = descriptor_start(ring.operands());
    const u32 weights = descriptor_start(ring.operands() + Shape::A_BYTES + warp / 4 * 64 * BLOCK_K);
    float accumulator[4 * FRAGMENTS];

    DEVICE Narrow(const Params& params, int warp) : params(params), warp(warp) {}

    static DEVICE void multiply_tiles(const Maps&, const Params& params, int warp) { Narrow(params, warp).run(); }

    DEVICE void run() {
        TileQueue queue;
        for (Work tile = queue.take(); tile.k_blocks; tile = queue.take()) {
            const FragmentStore<true> output(params, tile);
#pragma unroll
            for (float& value : accumulator) value = 0;
            // A step is mostly latency, which two blocks can share. But that holds their stages for longer, so it
            // waits until the tile's last loads are under way.
            const int paired =
                TOKENS <= 16 && Format::PARTS <= 1 ? smaller(tile.k_blocks, params.pipeline.stages) & ~1 : 0;
#pragma unroll 1
            for (int k = paired; k < tile.k_blocks; ++k) step<1>();
#pragma unroll 1
            for (int k = 0; k < paired; k += 2) step<2>();
            store(output);
        }
    }

    template <int BLOCKS>
    DEVICE void step() {
        Part parts[BLOCKS][Format::SCALED ? Format::PARTS : 1];
        int stages[BLOCKS];
#pragma unroll
        for (int b = 0; b < BLOCKS; ++b, ring.advance()) {
            stages[b] = ring.stage;
            ring.wait_until_full();
            start_block(parts[b], ring.stage * (Shape::STAGE_BYTES / DESCRIPTOR_UNIT));
        }
#pragma unroll
        for (int b = 0; b < BLOCKS; ++b) {
            finish_product<TOKENS>(Format::SCALED ? parts[b][0].product : accumulator);
            __syncwarp();
            release(stages[b]);
#pragma unroll
            for (int part = 0; part < Format::PARTS; ++part) {
                pin<4 * FRAGMENTS>(parts[b][part].product);
#pragma unroll
                for (int i = 0; i < 4 * FRAGMENTS; ++i)
                    accumulator[i] = fmaf(parts[b][part].product[i], parts[b][part].scales[i], accumulator[i]);
            }
        }
    }

    DEVICE void start_block(Part* parts, u32 offset) {
        if constexpr (Format::SCALED) {
            constexpr int PART_K = BLOCK_K / Format::PARTS;
#pragma unroll
            for (int part = 0; part < Format::PARTS; ++part, offset += PART_K / DESCRIPTOR_UNIT)
                start_e4m3_product<TOKENS, PART_K>(parts[part].product, weights + offset, tokens + offset);
#pragma unroll
            for (int part = 0; part < Format::PARTS; ++part)
                read_scales(parts[part].scales, ring.scales() + part * Shape::PART_SCALE_BYTES);
        } else {
            Product16Bit(params, params.pipeline.b, params.pipeline.a)
                .start<TOKENS>(accumulator, weights + offset, tokens + offset, true);
        }
    }

    DEVICE void read_scales(float* scales, u32 from) const {
        const int row = 16 * warp + lane_index() / 4;
        const u32 own = from + (TOKENS + (Shape::SCALE_RUNS > 1 ? row / Shape::SCALE_RUN : 0)) * sizeof(float);
        const float upper = load_shared(own),
                    lower = Shape::SCALE_RUN > 1 ? upper : load_shared(own + 8 * sizeof(float));
#pragma unroll
        for (int i = 0; i < FRAGMENTS; ++i, scales += 4) {
            const float2 pair = load_shared2(from + (8 * i + lane_index() % 4 * 2) * sizeof(float));
            scales[0] = pair.x * upper, scales[1] = pair.y * upper, scales[2] = pair.x * lower,
            scales[3] = pair.y * lower;
        }
    }

    DEVICE void store(const FragmentStore<true>& output) const {
        const Sum total = cluster_sum_of<Sum>(params);
        if (!params.tiling.is_split() && params.epilogue.plain) {
#pragma unroll
            for (int i = 0; i < FRAGMENTS; ++i)
                output.plain(
                    8 * i, 16 * warp,
                    {accumulator[4 * i], accumulator[4 * i + 1], accumulator[4 * i + 2], accumulator[4 * i + 3]});
            return;
        }
        if (params.tiling.is_split())
            total.exchange(warp, accumulator);
        else
            total.keep(warp, accumulator);
        total.drain(
            warp, [&](int source_warp, int index, float4 fragment) { output(8 * index, 16 * source_warp, fragment); });
    }
};
