// Copies one column of scales into shared memory, as FP32.
#pragma once
#include "formats/scales.cuh"
#include "ptx/thread.cuh"

// A lane has rows lane, lane + 32, ... that are below `live`. `at` is the scale of the first of them.
template <int ROWS, bool FETCHES_AHEAD>
struct ScaleStream {
    static constexpr int PER_LANE = (ROWS + 31) / 32;
    const View& scales;
    const char* at;
    int live;
    u32 fetched[PER_LANE] = {};

    DEVICE void copy_words(u32 to) const {
        const char* from = at;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i, step_down(from)) copy_word_async_if(has(i), target(to, i), from);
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

    // Scales shorter than FP32 pass through registers. These ask for those of a block, unless they have them already.
    DEVICE void fetch(int index, bool is_first) {
        const bool is_packed = scales.dtype == UE8M0X4;
        if (!FETCHES_AHEAD || scales.dtype == FP32 || (is_packed && !is_first && index % 4)) return;
        const char* from = at - (is_packed ? index % 4 : 0);
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i, step_down(from))
            fetched[i] =
                is_packed ? load_word_or_half(has(i), false, from) : load_short_scale_if(has(i), scales.dtype, from);
    }

    DEVICE void copy_or_widen(u32 to, int index) const {
        if (scales.dtype == FP32) return copy_words(to);
        const auto widen = [&](int i, u32 bits) {
            if (has(i)) store_shared(target(to, i), widen_short_scale(scales.dtype, bits));
        };
        if constexpr (FETCHES_AHEAD) {
#pragma unroll
            for (int i = 0; i < PER_LANE; ++i)
                widen(i, scales.dtype == UE8M0X4 ? permute_bytes(fetched[i], 0, 0x4440 + index % 4) : fetched[i]);
            return;
        }
        constexpr int IN_FLIGHT = PER_LANE > 4 ? PER_LANE / 2 : PER_LANE;  // as many as the registers allow
        const char* from = at;
#pragma unroll 1
        for (int first = 0; first < PER_LANE; first += IN_FLIGHT) {
            u32 bits[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i, step_down(from))
                bits[i] = load_short_scale_if(has(first + i), scales.dtype, from);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) widen(first + i, bits[i]);
        }
    }

   private:
    DEVICE bool has(int i) const { return 32 * i + lane_index() < live; }
    static DEVICE u32 target(u32 to, int i) { return to + (32 * i + lane_index()) * sizeof(float); }

    // Hidden from the compiler, which would otherwise keep an offset for each row in registers that this warp lacks.
    DEVICE void step_down(const char*& from) const {
        asm volatile("add.s64 %0, %0, %1;" : "+l"(from) : "l"(scales.stride_of_32_rows));
    }
};
