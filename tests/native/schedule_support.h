// What the tests of the schedules share.
#pragma once
#include <cstdio>
#include <cstdlib>

#include "params/product.cuh"

#define REQUIRE(condition) ((condition) ? void() : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

constexpr int ROWS = 64, COLUMNS = 48;

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline Divisor divisor(u32 value) {
    u32 shift = 0;
    while (1u << shift < value) ++shift;
    return {value, u32((u64((1u << shift) - value) << 32) / value + 1), shift};
}
