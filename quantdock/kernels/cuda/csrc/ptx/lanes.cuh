// Sums and maxima across a warp.
#pragma once
#include "ptx/warp.cuh"

// Over the lanes whose numbers differ only in the bits from FIRST up to STOP.
template <int FIRST, int STOP>
INLINE float sum_over(float value) {
  UNROLL for (int bit = FIRST; bit < STOP; bit *= 2)
    value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

template <int FIRST, int STOP>
INLINE float max_over(float value) {
  UNROLL for (int bit = FIRST; bit < STOP; bit *= 2)
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}
