// Rewrites each 32 E2M1 codes in the layout of FG_PACKING_FP4_V1. A thread takes 16 bytes, so it may work in place.
#pragma once
#include "params/cast.cuh"
#include "ptx/thread.cuh"

// From four codes of the first half and four of the second.
DEVICE u32 repacked_word(u32 first, u32 second) {
    u32 word = (first | second << 16) & 0x77777777;
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= (first >> 4 * i & 8) << (8 * i + 4) | (second >> 4 * i & 8) << 8 * i;
    return word;
}

// `values` is the input, and a piece of work is 16 bytes.
DEVICE void repack_fp4(const Cast& cast) {
    wait_for_prior_kernel();
    for (u32 work = blockIdx.x * AUXILIARY_THREADS + threadIdx.x; work < cast.work;
         work += gridDim.x * AUXILIARY_THREADS) {
        u32 piece = work, row = cast.per_row.take_from(piece);
        const u32 batch = cast.per_batch.take_from(row);
        const u8* from = (const u8*)cast.values.row(batch, row) + 16 * piece;
        u8* to = (u8*)cast.data.row(batch, row) + 16 * piece;
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            words[i] = repacked_word(from[2 * i] | from[2 * i + 1] << 8, from[2 * i + 8] | from[2 * i + 9] << 8);
        if (u64(to) % 16 == 0) {
            *(uint4*)to = {words[0], words[1], words[2], words[3]};
            continue;
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) to[i] = words[i / 4] >> i % 4 * 8;
    }
}
