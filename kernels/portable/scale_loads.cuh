// Puts a scale for each row into the stages, as FP32. A thread has one row's in one block of K.
//
// cp.async takes no less than an aligned word, so a shorter scale comes in its word, and is widened once it is there.
#pragma once
#include "formats/scales.cuh"
#include "portable/panel.cuh"
#include "schedule/tile.cuh"

template <class Shape>
struct ScaleLoads {
    static constexpr int ALL_ROWS = Shape::ROWS + Shape::COLUMNS, THREADS = Shape::DEPTH * ALL_ROWS;
    static_assert(!Shape::Format::SCALED || (THREADS <= PORTABLE_THREADS && Shape::MAX_STAGES <= 8));
    const char* row = nullptr;
    bool exists = false;
    u64 places = 0;  // a byte for each stage under way, with two bits for where each scale lies in its word

    static DEVICE bool are_simple(const Params& params) { return !Shape::Format::FP4 && params.portable.simple_scales; }

    DEVICE void open(const Params& params, const Tile& tile, int k) {
        const int own = threadIdx.x % ALL_ROWS, data_row = own + (is_token() ? tile.m0 : tile.n0 - Shape::ROWS);
        exists = threadIdx.x < THREADS && (is_token() ? own < tile.rows : data_row < params.tiling.n);
        row = scale_row(view_of(params), is_token() ? tile.batch : tile.group, data_row);
        if (are_simple(params)) row += (u32(k) / Shape::BLOCK + threadIdx.x / ALL_ROWS) * view_of(params).column_stride;
    }

    // Only simple scales go quickly. Then the stage's K must all exist.
    DEVICE void next_quickly(bool wanted, const Params& params, u32 stage) {
        if constexpr (!Shape::Format::FP4) {
            wanted &= are_simple(params);
            copy_word_async_if(wanted && exists, slot(stage, 1, 0), row);
            row += wanted ? Shape::DEPTH * view_of(params).column_stride : 0;
        }
    }

    // For the stage that starts at element `k`.
    DEVICE void next(const Params& params, u32 stage, int k, int k_end) {
        if (threadIdx.x >= THREADS) return;
        k += threadIdx.x / ALL_ROWS * Shape::BLOCK;
        if (are_simple(params)) {
            copy_part_of_word(slot(stage, 1, 0), row, exists && k < k_end ? sizeof(float) : 0);
            return void(row += Shape::DEPTH * view_of(params).column_stride);
        }
        const View& view = view_of(params);
        const int size = view.dtype == FP32 ? 4 : has_16_bits(view.dtype) ? 2 : 1;
        const int shift = (Shape::Format::FP4 && !is_token()) || params.portable.token_parts > 1 ? 5 : 7;
#pragma unroll 1
        for (int part = 0; part < Shape::parts(params); ++part, k += 32) {
            const char* from = row + scale_offset(view, k >> shift);
            const u32 place = u64(from) % 4;
            places |= place << 2 * part;
            copy_part_of_word(slot(stage, Shape::parts(params), part), from - place,
                              exists && k < k_end ? place + size : 0);
        }
    }

    // Before each stage's loads, also where there are none left.
    DEVICE void make_room() { places <<= 8; }

    // Once the oldest stage has landed, behind which `younger` are under way.
    DEVICE void widen(const Params& params, u32 stage, int younger) const {
        const ElementType type = view_of(params).dtype;
        if (threadIdx.x >= THREADS || type == FP32) return;
        u32 own = places >> 8 * younger;
#pragma unroll 1
        for (int part = 0; part < Shape::parts(params); ++part, own >>= 2) {
            const u32 at = slot(stage, Shape::parts(params), part);
            store_shared(at, widen_short_scale(type, load_shared_word(at) >> own % 4 * 8));
        }
    }

   private:
    static DEVICE bool is_token() { return threadIdx.x % ALL_ROWS < Shape::ROWS; }
    static DEVICE const View& view_of(const Params& params) { return is_token() ? params.a_scales : params.b_scales; }
    static DEVICE u32 slot(u32 stage, int parts, int part) {
        const int index = threadIdx.x / ALL_ROWS * parts + part;
        return stage + Shape::SCALES + index * Shape::PART_BYTES + threadIdx.x % ALL_ROWS * sizeof(float);
    }
};
