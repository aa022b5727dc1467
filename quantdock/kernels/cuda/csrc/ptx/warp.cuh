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

// Unlike L1, L2 can hold nothing stale, so these may run while another kernel still writes there.
INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

INLINE u32 peek(const u32* address) {
  u32 value;
  asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

INLINE u8* dynamic_shared() {
  extern __shared__ uint4 dynamic_memory[];
  return (u8*)dynamic_memory;
}
