// How the portable indexer holds and multiplies its operands. Lane c of a quad has bytes 8c to 8c + 7 of each 32 of a
// head, which permutes queries and keys alike. A lane has keys g, g + 8, g + 16 and g + 24, as `Loaded` numbers them.
#pragma once
#include "formats/mx.cuh"
#include "formats/quad.cuh"
#include "params/indexer.cuh"
#include "portable/fragments.cuh"

// A lane's part of a head, and the head's word of scales. One that does not exist is zeros.
template <int BITS>
struct LoadedHead {
    uint2 words[BITS / 2] = {};
    u32 scales = 0;

    DEVICE void load(const char* codes, int bytes, int quad_lane) {
#pragma unroll
        for (int i = 0; i < BITS / 2; ++i)
            if (32 * i < bytes) words[i] = ((const uint2*)codes)[4 * i + quad_lane];
    }
};

// E4M3, with a scale in FP32 for each key.
struct ScaledKeys {
    static constexpr int HEADS = PORTABLE_HEADS, STEPS = 4;
    using Loaded = LoadedHead<8>;
    using Codes = FourCodes<HAS_FP8>;
    using Query = uint2[4 * STEPS + 4];  // the padding puts neighbouring heads in different banks
    Codes codes[2][STEPS][4];

    static DEVICE float factor(const Loaded& key) { return __uint_as_float(key.scales); }

    static DEVICE void stage(Query& query, const Loaded& head, int quad_lane) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) query[4 * step + quad_lane] = head.words[step];
    }

    DEVICE void take(int i, const Loaded& key, int) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            codes[i / 2][step][i % 2] = Codes::of_e4m3(key.words[step].x);
            codes[i / 2][step][i % 2 + 2] = Codes::of_e4m3(key.words[step].y);
        }
    }

    DEVICE void multiply(float (&dots)[2][4], const Query& query, int head_bytes, int quad_lane) const {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            if (32 * step >= head_bytes) break;
            const uint2 words = query[4 * step + quad_lane];
            const Codes both[2] = {Codes::of_e4m3(words.x), Codes::of_e4m3(words.y)};
            multiply_codes(dots[0], codes[0][step], both), multiply_codes(dots[1], codes[1][step], both);
        }
    }
};

// E4M3 or E2M1 with a UE8M0 scale for each 32. BF16 holds each such value exactly.
template <int BITS>
struct MxKeys {
    static constexpr int HEADS = MX_HEADS, PARTS = 4;  // of 32 values, which are four pairs in each lane of a quad
    using Loaded = LoadedHead<BITS>;
    using Query = uint4[4 * PARTS + 4];
    uint4 pairs[4][PARTS];

    static DEVICE float factor(const Loaded&) { return 1; }

    static DEVICE void stage(Query& query, const Loaded& head, int quad_lane) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) query[4 * part + quad_lane] = widened(head, part, quad_lane);
    }

    DEVICE void take(int i, const Loaded& key, int quad_lane) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) pairs[i][part] = widened(key, part, quad_lane);
    }

    DEVICE void multiply(float (&dots)[2][4], const Query& query, int head_bytes, int quad_lane) const {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            if (4 * BITS * part >= head_bytes) break;
            const uint4 q = query[4 * part + quad_lane];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const uint4 upper = pairs[2 * i][part], lower = pairs[2 * i + 1][part];
                mma_bf16(dots[i], {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
                mma_bf16(dots[i], {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
            }
        }
    }

   private:
    static DEVICE uint4 widened(const Loaded& head, int part, int quad_lane) {
        const uint2 words = head.words[part * BITS / 8];
        const int block = BITS == 8 ? part : part / 2 * 2 + quad_lane / 2;
        const auto pair = [&](int i) {
            return widen_mx_pair<BITS>((BITS == 4 ? part % 2 : i / 2) ? words.y : words.x, i % (16 / BITS),
                                       mx_scale(head.scales, block));
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
};
