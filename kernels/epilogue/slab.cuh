// Stores a warp's slab of 16 rows x WIDTH columns through the warp's own staging memory, so no warp waits for another.
#pragma once
#include "epilogue/fragment.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma.cuh"

template <int WIDTH>
struct SlabStore {
    static constexpr int BYTES = 16 * WIDTH * 2;
    // Other widths are one unswizzled box, and pay a few bank conflicts.
    static constexpr bool SWIZZLED = WIDTH % 64 == 0;
    static constexpr int BOX_COLUMNS = SWIZZLED ? 64 : WIDTH, BOX_BYTES = 16 * BOX_COLUMNS * 2;
    u32 staging;

    // The first step for 16-bit output.
    DEVICE void stage(ElementType type, const float* sum) const {
        wait_until_free();
        if (type == BF16)
            stage_halves<BF16>(sum);
        else
            stage_halves<FP16>(sum);
    }

    // It returns while TMA still reads the staging memory.
    DEVICE void by_tma(const TensorMap& map, Corner corner, u64 policy) const {
        fence_for_tma();
        __syncwarp();
        if (lane_index() == 0) {
#pragma unroll
            for (int box = 0; box < WIDTH / BOX_COLUMNS; ++box)
                tma_store(map, {corner.column + box * BOX_COLUMNS, corner.row, corner.batch}, staging + box * BOX_BYTES,
                          policy);
            tma_store_commit();
        }
        __syncwarp();
    }

    // Only the first `rows` are live. TMA clips at a tensor's edge, but not at a group's.
    DEVICE void by_rows(const Params& params, Corner corner, int rows) const {
        const View& d = params.epilogue.d;
        constexpr int AT_ONCE = WIDTH <= 128 ? 2 : 1, LANES = 32 / AT_ONCE;
        const int lane = lane_index_afresh(), across = lane % LANES, column = corner.column + 8 * across;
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
    // FP32.
    template <int PIECES>
    DEVICE void by_quads(const Params& params, const Tile& tile, int row, const float* sum) const {
        constexpr int FRAGMENTS = WIDTH / 16, QUADS_PER_ROW = 2 * FRAGMENTS;
        const int lane = lane_index();
#pragma unroll 1
        for (int round = 0; round < 2 * PIECES; ++round) {
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 2 * PIECES * FRAGMENTS; ++i)
                if (i / FRAGMENTS == round) {
                    const u32 at = fragment_row(i % FRAGMENTS, lane / 4) + lane % 4 * 8;
                    store_shared2(at, sum[4 * i], sum[4 * i + 1]);
                    store_shared2(at + 8 * 32, sum[4 * i + 2], sum[4 * i + 3]);
                }
            __syncwarp();
#pragma unroll 1
            for (int i = lane; i < 16 * QUADS_PER_ROW; i += 32) {
                const int r = i / QUADS_PER_ROW, quad = i % QUADS_PER_ROW;
                const QuadPlace at = place_in_tile(tile, params.tiling.n, row + r, round * WIDTH / 2 + quad * 4);
                finish_quad(params.epilogue, at, load_shared4(fragment_row(quad / 2, r) + quad % 2 * 16));
            }
        }
    }

    DEVICE void wait_until_free() const {
        if (lane_index() == 0) tma_store_wait_read();
        __syncwarp();
    }

   private:
    // Rows are permuted so that one row of neighbouring fragments lies in different banks.
    DEVICE u32 fragment_row(int fragment, int row) const {
        return staging + fragment * 512 + (row ^ fragment % 4) * 32;
    }

    template <ElementType TYPE>
    DEVICE void stage_halves(const float* sum) const {
        const int lane = lane_index();
#pragma unroll
        for (int i = 0; i < WIDTH / 16; ++i) {
            const float* v = sum + 8 * i;
            const u32 offset =
                SWIZZLED ? i / 4 * BOX_BYTES + ((i % 4 * 2 + lane / 16) ^ lane % 8) * 16 : i * 32 + lane / 16 * 16;
            store_matrices(staging + lane % 16 * BOX_COLUMNS * 2 + offset, pack_halves(TYPE, v[0], v[1]),
                           pack_halves(TYPE, v[2], v[3]), pack_halves(TYPE, v[4], v[5]), pack_halves(TYPE, v[6], v[7]));
        }
    }
};
