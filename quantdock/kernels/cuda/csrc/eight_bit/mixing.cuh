// Before they are rounded, each unit of 128 inputs and weights gets fixed signs and a Walsh-
// Hadamard transform. That spreads an outlier, and multiplies a product by 128. Four lanes hold a
// unit of a row: each has one pair of every octet of columns.
#pragma once
#include "ptx/language.cuh"

// The sign bits for a lane's pair. They are the Rudin-Shapiro sequence, whose transform is flat.
// Without them, an offset that the columns share would pile up in one of them.
INLINE u32 signs(int octet, u32 quarter) {
  const auto adjacent_ones = [](u32 n) { return u32(__popc(n & n >> 1)); };
  const u32 low = octet % 2 * 8 + 2 * quarter;  // only two of these to count, for all octets
  const u32 own = adjacent_ones(low) % 2 << 15 | adjacent_ones(low + 1) << 31;
  return own ^ adjacent_ones(octet) % 2 * 0x80008000;
}

// A lane's eight words of a unit. Inputs and weights need only agree on their order, so it is the
// one that fills whole sectors.
template <typename Word>
INLINE void store_unit(uint4* unit, u32 quarter, Word word) {
  unit[quarter] = {word(0), word(1), word(2), word(3)};
  unit[4 + quarter] = {word(4), word(5), word(6), word(7)};
}
