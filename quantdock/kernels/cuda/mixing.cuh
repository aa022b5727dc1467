// A Walsh-Hadamard transform over MIXED columns that lie eight apart, as one lane's columns do.
// Done to both the inputs and the weights, it spreads an outlier and multiplies a product by MIXED.
#pragma once
#include "numbers.cuh"

template <int FIRST_DISTANCE, typename Value, int COUNT, typename Butterfly>
INLINE void mix(Value (&values)[COUNT], Butterfly butterfly) {
  UNROLL for (int distance = FIRST_DISTANCE; distance < MIXED; distance *= 2)
    UNROLL for (int i = 0; i < COUNT; ++i)
      if (!(i & distance)) butterfly(values[i], values[i + distance]);
}
