// A lane's part of a tile's codes, and the look-up in a codebook.
#pragma once
#include "decoders/encoding.cuh"
#include "ptx/bits.cuh"

template <int BITS>
struct Words {
  static constexpr int COUNT = 2 * BITS;
  u32 words[COUNT];

  INLINE void read(const u8* tile, u32 lane) {
    if constexpr (COUNT % 4 == 0) {
      UNROLL for (int i = 0; i < COUNT / 4; ++i)
        *(uint4*)(words + 4 * i) = ((const uint4*)tile)[32 * i + lane];
    } else {
      UNROLL for (int i = 0; i < COUNT / 2; ++i)
        *(uint2*)(words + 2 * i) = ((const uint2*)tile)[32 * i + lane];
    }
  }

  // A word that has the step's eight codes in its nibbles, each at bit offset(step).
  INLINE u32 nibbles(int step) const {
    if constexpr (BITS == 2) return words[step / 2];
    else if constexpr (BITS == 3) {
      const u32* three = words + step / 4 * 3;
      if (step % 4 < 3) return three[step % 4];
      return blend(blend(three[0] >> 3, three[1] >> 2, 0x11111111), three[2] >> 1, 0x33333333);
    } else return words[step];
  }

  // At 5 and 6 bits: the step's four codes of one row, a byte each.
  INLINE u32 bytes(int step, int row) const {
    constexpr int HIGH = BITS - 4;
    const int bit = (2 * step + row) * HIGH;
    const u32 plane = words[STEPS + bit / 8];
    const u32 high = bit % 8 < 4 ? plane << (4 - bit % 8) : plane >> (bit % 8 - 4);
    constexpr u32 MASK = ((1 << HIGH) - 1) * 0x10101010u;
    return mask_and_fill(words[step] >> 4 * row, 0x0f0f0f0f, high & MASK);
  }

  static INLINE int offset(int step) { return BITS == 2 ? step % 2 * 2 : 0; }
};

// Four codebook levels for the low four nibbles. Every level's sign bit is clear, so a selector
// with its fourth bit set gives zero, and the two halves of a 16-level table simply add.
template <int BITS>
INLINE u32 look_up(const Constants& constants, u32 selectors, u32 flipped) {
  const u32* levels = constants.levels;
  const u32 low = permute(levels[0], levels[1], selectors);
  return BITS == 4 ? low + permute(levels[2], levels[3], flipped) : low;
}

// Any 16 bytes, for the four nibbles in one half of a word.
INLINE u32 look_up_any(const u32* table, u32 word, int half) {
  const auto own = [&](u32 both) { return half ? upper_half(both) : both; };
  const u32 within = own(word & 0x77777777);
  return permute(permute(table[0], table[1], within), permute(table[2], table[3], within),
                 own(mask_and_fill(word >> 1, 0x44444444, 0x32103210)));
}

// Two bytes of look_up's as numbers.
template <typename T>
INLINE u32 level_pair(u32 levels, u32 selectors) {
  constexpr u32 BASE = power_pair<T>(T::MANTISSA);
  // Only byte 1 is used. The rest varies, or the compiler would reload a constant for each use.
  const u32 fill = BASE + (threadIdx.x << 16);
  return subtract_pairs<T>(permute(levels, fill, selectors), BASE | 64 * 0x10001u);
}
