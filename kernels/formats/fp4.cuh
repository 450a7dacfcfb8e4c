// Expands E2M1 in registers: to BF16, or to E4M3 with a power of two folded in on the way.
#pragma once
#include "ptx/bf16.cuh"

// Each of two codes stands at bits 6 and 12 of its half. Its magnitude from one and its sign from the other are 2^126
// too small.
DEVICE u32 e2m1_to_bf16(u32 twice) { return times_bf16(twice & 0x81C081C0, 0x7E807E80); }

// E4M3 holds every E2M1 value times 2^(FOLDED_TOP - down) as a normal number, for `down` from 0 to FOLDED_RANGE.
constexpr int FOLDED_TOP = 6, FOLDED_RANGE = 11;

// A code is a selector of permute_bytes, whose sign bit picks a zero. So one table serves the positive codes, and a
// second the negative ones. That one holds half of each byte, which keeps its top bit clear.
struct Fp4Tables {
    u32 positive[2], negative[2];

    static DEVICE Fp4Tables lowered_by(u32 down) {
        return {{0x6C686000 - down * 0x08080800, 0x7C787470 - down * 0x08080808},
                {0x76747000 - down * 0x04040400, 0x7E7C7A78 - down * 0x04040404}};
    }

    // Four codes.
    DEVICE u32 expand(u32 codes) const { return look_up(codes, codes ^ 0x8888); }

    // The first four of the word's eight codes, and the last four.
    DEVICE void expand(u32 codes, u32& first, u32& last) const {
        const u32 flipped = codes ^ 0x88888888;
        first = look_up(codes, flipped), last = look_up(upper_half(codes), upper_half(flipped));
    }

    // For a repacked word, whose signs lie where the bytes need them. That takes no second table.
    DEVICE void expand_repacked(u32 word, u32& first, u32& last) const {
        const u32 magnitudes = word & 0x77777777;
        first = permute_bytes(positive[0], positive[1], magnitudes) | (word & 0x80808080);
        last = permute_bytes(positive[0], positive[1], upper_half(magnitudes)) | (word << 4 & 0x80808080);
    }

   private:
    // As a dot product, since a shift would share its pipe with the permutes, which set the pace.
    static DEVICE u32 upper_half(u32 word) {
        asm("dp2a.lo.u32.u32 %0, %0, 0x100, 0;" : "+r"(word));
        return word;
    }

    DEVICE u32 look_up(u32 codes, u32 flipped) const {
        return permute_bytes(positive[0], positive[1], codes) + 2 * permute_bytes(negative[0], negative[1], flipped);
    }
};

// The four scales of 128 weights, as one scale and how far each 32 lie below it. They come as UE8M0 codes, in which 255
// stands for anything that is no power of two.
struct FoldedScales {
    static constexpr u32 UNFIT = ~0u;
    u32 downs;  // a byte each, or UNFIT if folding would lose bits
    float scale;

    // The larger of each two codes, in the upper bytes of a word's halves.
    static DEVICE u32 largest_pair(u32 codes) { return larger_halves(codes, codes << 8); }
    static DEVICE u32 larger_half(u32 pair) { return max(pair, pair << 16) >> 24; }

    // `top` is no less than any of the codes.
    static DEVICE u32 downs_from(u32 top, u32 codes) { return top * 0x01010101 - codes; }
    // Not 0 if a byte is out of range.
    static DEVICE u32 excess(u32 downs) { return ((downs + (127 - FOLDED_RANGE) * 0x01010101) | downs) & 0x80808080; }
    static DEVICE float scale_of(u32 top) {
        return __uint_as_float(top > FOLDED_TOP ? (top - FOLDED_TOP) << 23 : 1 << (22 - FOLDED_TOP) << top);
    }

    static DEVICE FoldedScales of(u32 codes) {
        const u32 top = larger_half(largest_pair(codes)), downs = downs_from(top, codes);
        return {top < 255 && !excess(downs) ? downs : UNFIT, scale_of(top)};
    }
};

// How a stage's FP4 scales fold: into one for all of a block's rows, into one for each row, or not everywhere.
enum Folding : int { FOR_ALL_ROWS, FOR_EACH_ROW, PARTLY };
