// Stores a mixed-input kernel's accumulator as a product's output.
#pragma once
#include "epilogue/cluster_sum.cuh"
#include "epilogue/fragment.cuh"
#include "sm90/skeleton.cuh"

template <class Shape, int SLABS>
struct ProductStore {
    static constexpr int FRAGMENTS = Shape::ROWS / 8, AT_ONCE = common_divisor(SLABS * FRAGMENTS, 2);
    using Sum = ClusterSum<Shape::CONSUMER_WARPS, SLABS * FRAGMENTS>;
    using Round = ClusterSum<Shape::CONSUMER_WARPS, AT_ONCE>;
    static constexpr int UNSPLIT_BYTES = Round::FRAGMENTS * Round::FRAGMENT_BYTES;
    const Params& params;
    const int warp;

    DEVICE ProductStore(const Params& params, int warp, u32&) : params(params), warp(warp) {}

    DEVICE void operator()(const Tile& tile, const float* sums) const {
        const FragmentStore<true> output(params, tile, rematerialized_lane());
        if (params.tiling.is_split()) {
            const Sum total = cluster_sum_of<Sum>(params);
            wait_until_mailboxes_are_free(params);
            total.exchange(warp, sums);
            return total.drain(warp, [&](int source_warp, int index, float4 fragment) {
                output(row_of(index), column_of(source_warp, index), fragment);
            });
        }
        const int rows = uniform(tile.rows);
        if constexpr (FRAGMENTS > 2)
            if (params.epilogue.plain) return by_sectors(tile, rows, sums);
        if (params.epilogue.plain) {
#pragma unroll
            for (int i = 0; i < SLABS * FRAGMENTS; ++i, sums += 4)
                if (row_of(i) < rows) output.plain(row_of(i), column_of(warp, i), {sums[0], sums[1], sums[2], sums[3]});
            return;
        }
        // By way of shared memory, which keeps the long epilogue to one copy.
        const Round round = cluster_sum_of<Round>(params);
#pragma unroll 1
        for (int first = 0; first < SLABS * FRAGMENTS; first += AT_ONCE) {
            if (row_of(first) >= rows) continue;
#pragma unroll
            for (int i = 0; i < SLABS * FRAGMENTS; ++i)
                store_shared4_if(first == i - i % AT_ONCE, round.slot(i % AT_ONCE * Shape::CONSUMER_WARPS + warp),
                                 sums + 4 * i);
            round.drain(warp, [&](int, int index, float4 fragment) {
                output.by_quads(row_of(first + index), column_of(warp, first + index), fragment);
            });
        }
    }

    DEVICE void close() const {}

   private:
    // Two fragments at a time are transposed through the warp's staging, so that two lanes write a row's 32 bytes.
    DEVICE void by_sectors(const Tile& tile, int rows, const float* sums) const {
        const View& d = params.epilogue.d;
        const int lane = rematerialized_lane();
        const u32 staging = shared_base() + params.pipeline.scratch_offset + warp * AT_ONCE * Round::FRAGMENT_BYTES;
        const auto place = [&](int row, int half) { return staging + 32 * row + 16 * (half ^ row / 4 % 2); };
        const u32 in = place(lane / 16 * 8 + lane % 8, lane / 8 % 2), out = place(lane / 2, lane % 2);
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            const int column = tile.n0 + column_of(warp, slab * FRAGMENTS) + lane % 2 * 8;
            const int own_rows = column < params.tiling.n ? rows - lane / 2 : 0;
            char* to = d.row(tile.batch, tile.m0 + lane / 2) + column * sizeof(u16);
#pragma unroll
            for (int top = 0; top < Shape::ROWS; top += 16, sums += 8, to += 16 * d.row_stride) {
                if (top >= rows) continue;
                const auto pair = [&](int i) { return pack_16bit(d.dtype, sums[2 * i], sums[2 * i + 1]); };
                __syncwarp();
                store_matrices_transposed(in, pair(0), pair(1), pair(2), pair(3));
                __syncwarp();
                const int4 words = load_shared_words(out);
                if (top < own_rows) *(int4*)to = words;
            }
        }
    }

    static DEVICE int row_of(int index) { return index % FRAGMENTS * 8; }
    static DEVICE int column_of(int warp, int index) {
        return (warp / 4 * SLABS + index / FRAGMENTS) * 64 + warp % 4 * 16;
    }
};
