// Integer instructions that the compiler would not choose by itself.
#pragma once
#include "ptx/language.cuh"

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

// Keeps the compiler from regrouping a sum around this part of it.
INLINE u32 unmerged(u32 part) {
  asm("" : "+r"(part));
  return part;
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
