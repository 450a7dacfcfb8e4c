// The lean variants of a wide or narrow kernel, for the commonest products: those with FP32 scales or untransposed BF16
// operands, and plain BF16 output. The general code does not fit an SM's instruction cache, which costs a short kernel
// up to a microsecond. src/catalog/variant.rs picks the variant.
#pragma once
#include "base.cuh"

enum Variant { GENERAL, LEAN_WHOLE, LEAN_SPLIT, LEAN_GROUPED };

#ifndef VARIANT
#define VARIANT GENERAL
#endif
constexpr bool LEAN = VARIANT != GENERAL, KNOWN_DENSE = LEAN && VARIANT != LEAN_GROUPED;

// A parameter whose value the compiler knows in a lean variant.
template <class T, T USUAL, bool KNOWN = LEAN>
struct Usually {
    T value;

    DEVICE Usually(T value = {}) : value(value) {}
    DEVICE operator T() const { return KNOWN ? USUAL : value; }
};
using UsuallyZero = Usually<int, 0>;
