// Copies one column of scales into shared memory, as FP32.
#pragma once
#include "formats/scales.cuh"
#include "ptx/thread.cuh"

// A lane has rows lane, lane + 32, ... that are below `live`. `at` is the scale of the first of them.
template <int ROWS>
struct ScaleStream {
    static constexpr int PER_LANE = (ROWS + 31) / 32;
    const View& scales;
    const char* at;
    int live;

    DEVICE void copy_words(u32 to) const {
        const char* from = at;
        copy_rows<PER_LANE>(to, 0, from);
    }

    // The rows lie side by side in memory, and `at` is that of row 4 * lane.
    DEVICE void copy_quads(u32 to) const {
#pragma unroll
        for (int first = 0; first < ROWS; first += 128) {
            const int row = first + 4 * lane_index();
            copy_quad_async(to + row * sizeof(float), at + first * sizeof(float),
                            smaller(live - row, 4) * int(sizeof(float)));
        }
    }

    // Of UE8M0X4.
    DEVICE void load_words(u32* words) const {
        const char* from = at;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i, step_down(from)) words[i] = load_word_or_half(has(i), false, from);
    }
    DEVICE void store_bytes(u32 to, const u32* words, int byte) const {
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i)
            if (ROWS % 32 == 0 || has(i))
                store_shared(target(to, i), widen_short_scale(UE8M0, permute_bytes(words[i], 0, 0x4440 + byte)));
    }

    DEVICE void copy_or_widen(u32 to) const {
        constexpr int IN_FLIGHT = PER_LANE > 4 ? PER_LANE / 2 : PER_LANE;  // as many as the registers allow
        const char* from = at;
#pragma unroll 1
        for (int first = 0; first < PER_LANE; first += IN_FLIGHT) {
            if (scales.dtype == FP32) {
                copy_rows<IN_FLIGHT>(to, first, from);
                continue;
            }
            u32 bits[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i, step_down(from))
                bits[i] = load_short_scale_if(has(first + i), scales.dtype, from);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                if (has(first + i)) store_shared(target(to, first + i), widen_short_scale(scales.dtype, bits[i]));
        }
    }

   private:
    DEVICE bool has(int i) const { return 32 * i + lane_index() < live; }
    static DEVICE u32 target(u32 to, int i) { return to + (32 * i + lane_index()) * sizeof(float); }

    // Hidden from the compiler, which would otherwise keep an offset for each row in registers that this warp lacks.
    DEVICE void step_down(const char*& from) const {
        asm volatile("add.s64 %0, %0, %1;" : "+l"(from) : "l"(scales.stride_of_32_rows));
    }

    template <int COUNT>
    DEVICE void copy_rows(u32 to, int first, const char*& from) const {
#pragma unroll
        for (int i = first; i < first + COUNT; ++i, step_down(from)) copy_word_async_if(has(i), target(to, i), from);
    }
};
