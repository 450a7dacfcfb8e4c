// A warp's 16 rows of a 16-bit C, held in registers while the sums are made. They lie as pairs of the sums do.
#pragma once
#include "epilogue/epilogue.cuh"

DEVICE void load_words_if(bool wanted, u32* words, const char* from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "r"(int(wanted)), "l"(from)
                 : "memory");
}

// Word j of lane 4g + i changes places with word i of lane 4g + j.
DEVICE void transpose_among_four_lanes(u32* words) {
#pragma unroll
    for (int distance = 1; distance <= 2; ++distance) {
        const bool is_upper = rematerialized_lane() & distance;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            u32 &low = words[i * 2 / distance], &high = words[i * 2 / distance + distance];
            const u32 got = __shfl_xor_sync(ALL_LANES, is_upper ? low : high, distance);
            low = is_upper ? got : low, high = is_upper ? high : got;
        }
    }
}

// Lane 4g + i loads all eight columns of each fourth pair, from the i-th on. Nothing waits for them yet.
template <int COLUMNS>
DEVICE void load_c(u32* pairs, const Params& params, const Tile& tile, int warp) {
    const int lane = rematerialized_lane(), row = 16 * warp + lane / 4 + lane % 2 * 8, column = (lane & 2) * 4;
    const int columns = row < tile.rows ? params.tiling.n - tile.n0 - column : 0;
    const char* from = params.epilogue.c.row(tile.batch, tile.m0 + row) + (tile.n0 + column) * sizeof(u16);
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) load_words_if(16 * i < columns, pairs + 4 * i, from + 32 * i);
}

template <int COLUMNS>
DEVICE void add_loaded_c(float* sums, u32* pairs, ElementType type) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i += 4) transpose_among_four_lanes(pairs + i);
    const auto add = [&](ElementType known) {
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i) apply_term(sums[i], C, widen_16bit(known, pairs[i / 2] >> i % 2 * 16));
    };
    type == BF16 ? add(BF16) : add(FP16);
}
