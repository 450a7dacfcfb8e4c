// The scales of a thread's two tokens in each fragment of a product that is N tokens wide.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/thread.cuh"
#include "ptx/wgmma.cuh"

template <int N>
struct TokenScales {
    float2 pairs[N / 8];

    DEVICE void read(u32 from) {
        from += lane_index() % 4 * 2 * sizeof(float);
        pin<1>(&from);  // or each fragment's address takes a register
#pragma unroll
        for (int i = 0; i < N / 8; ++i) pairs[i] = load_shared2(from + 8 * i * sizeof(float));
    }

    // `upper` and `lower` are the scales of its two rows of weights.
    DEVICE void add_scaled(float* sums, const float* product, float upper, float lower) const {
#pragma unroll
        for (int i = 0; i < N / 8; ++i, sums += 4, product += 4) {
            const float scales[4] = {pairs[i].x * upper, pairs[i].y * upper, pairs[i].x * lower, pairs[i].y * lower};
#pragma unroll
            for (int j = 0; j < 4; ++j) sums[j] = fmaf(product[j], scales[j], sums[j]);
            pin<4>(sums);
        }
    }
};
