// What NVRTC lacks without toolkit headers. A host compiler can read this too, for the schedule tests.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#else
#define DEVICE inline
#endif

// The build says whose instructions a kernel may use: those of sm_80, of sm_89, or of sm_90 and later.
#ifndef INSTRUCTION_SET
#define INSTRUCTION_SET 90
#endif
constexpr bool HAS_FP8 = INSTRUCTION_SET >= 89, SINCE_HOPPER = INSTRUCTION_SET >= 90;

// The bytes of each row in one K block, and so in one pipeline stage.
constexpr int BLOCK_K = 128;

constexpr int common_divisor(int a, int b) { return b == 0 ? a : common_divisor(b, a % b); }
constexpr int round_up(int value, int step) { return (value + step - 1) / step * step; }
DEVICE int smaller(int a, int b) { return a < b ? a : b; }
DEVICE int larger(int a, int b) { return a < b ? b : a; }
DEVICE int saturated(i64 value) { return value == int(value) ? int(value) : int(value >> 63) ^ 0x7FFFFFFF; }
DEVICE int clamped(int value, int most) { return value < 0 ? 0 : smaller(value, most); }
