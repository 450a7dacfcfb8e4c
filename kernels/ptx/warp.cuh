// What a warp works out together.
#pragma once
#include "ptx/thread.cuh"

DEVICE u32 warp_ballot(bool vote) { return __ballot_sync(ALL_LANES, vote); }
DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }
// In a fixed order, and the same in every lane.
DEVICE float warp_total(float value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}
DEVICE int warp_minimum(int value) { return __reduce_min_sync(ALL_LANES, value); }
DEVICE int warp_maximum(int value) { return __reduce_max_sync(ALL_LANES, value); }
DEVICE int warp_broadcast(int value, int lane) { return __shfl_sync(ALL_LANES, value, lane); }
// The first lanes keep their own value.
DEVICE int warp_shift_up(int value, int distance) { return __shfl_up_sync(ALL_LANES, value, distance); }
DEVICE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
DEVICE int highest_bit(u32 bits) { return 31 - __clz(bits); }
