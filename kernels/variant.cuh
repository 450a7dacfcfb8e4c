// The specialised variants of a wide or narrow kernel, for the commonest products: those with FP32 scales or
// untransposed BF16 operands, and plain BF16 output, to which a wide split may add C and a bias. The general code does
// not fit an SM's instruction cache, which costs a short kernel up to a microsecond. src/arch/sm90/kernels.rs picks the
// variant.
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

// The parameters' structs say with these what each variant knows.
template <class T>
using UsuallyZero = Usually<T, T(0)>;
template <class T>
using UsuallyOne = Usually<T, T(1)>;
template <class T>
using ZeroIfDense = Usually<T, T(0), KNOWN_DENSE>;
template <class T>
using OneIfSplit = Usually<T, T(1), VARIANT == SPLIT_DENSE>;
template <class T>
using OneUnlessSplit = Usually<T, T(1), SPECIALIZED && VARIANT != SPLIT_DENSE>;
template <class T>
using UsualStore = Usually<T, VARIANT == SPLIT_DENSE ? T::BY_QUADS : T::OVERLAPPED>;
