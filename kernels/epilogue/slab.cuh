// Stores a warp's slab of 16 rows x WIDTH columns through the warp's own staging memory, so no warp waits for another.
#pragma once
#include "epilogue/epilogue.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma.cuh"

template <int WIDTH>
struct SlabStore {
    static constexpr int BYTES = 16 * WIDTH * 2;
    // Other widths are one unswizzled box, and pay a few bank conflicts.
    static constexpr bool SWIZZLED = WIDTH % 64 == 0;
    static constexpr int BOX_COLUMNS = SWIZZLED ? 64 : WIDTH, BOX_BYTES = 16 * BOX_COLUMNS * 2;
    static constexpr int FLOAT_BOX_COLUMNS = WIDTH % 32 == 0 && WIDTH > 32 ? 32 : 16;
    u32 staging;

    // The first step for 16-bit output, from one of several slabs side by side.
    DEVICE void stage(ElementType type, const float* sums, int slab) const {
        const float* own = sums + slab * WIDTH / 2;
        wait_until_free();
        if (type == BF16)
            stage_pairs([&](int i) { return pack_bf16(own[2 * i], own[2 * i + 1]); });
        else
            stage_pairs([&](int i) { return pack_fp16(own[2 * i], own[2 * i + 1]); });
    }
    DEVICE void stage(ElementType, const u32* pairs, int slab) const {
        wait_until_free();
        stage_pairs([&](int i) { return pairs[slab * WIDTH / 4 + i]; });
    }

    // It returns while TMA still reads the staging memory.
    template <int BOXES = WIDTH / BOX_COLUMNS>
    DEVICE void by_tma(const TensorMap& map, const Params& params, Corner corner) const {
        fence_for_tma();
        __syncwarp();
        if (lane_index() == 0) {
#pragma unroll
            for (int box = 0; box < BOXES; ++box)
                tma_store(map, place(params, corner, box * BOX_COLUMNS), staging + box * BOX_BYTES,
                          params.pipeline.output_policy);
            tma_store_commit();
        }
        __syncwarp();
    }

    // FP32 output for the PIECES slabs side by side. The staging memory, as large as the plan can afford, is a ring of
    // boxes.
    template <int PIECES>
    DEVICE void floats_by_tma(const TensorMap& map, const Params& params, Corner corner, const float* sum) const {
        constexpr int ROW_BYTES = 4 * FLOAT_BOX_COLUMNS, SLOT_BYTES = 16 * ROW_BYTES, FRAGMENTS = FLOAT_BOX_COLUMNS / 8;
        const int ring_bytes = params.pipeline.slab_bytes;
        int slot = 0;
        const int lane = rematerialized_lane(), row = lane / 4, swizzle = row * ROW_BYTES / 128 * 16;
        const u32 own = staging + row * ROW_BYTES + lane % 2 * 8;
        // Of two rows that the swizzle puts in the same banks, one takes its fragments in another order.
        constexpr int FLIP = FRAGMENTS / 2;
        const bool flips = row & 2 / FLIP;
        wait_until_free();
#pragma unroll
        for (int box = 0; box < PIECES * WIDTH / FLOAT_BOX_COLUMNS; ++box) {
            if ((box + 1) * SLOT_BYTES > ring_bytes) {
                if (ring_bytes >= 4 * SLOT_BYTES)
                    wait_until_free<3>();
                else if (ring_bytes >= 2 * SLOT_BYTES)
                    wait_until_free<1>();
                else
                    wait_until_free();
            }
#pragma unroll
            for (int i = 0; i < FRAGMENTS; ++i) {
                const float* fragments = sum + 4 * box * FRAGMENTS;
                const auto value = [&](int j) { return flips ? fragments[4 * (i ^ FLIP) + j] : fragments[4 * i + j]; };
                const u32 at = own + slot + ((32 * i + (lane & 2) * 8) ^ swizzle ^ (flips ? 32 * FLIP : 0));
                store_shared2(at, value(0), value(1)), store_shared2(at + 8 * ROW_BYTES, value(2), value(3));
            }
            fence_for_tma();
            __syncwarp();
            if (lane == 0) {
                const Corner to = place(params, corner, box * FLOAT_BOX_COLUMNS);
                if (params.epilogue.adds_to_d)
                    tma_add(map, to, staging + slot, params.pipeline.output_policy);
                else
                    tma_store(map, to, staging + slot, params.pipeline.output_policy);
                tma_store_commit();
            }
            slot = slot + 2 * SLOT_BYTES > ring_bytes ? 0 : slot + SLOT_BYTES;
        }
        __syncwarp();
    }

