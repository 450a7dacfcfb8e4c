// Few tokens. The weights take wgmma's 64-row side and the tokens its free side, so little is spent on padding.
#pragma once
#include "epilogue/cluster_sum.cuh"
#include "epilogue/fragment.cuh"
#include "epilogue/plain.cuh"
#include "hopper/skeleton.cuh"
#include "ptx/wgmma.cuh"

template <int TOKENS, int WARPGROUPS>
struct Narrow : TileShape<TOKENS, 64 * WARPGROUPS, 4 * WARPGROUPS> {
    using Shape = TileShape<TOKENS, 64 * WARPGROUPS, 4 * WARPGROUPS>;
    static constexpr int SLAB = TOKENS, MIN_K_BLOCKS = 1, MATH_REGISTERS = 0, HELPER_REGISTERS = 0,
                         FRAGMENTS = TOKENS / 8;
    static constexpr bool MAY_SHARE = false;
    static_assert(Shape::SCALE_RUNS == 1, "a tile lies in one block of weight scales");
    using Sum = ClusterSum<Shape::MATH_WARPS, FRAGMENTS>;

    const Params& params;
    const int warp;
    StageRing<Shape> ring{params.staging};
    const StageRelease release{params.tiling};
    const u32 tokens = descriptor_start(ring.operands());
    const u32 weights = descriptor_start(ring.operands() + Shape::A_BYTES + warp / 4 * 64 * BLOCK_K);
    float sum[4 * FRAGMENTS];

    DEVICE Narrow(const Params& params, int warp) : params(params), warp(warp) {}

    static DEVICE void multiply_tiles(const Maps&, const Params& params, int warp) { Narrow(params, warp).run(); }

    DEVICE void run() {
        TileQueue queue;
        for (Tile tile = queue.take(); tile.k_blocks; tile = queue.take()) {
            const PlainStore plain(params, tile);
#pragma unroll
            for (float& value : sum) value = 0;
            // A step is mostly latency, which two blocks can share. But that holds their stages for longer, so it
            // waits until the tile's last loads are under way.
            const int paired = TOKENS <= 16 ? smaller(tile.k_blocks, params.staging.stages) & ~1 : 0;
#pragma unroll 1
            for (int k = paired; k < tile.k_blocks; ++k) step<1>();
#pragma unroll 1
            for (int k = 0; k < paired; k += 2) step<2>();
            store(tile, plain);
        }
    }

    template <int BLOCKS>
    DEVICE void step() {
        float blocks[BLOCKS][4 * FRAGMENTS];
        float2 scales[BLOCKS][FRAGMENTS];
        int stages[BLOCKS];
#pragma unroll
        for (int b = 0; b < BLOCKS; ++b, ring.advance()) {
            stages[b] = ring.stage;
            const u32 offset = ring.stage * (Shape::STAGE_BYTES / DESCRIPTOR_UNIT);
            ring.wait_until_full();
            start_block_product<TOKENS>(blocks[b], weights + offset, tokens + offset);
            const float weight_scale = load_shared(ring.weight_scales());
#pragma unroll
            for (int i = 0; i < FRAGMENTS; ++i) {
                const float2 pair = load_shared2(ring.token_scales() + (8 * i + lane_index() % 4 * 2) * sizeof(float));
                scales[b][i] = {pair.x * weight_scale, pair.y * weight_scale};
            }
        }
#pragma unroll
        for (int b = 0; b < BLOCKS; ++b) {
            finish_block_product(blocks[b]);
            __syncwarp();
            release(stages[b]);
#pragma unroll
            for (int i = 0; i < 4 * FRAGMENTS; ++i)
                sum[i] = fmaf(blocks[b][i], i % 2 ? scales[b][i / 4].y : scales[b][i / 4].x, sum[i]);
        }
    }

    DEVICE void store(const Tile& tile, const PlainStore& plain) const {
        const Sum total = cluster_sum_of<Sum>(params);
        if (total.splits == 1 && params.epilogue.plain) {
#pragma unroll
            for (int i = 0; i < FRAGMENTS; ++i)
                plain.transposed_fragment(8 * i, 16 * warp,
                                          {sum[4 * i], sum[4 * i + 1], sum[4 * i + 2], sum[4 * i + 3]});
            return;
        }
        if (total.splits > 1)
            total.exchange(warp, sum);
        else
            total.keep(warp, sum);
        total.drain(warp, [&](int source_warp, int index, float4 fragment) {
            if (params.epilogue.plain)
                plain.transposed_fragment(8 * index, 16 * source_warp, fragment);
            else
                finish_transposed_fragment(params, tile, 8 * index, 16 * source_warp, fragment);
        });
    }
};
