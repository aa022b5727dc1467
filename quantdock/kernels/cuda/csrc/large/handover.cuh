// From a warp that has part of an item to the one that finishes it. See pieces.cuh.
#pragma once
#include "ptx/barriers.cuh"
#include "ptx/numbers.cuh"

// Room in global memory for the COUNT sums of each lane of a warp, and for a signal that they are
// there. No scratch memory holds the signal by chance, and its reader clears it, so none needs
// zeroing. Beside the error of 8-bit inputs, NARROW sums lose nothing as bfloat16.
template <int COUNT, bool NARROW>
struct Handover {
  static constexpr int AT_ONCE = NARROW ? 8 : 4, STORES = COUNT / AT_ONCE;
  uint4* place;
  u64 signal;

  INLINE Handover(uint4* all, u32 number, u64 signal)
      : place(all + number * (32 * STORES + 8)), signal(signal) {}

  INLINE u64* flag() const { return (u64*)(place + 32 * STORES); }

  INLINE void give(const float (&sums)[COUNT], u32 lane) const {
    UNROLL for (int i = 0; i < STORES; ++i) {
      const float* v = sums + AT_ONCE * i;
      if constexpr (NARROW) __stcg(place + 32 * i + lane, make_pairs<BF16>(*(const float(*)[8])v));
      else __stcg((float4*)place + 32 * i + lane, make_float4(v[0], v[1], v[2], v[3]));
    }
    __syncwarp();
    if (lane == 0) release_to(flag(), signal);
  }

  INLINE void add_to(float (&sums)[COUNT], u32 lane) const {
    await_value(flag(), signal);
    UNROLL for (int i = 0; i < STORES; ++i) {
      const uint4 words = __ldcg(place + 32 * i + lane);
      float v[8] = {__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z),
                    __uint_as_float(words.w)};
      if constexpr (NARROW) widen_pairs<BF16>(v, words);
      UNROLL for (int k = 0; k < AT_ONCE; ++k) sums[AT_ONCE * i + k] += v[k];
    }
    __syncwarp();
    if (lane == 0) *flag() = 0;
  }
};
