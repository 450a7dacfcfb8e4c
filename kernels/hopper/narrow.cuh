// Few tokens. The weights take wgmma's 64-row side and the tokens its free side, so little is spent on padding.
#pragma once
#include "epilogue/cluster_sum.cuh"
#include "epilogue/fragment.cuh"
#include "hopper/skeleton.cuh"
#include "ptx/wgmma.cuh"

template <int TOKENS, int WARPGROUPS>
struct Narrow : TileShape<TOKENS, 64 * WARPGROUPS, 4 * WARPGROUPS> {
    static constexpr int MIN_K_BLOCKS = 1, MATH_REGISTERS = 0, HELPER_REGISTERS = 0, FRAGMENTS = TOKENS / 8;
    static constexpr bool MAY_SHARE = false;
    static_assert(Narrow::SCALE_RUNS == 1, "a tile lies in one block of weight scales");
    using Sum = ClusterSum<4 * WARPGROUPS, FRAGMENTS>;

    static DEVICE void multiply_tiles(const Maps&, const Params& params, int warp) {
        StageRing<Narrow> ring{params.staging};
        const StageRelease release(params.tiling);
        const u32 tokens = descriptor_start(ring.operands());
        const u32 weights = descriptor_start(ring.operands() + Narrow::A_BYTES + warp / 4 * 64 * BLOCK_K);
        TileQueue queue;
        for (Tile tile = queue.take(); tile.k_blocks; tile = queue.take()) {
            float block[4 * FRAGMENTS], sum[4 * FRAGMENTS] = {};
#pragma unroll 1
            for (int k = 0; k < tile.k_blocks; ++k, ring.advance()) {
                const u32 offset = ring.stage * (Narrow::STAGE_BYTES / DESCRIPTOR_UNIT);
                ring.wait_until_full();
                start_block_product<TOKENS>(block, weights + offset, tokens + offset);
                const float weight_scale = load_shared(ring.weight_scales());
                float2 scales[FRAGMENTS];
#pragma unroll
                for (int i = 0; i < FRAGMENTS; ++i) {
                    scales[i] = load_shared2(ring.token_scales() + (8 * i + lane_index() % 4 * 2) * sizeof(float));
                    scales[i].x *= weight_scale, scales[i].y *= weight_scale;
                }
                finish_block_product(block);
                __syncwarp();
                release(ring.stage);
#pragma unroll
                for (int i = 0; i < 4 * FRAGMENTS; ++i)
                    sum[i] = fmaf(block[i], i % 2 ? scales[i / 4].y : scales[i / 4].x, sum[i]);
            }
            store(params, tile, warp, sum);
        }
    }

    static DEVICE void store(const Params& params, const Tile& tile, int warp, const float* sum) {
        const Sum total = cluster_sum_of<Sum>(params);
        if (total.splits > 1)
            total.exchange(warp, sum);
        else
            total.keep(warp, sum);
        total.drain(warp, [&](int source_warp, int index, float4 fragment) {
            finish_transposed_fragment(params, tile, 8 * index, 16 * source_warp, fragment);
        });
    }
};
