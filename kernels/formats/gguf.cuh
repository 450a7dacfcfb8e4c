// GGUF's blocks; src/cpu/gguf.rs has their twins. In every type, a run of 16 weights is a scale times small integers,
// plus perhaps an offset. Lane c of a quad has a run's weights 2c, 2c + 1, 2c + 8 and 2c + 9, as the tensor cores want.
//
// `codes` gives those four as bytes, each BIAS too large. They are below 128, unless the type HAS_SIGNED_CODES.
// `factors` gives the run's scale and offset, which SHARING_RUNS have in common.
#pragma once
#include "formats/iq2_grid.cuh"
#include "formats/scales.cuh"

// A block in any memory. Its loads are plain, so that the compiler shares them between runs.
template <int ALIGNMENT>
struct BlockBytes {
    const u8* start;
    int quad_lane;
    const u8* iq2_grid;

    DEVICE u32 byte(int at) const { return start[at]; }
    DEVICE u32 half(int at) const { return ALIGNMENT > 1 ? *(const u16*)(start + at) : byte(at) | byte(at + 1) << 8; }
    DEVICE u32 word(int at) const {
        return ALIGNMENT > 2 ? *(const u32*)(start + at) : permute_bytes(half(at), half(at + 2), 0x5410);
    }
    DEVICE float fp16(int at) const { return widen_fp16(half(at)); }

    // The lane's two of eight bytes.
    DEVICE u32 pair(int at) const { return half(at + 2 * quad_lane); }

    // `width` bits from bit `shift` of the lane's four of 16 bytes, put at bit `place`.
    DEVICE u32 plane(int at, int shift, int width, int place = 0) const {
        const u32 bytes = permute_bytes(pair(at), pair(at + 8), 0x5410);
        return (shift >= place ? bytes >> (shift - place) : bytes << (place - shift)) &
               (255 >> (8 - width) << place) * 0x01010101u;
    }

    // 16 for each of the lane's four of 16 bits that is set.
    DEVICE u32 sixteens(int at) const {
        return permute_bytes(half(at) >> 2 * quad_lane & 0x0303, 0, 0x4140) * 0x810 & 0x10101010;
    }

    // The low or the high nibbles of a plane, as their entries in a table of 16 bytes.
    DEVICE u32 levels(int at, int is_high, uint4 table) const {
        const auto look_up = [&](u32 nibbles) {
            const u32 index = nibbles & 0x7777;
            return permute_bytes(permute_bytes(table.x, table.y, index), permute_bytes(table.z, table.w, index),
                                 masked_or(nibbles >> 1, 0x4444, 0x3210));
        };
        return permute_bytes(look_up(pair(at)), look_up(pair(at + 8)), is_high ? 0x7531 : 0x6420);
    }
};

// Adding it changes nothing, not even the sign of a zero.
constexpr float NO_OFFSET = -0.0f;

template <int VALUES_, int BYTES_, int BIAS_ = 0>
struct GgufType {
    static constexpr int VALUES = VALUES_, BYTES = BYTES_, BIAS = BIAS_, SHARING_RUNS = 2;
    static constexpr bool IS_GGUF = true, HAS_GRID = false, HAS_USUAL_WAY = false, HAS_HUGE_SCALES = false,
                          HAS_SIGNED_CODES = false, HAS_OFFSETS = false;
    static DEVICE float2 factors(auto block, int) { return {block.fp16(0), NO_OFFSET}; }
};

struct Q8_0 : GgufType<32, 34> {
    static constexpr bool HAS_SIGNED_CODES = true;
    static DEVICE u32 codes(auto block, int run) { return block.plane(2 + 16 * run, 0, 8); }
};

struct Q4_0 : GgufType<32, 18, 8> {
    static DEVICE u32 codes(auto block, int run) { return block.plane(2, 4 * run, 4); }
};

struct Q4_1 : GgufType<32, 20> {
    static constexpr bool HAS_OFFSETS = true;
    static DEVICE float2 factors(auto block, int) { return {block.fp16(0), block.fp16(2)}; }
    static DEVICE u32 codes(auto block, int run) { return block.plane(4, 4 * run, 4); }
};

struct Q5_0 : GgufType<32, 22, 16> {
    static DEVICE u32 codes(auto block, int run) { return block.plane(6, 4 * run, 4) | block.sixteens(2 + 2 * run); }
};

struct Q5_1 : GgufType<32, 24> {
    static constexpr bool HAS_OFFSETS = true;
    static DEVICE float2 factors(auto block, int) { return {block.fp16(0), block.fp16(2)}; }
    static DEVICE u32 codes(auto block, int run) { return block.plane(8, 4 * run, 4) | block.sixteens(4 + 2 * run); }
};

// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89 and 113.
DEVICE uint4 iq4_levels() { return {0xBFAD9881, 0xF6EADDCF, 0x26190D01, 0x71594535}; }

struct Iq4Nl : GgufType<32, 18> {
    static constexpr bool HAS_SIGNED_CODES = true;
    static DEVICE u32 codes(auto block, int run) { return block.levels(2, run, iq4_levels()); }
};

