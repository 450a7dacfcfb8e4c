// The specialised variants of a wide or narrow kernel, for the commonest products: those with FP32 scales or
// untransposed BF16 operands, and plain BF16 output. The general code does not fit an SM's instruction cache, which
// costs a short kernel up to a microsecond. src/catalog/variant.rs picks the variant.
#pragma once
#include "base.cuh"

enum Variant { GENERAL, UNSPLIT_DENSE, SPLIT_DENSE, GROUPED };

#ifndef VARIANT
#define VARIANT GENERAL
#endif
constexpr bool SPECIALIZED = VARIANT != GENERAL, KNOWN_DENSE = SPECIALIZED && VARIANT != GROUPED;

// A parameter whose value the compiler knows in a specialised variant.
template <class T, T USUAL, bool KNOWN = SPECIALIZED>
struct Usually {
    T value;

    DEVICE Usually(T value = {}) : value(value) {}
    DEVICE operator T() const { return KNOWN ? USUAL : value; }
};
using UsuallyZero = Usually<int, 0>;
