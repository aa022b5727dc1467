// Unless a rotation has done so, inputs and weights are mixed before they are rounded: the 16
// columns of a unit that lie 8 apart get fixed signs and a Walsh-Hadamard transform. That spreads
// an outlier, and multiplies a product by 16. One lane holds such a set, so mixing weights takes no
// shuffle.
#pragma once
#include "ptx/language.cuh"

enum { UNROUNDED, ROUNDED, MIXED };  // how a product takes its inputs

constexpr int MIXED_COLUMNS = 16;

INLINE constexpr bool is_odd(u32 nibble) { return 0x6996 >> nibble & 1; }  // in its count of ones

// The Rudin-Shapiro sequence, whose transform is flat. Without it, an offset that the columns share
// would pile up in one of them.
INLINE constexpr bool is_negated(u32 octet) { return is_odd(octet & octet >> 1); }
