// Small instructions that CUDA has no plain name for.
#pragma once
#include "ptx/language.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

// An 8 x 8 matrix of 16-bit numbers, of which each lane holds a pair.
INLINE u32 transpose_fragment(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE u8* dynamic_shared() {
  extern __shared__ uint4 dynamic_memory[];
  return (u8*)dynamic_memory;
}
