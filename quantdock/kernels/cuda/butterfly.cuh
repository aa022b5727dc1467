// A Walsh-Hadamard transform of SPAN values, of which each of some neighbouring threads has eight.
// Needs THREADS, the most in a block.
#pragma once
#include "numbers.cuh"

INLINE void butterfly(float (&v)[8]) {
  UNROLL for (int distance = 1; distance < 8 && distance < SPAN; distance *= 2)
    UNROLL for (int i = 0; i < 8; ++i)
      if (!(i & distance)) {
        const float low = v[i], high = v[i | distance];
        v[i] = low + high, v[i | distance] = low - high;
      }
  UNROLL for (int distance = 1; distance < SPAN / 8; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
    UNROLL for (int i = 0; i < 8; ++i) {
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
