// Math on pairs of BF16 numbers.
#pragma once
#include "ptx/convert.cuh"

constexpr u32 BF16_ONES = 0x3F803F80;
DEVICE u32 plus_bf16(u32 pair, u32 terms) { return fma_bf16_pairs(pair, BF16_ONES, terms); }
DEVICE u32 times_bf16(u32 pair, u32 factors) { return fma_bf16_pairs(pair, factors, 0x80008000); }
// These cost nothing as an operand of BF16 math.
DEVICE u32 low_twice(u32 word) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
    return word;
}
DEVICE u32 high_twice(u32 word) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
    return word;
}
// Of two signed bytes, each at the bottom of 16 bits: 128 plus the low seven bits, less 128, or 256 if the sign is set.
DEVICE u32 bytes_to_bf16(u32 spread) {
    return plus_bf16(masked_or(spread, 0x007F007F, 0x43004300), masked_or(spread, 0x00800080, 0xC300C300));
}