    // Only the first `rows` are live.
    DEVICE void by_rows(const Params& params, Corner corner, int rows) const {
        const View& d = params.epilogue.d;
        constexpr int AT_ONCE = WIDTH <= 128 ? 2 : 1, LANES = 32 / AT_ONCE;
        const int lane = rematerialized_lane(), across = lane % LANES, column = corner.column + 8 * across;
        __syncwarp();
        char* to = d.row(corner.batch, corner.row + lane / LANES) + column * sizeof(u16);
        const int wanted = across < WIDTH / 8 && column < params.tiling.n ? rows : 0;
#pragma unroll 1
        for (int top = 0; top < rows; top += AT_ONCE, to += AT_ONCE * d.row_stride) {
            const int row = top + lane / LANES;
            const u32 offset = SWIZZLED ? across / 8 * BOX_BYTES + (across ^ row) % 8 * 16 : across * 16;
            copy_out_if(row < wanted, to, staging + row * BOX_COLUMNS * 2 + offset);
        }
    }

    // Any epilogue, for the PIECES slabs side by side from `row` of the tile. The staging memory holds half a slab in
    // FP32. Each pair is stored swapped, which makes ptxas keep a sum and its product in different register banks. In
    // one bank, they slow the main loop.
    template <int PIECES>
    DEVICE void by_quads(const Params& params, const Tile& tile, int row, const float* sum) const {
        constexpr int FRAGMENTS = WIDTH / 16, QUADS_PER_ROW = 2 * FRAGMENTS;
        const int lane = rematerialized_lane();
        wait_until_free();
#pragma unroll 1
        for (int round = 0; round < 2 * PIECES; ++round) {
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 2 * PIECES * FRAGMENTS; ++i)
                if (i / FRAGMENTS == round) {
                    const u32 at = fragment_row(i % FRAGMENTS, lane / 4) + lane % 4 * 8;
                    store_shared2(at, sum[4 * i + 1], sum[4 * i]);
                    store_shared2(at + 8 * 32, sum[4 * i + 3], sum[4 * i + 2]);
                }
            __syncwarp();
#pragma unroll 1
            for (int i = lane; i < 16 * QUADS_PER_ROW; i += 32) {
                const int r = i / QUADS_PER_ROW, quad = i % QUADS_PER_ROW;
                const QuadPlace at = place_in_tile(tile, params.tiling.n, row + r, round * WIDTH / 2 + quad * 4);
                const float4 swapped = load_shared4(fragment_row(quad / 2, r) + quad % 2 * 16);
                finish_quad(params.epilogue, at, {swapped.y, swapped.x, swapped.w, swapped.z});
            }
        }
    }

    template <int STILL_READING = 0>
    DEVICE void wait_until_free() const {
        if (lane_index() == 0) tma_store_wait_read<STILL_READING>();
        __syncwarp();
    }

    DEVICE void wait_until_written() const {
        if (lane_index() == 0) tma_store_wait_written();
    }

   private:
    static DEVICE Corner place(const Params& params, Corner corner, int column) {
        return {params.epilogue.gaps.place(corner.column + column), corner.row,
                corner.batch & params.epilogue.batch_mask};
    }

    // Rows are permuted so that one row of neighbouring fragments lies in different banks.
    DEVICE u32 fragment_row(int fragment, int row) const {
        return staging + fragment * 512 + (row ^ fragment % 4) * 32;
    }

    template <class Pair>
    DEVICE void stage_pairs(Pair pair) const {
        const int lane = rematerialized_lane(), chunk = SWIZZLED ? lane / 16 ^ lane % 8 : lane / 16;
        const u32 first = staging + lane % 16 * BOX_COLUMNS * 2 + chunk * 16;
#pragma unroll
        for (int i = 0; i < WIDTH / 16; ++i)
            store_matrices(SWIZZLED ? (first ^ i % 4 * 32) + i / 4 * BOX_BYTES : first + i * 32, pair(4 * i),
                           pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3));
    }
};