// Twice an E2M1 value is an integer.
struct GgufMxfp4 : GgufType<32, 17, 16> {
    static constexpr bool HAS_HUGE_SCALES = true;
    static DEVICE float2 factors(auto block, int) {
        return {0.5f * widen_short_scale(UE8M0, block.byte(0)), NO_OFFSET};
    }
    static DEVICE u32 codes(auto block, int run) {
        return block.levels(1, run, {0x13121110, 0x1C181614, 0x0D0E0F10, 0x04080A0C});
    }
};

struct Q2K : GgufType<256, 84> {
    static constexpr int SHARING_RUNS = 1;
    static constexpr bool HAS_OFFSETS = true;
    static DEVICE float2 factors(auto block, int run) {
        const u32 both = block.byte(run);
        return {block.fp16(80) * (both & 15), -(block.fp16(82) * (both >> 4))};
    }
    static DEVICE u32 codes(auto block, int run) {
        return block.plane(16 + run / 8 * 32 + run % 2 * 16, run / 2 % 4 * 2, 2);
    }
};

struct Q3K : GgufType<256, 110, 4> {
    static constexpr int SHARING_RUNS = 1;
    static DEVICE float2 factors(auto block, int run) {
        const u32 four = block.word(96 + run % 8 / 4 * 4) >> run / 8 * 4 & 0x0F0F0F0F |
                         (block.word(104) >> run / 4 * 2 & 0x03030303) << 4;
        return {block.fp16(108) * (raised_byte(four >> run % 4 * 8, 0) - (BYTE_BASE + 32)), NO_OFFSET};
    }
    static DEVICE u32 codes(auto block, int run) {
        return block.plane(32 + run / 8 * 32 + run % 2 * 16, run / 2 % 4 * 2, 2) |
               block.plane(run % 2 * 16, run / 2, 1, 2);
    }
};

// Six bits of a scale and of an offset for every two runs.
template <int BYTES>
struct SixBitFactors : GgufType<256, BYTES> {
    static constexpr bool HAS_OFFSETS = true;
    static DEVICE float2 factors(auto block, int run) {
        const auto count = [&](int is_offset) {
            const u32 first = block.word(4 + 4 * is_offset);
            const u32 four =
                run < 8 ? first & 0x3F3F3F3F : block.word(12) >> 4 * is_offset & 0x0F0F0F0F | first >> 2 & 0x30303030;
            return float(permute_bytes(four, 0, 0x4440 + run / 2 % 4));
        };
        return {block.fp16(0) * count(0), -(block.fp16(2) * count(1))};
    }
};

struct Q4K : SixBitFactors<144> {
    static DEVICE u32 codes(auto block, int run) {
        return block.plane(16 + run / 4 * 32 + run % 2 * 16, run / 2 % 2 * 4, 4);
    }
};

struct Q5K : SixBitFactors<176> {
    static DEVICE u32 codes(auto block, int run) {
        return block.plane(48 + run / 4 * 32 + run % 2 * 16, run / 2 % 2 * 4, 4) |
               block.plane(16 + run % 2 * 16, run / 2, 1, 4);
    }
};

struct Q6K : GgufType<256, 210, 32> {
    static constexpr int SHARING_RUNS = 1;
    static DEVICE float2 factors(auto block, int run) {
        return {block.fp16(208) * int((signed char)block.byte(192 + run)), NO_OFFSET};
    }
    static DEVICE u32 codes(auto block, int run) {
        return block.plane(run / 8 * 64 + run % 4 * 16, run / 4 % 2 * 4, 4) |
               block.plane(128 + run / 8 * 32 + run % 2 * 16, run / 2 % 4 * 2, 2, 4);
    }
};

struct Iq4Xs : GgufType<256, 136> {
    static constexpr bool HAS_SIGNED_CODES = true;
    static DEVICE float2 factors(auto block, int run) {
        const int count = block.word(4) >> run / 2 * 4 & 15 | (block.half(2) >> run / 2 * 2 & 3) << 4;
        return {block.fp16(0) * (count - 32), NO_OFFSET};
    }
    static DEVICE u32 codes(auto block, int run) { return block.levels(8 + run / 2 * 16, run % 2, iq4_levels()); }
};

// Two runs have four points of the lattice, and a word with seven signs for each and a scale.
struct Iq2Xxs : GgufType<256, 66, 64> {
    static constexpr bool HAS_GRID = true;
    static DEVICE float2 factors(auto block, int run) {
        return {block.fp16(0) * fmaf(block.word(6 + run / 2 * 8) >> 28, 0.25f, 0.125f), NO_OFFSET};
    }
    static DEVICE u32 codes(auto block, int run) {
        const auto levels = [&](int point) -> u32 {
            return block.iq2_grid[4 * block.byte(2 + run / 2 * 8 + run % 2 * 2 + point) + block.quad_lane];
        };
        const u32 both = block.word(6 + run / 2 * 8) >> run % 2 * 14, sevens = both & 0x7F | both << 1 & 0x7F00;
        // The eighth sign makes their count even.
        const u32 signs = sevens | (__popc(both & 0x7F) << 7 | __popc(both & 0x3F80) << 15) & 0x8080;
        const u32 negatives = (signs >> 2 * block.quad_lane & 0x0303) * 0x24 & 0x4444;
        // 8, 25 and 43, and their negatives, with the bias.
        return permute_bytes(0x6B5948, 0x152738, levels(0) + 256 * levels(1) | negatives);
    }
};
