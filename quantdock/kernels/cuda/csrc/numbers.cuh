// 16-bit floats, alone and in pairs, without CUDA's headers. BF16 chooses the type.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)

#if BF16
#define TYPE "bf16"
#else
#define TYPE "f16"
#endif

constexpr int MANTISSA = BF16 ? 7 : 10;

// A pair of 2^exponent.
INLINE constexpr u32 power_pair(int exponent) {
  return ((exponent + (BF16 ? 127 : 15)) << MANTISSA) * 0x10001u;
}

INLINE float from_fp16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

INLINE float widen(u16 bits) { return BF16 ? from_bf16(bits) : from_fp16(bits); }

INLINE u32 make_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

INLINE u32 make_pair(float low, float high) {
  u32 pair;
#if BF16
  pair = make_bf16_pair(low, high);
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
#if BF16
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
#else
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
#endif
  return result;
}

// Before Hopper, fma is the only arithmetic on bf16.
INLINE u32 subtract_pairs(u32 a, u32 b) {
#if BF16
  return fma_pairs(b, power_pair(0) | 0x80008000u, a);
#else
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#endif
}

INLINE u32 multiply_pairs(u32 a, u32 b) {
#if BF16
  return fma_pairs(a, b, 0x80008000u);
#else
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#endif
}

// Unlike __byte_perm, this keeps a selector's fourth bit, which spreads the chosen byte's sign.
INLINE u32 permute(u32 low, u32 high, u32 selectors) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// word >> 16 on the multiplier, for code that is short of the unit that shifts and permutes.
INLINE u32 upper_half(u32 word) {
  asm("dp2a.lo.u32.u32 %0, %0, 0x100, 0;" : "+r"(word));
  return word;
}

// On the multiplier too, where the compiler would shift and add.
INLINE u32 multiply_add(u32 a, u32 b, u32 c) {
  u32 result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (value & mask) | fill in one instruction; the compiler would spend two.
INLINE u32 mask_and_fill(u32 value, u32 mask, u32 fill) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(fill));
  return result;
}

// The bits of `inside` under the mask, and those of `outside` elsewhere.
INLINE u32 blend(u32 inside, u32 outside, u32 mask) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(inside), "r"(outside), "r"(mask));
  return result;
}
