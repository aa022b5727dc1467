// A Walsh-Hadamard transform of SPAN values, of which each of some neighbouring threads has COUNT.
#pragma once
#include "ptx/language.cuh"

template <int SPAN, int THREADS, int COUNT>  // THREADS is the most in a block
INLINE void butterfly(float (&v)[COUNT]) {
  UNROLL for (int distance = 1; distance < COUNT && distance < SPAN; distance *= 2)
    UNROLL for (int i = 0; i < COUNT; ++i)
      if (!(i & distance)) {
        const float low = v[i], high = v[i | distance];
        v[i] = low + high, v[i | distance] = low - high;
      }
  UNROLL for (int distance = 1; distance < SPAN / COUNT; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
    UNROLL for (int i = 0; i < COUNT; ++i) {
      float other;
      if (distance < 32) {
        other = __shfl_xor_sync(~0u, v[i], distance);
      } else {
        __shared__ float exchange[THREADS];
        exchange[threadIdx.x] = v[i];
        __syncthreads();
        other = exchange[threadIdx.x ^ distance];
        __syncthreads();
      }
      v[i] = other + sign * v[i];
    }
  }
}
