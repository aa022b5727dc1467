// 16-bit floats, alone in a u16 and in pairs in a u32. T is F16 or BF16.
#pragma once
#include "ptx/language.cuh"

template <int EXPONENT_BITS, int MANTISSA_BITS>
struct Float {
  static constexpr int MANTISSA = MANTISSA_BITS, BIAS = (1 << (EXPONENT_BITS - 1)) - 1;
  static constexpr int BYTES = (1 + EXPONENT_BITS + MANTISSA_BITS) / 8;
  static constexpr bool IS_BF16 = MANTISSA_BITS == 7;
};

struct F16 : Float<5, 10> {};
struct BF16 : Float<8, 7> {};
struct F32 : Float<8, 23> {};

// A pair of 2^exponent.
template <typename T>
INLINE constexpr u32 power_pair(int exponent) {
  return ((exponent + T::BIAS) << T::MANTISSA) * 0x10001u;
}

template <typename T>
INLINE float widen(u16 bits) {
  float value;
  if constexpr (T::IS_BF16) value = __uint_as_float(u32(bits) << 16);
  else asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

template <typename T>
INLINE u32 make_pair(float low, float high) {
  u32 pair;
  if constexpr (T::IS_BF16)
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else if constexpr (CAPABILITY >= 80)
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  return pair;
}

template <typename T>
INLINE uint4 make_pairs(const float (&v)[8]) {
  return make_uint4(make_pair<T>(v[0], v[1]), make_pair<T>(v[2], v[3]), make_pair<T>(v[4], v[5]),
                    make_pair<T>(v[6], v[7]));
}

template <typename T>
INLINE void widen_pairs(float (&v)[8], uint4 words) {
  const u32 pairs[4] = {words.x, words.y, words.z, words.w};
  UNROLL for (int i = 0; i < 8; ++i) v[i] = widen<T>(pairs[i / 2] >> i % 2 * 16);
}

// One half of a pair, in both. Instructions on pairs can do this to their operands for nothing.
INLINE u32 twice(u32 pair, int half) {
  if (half) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
  return pair;
}

// The nearest finite float16, twice. It needs Ampere.
INLINE u32 finite_halves(float x) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x));
  return pair;
}

INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T>
INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (T::IS_BF16)
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Before Hopper, fma is the only arithmetic on bf16.
template <typename T>
INLINE u32 add_pairs(u32 a, u32 b) {
  if constexpr (T::IS_BF16) a = fma_pairs<T>(b, power_pair<T>(0), a);
  else asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <typename T>
INLINE u32 subtract_pairs(u32 a, u32 b) {
  if constexpr (T::IS_BF16) a = fma_pairs<T>(b, power_pair<T>(0) | 0x80008000u, a);
  else asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <typename T>
INLINE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (T::IS_BF16) a = fma_pairs<T>(a, b, 0x80008000u);
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
