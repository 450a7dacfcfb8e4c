// A sum across a warp. The includer supplies lane_index and warp_shift_up.
#pragma once
#include "base.cuh"

// Of this lane's value and those before it, up to `most`.
DEVICE u32 running_sum(u32 value, u32 most = ~0u) {
#pragma unroll 1
    for (int distance = 1; distance < 32; distance *= 2) {
        const u32 sum = value + warp_shift_up(value, distance);
        if (lane_index() >= distance) value = sum < most ? sum : most;
    }
    return value;
}
