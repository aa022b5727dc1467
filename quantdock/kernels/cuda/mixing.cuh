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

// Four lanes hold 128 columns of a row, as eight words each. Inputs and weights need only agree on
// their order, so it is the one that fills whole sectors.
template <typename Word>
INLINE void store_unit(uint4* unit, u32 quarter, Word word) {
  unit[quarter] = {word(0), word(1), word(2), word(3)};
  unit[4 + quarter] = {word(4), word(5), word(6), word(7)};
}
