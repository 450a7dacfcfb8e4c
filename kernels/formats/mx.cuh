// E4M3 or E2M1 with a UE8M0 scale, which BF16 holds exactly.
#pragma once
#include "formats/fp4.cuh"
#include "formats/scales.cuh"
#include "ptx/e4m3.cuh"

// Pair i of a word of codes: 16 / BITS pairs in all. Those of E2M1 are not neighbours, which a dot product does not
// mind.
template <int BITS>
DEVICE u32 widen_mx_pair(u32 word, int i, float scale) {
    if (BITS == 4) {
        const u32 codes = word >> i / 2 * 8;
        return times_bf16(e2m1_to_bf16(i % 2 ? (codes & 0x00F000F0) * 0x104 : (codes & 0x000F000F) * 0x1040),
                          high_twice(__float_as_uint(scale)));
    }
    const u32 halves = e4m3_pair_to_fp16(word, i);
    return pack_bf16(widen_fp16(halves) * scale, widen_fp16(halves >> 16) * scale);
}

DEVICE float mx_scale(u32 word, int block) { return widen_short_scale(UE8M0, word >> 8 * block & 255); }

// A block of 32 codes, as 16 pairs.
template <int BITS>
struct MxBlock {
    int4 quads[BITS / 4] = {};
    float scale = 0;

    DEVICE u32 pair(int i) const {
        return widen_mx_pair<BITS>(((const u32*)quads)[i * BITS / 16], i % (16 / BITS), scale);
    }
};
