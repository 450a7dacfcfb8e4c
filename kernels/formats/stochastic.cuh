// Rounds a value up with the probability of its distance from the number below. src/cpu/output.rs does the same.
#pragma once
#include "base.cuh"

// There is no seed, so calls repeat. Nor does the row count, so that its bits do not depend on the batch.
DEVICE u32 random_bits(u32 value, u32 column) {
    u32 mixed = (value + column * 0x9E3779B9) * 0x85EBCA6B;
    mixed = (mixed ^ mixed >> 15) * 0xC2B2AE35;
    return (mixed ^ mixed >> 13) * 0x27D4EB2F;
}

// It keeps so many bits of the mantissa.
template <int KEPT>
DEVICE float rounded_stochastically(float value, int column) {
    const u32 bits = __float_as_uint(value), sum = bits + (random_bits(bits, column) >> (9 + KEPT));
    return value != value ? value : __uint_as_float(sum >> (23 - KEPT) << (23 - KEPT));
}
