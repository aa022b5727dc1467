// RotorQuant's trellis, as weight/trellis.py defines it.
//
// A tile's row is two streams. Word p of a lane has place p of its eight runs of codes: in its
// bytes the stream and the column, odd or even, and in their nibbles the row. So the codes before
// them are the same nibbles of earlier words, and all eight are hashed at once.
#pragma once
#include "decoders/group.cuh"
#include "decoders/words.cuh"

template <typename T, typename E>
struct TrellisCodes {
  static constexpr int BITS = E::BITS;
  Words<BITS> own, wrapped;  // before its first place, a run has the end of the column to its left

  INLINE void read(const u8* tile, u32 lane) {
    own.read(tile, lane), wrapped.read(tile, lane & ~3 | (lane + 3) % 4);
    UNROLL for (int i = 0; i < 2 * BITS; ++i)
      wrapped.words[i] = permute(own.words[i], wrapped.words[i], 0x2705);
  }

  // At three bits, the nibbles' top bits are left as they are.
  INLINE u32 at(int place) const {
    const u32 word = (place < 0 ? wrapped : own).nibbles(place & 7);
    return BITS == 2 ? word >> own.offset(place & 7) & 0x33333333 : word;
  }

  INLINE u32 shifted(int place) const {
    if constexpr (BITS == 2) return multiply_add(at(place), 2, 0);
    else return at(place) >> 1 & (BITS == 3 ? 0x33333333 : 0x77777777);
  }

  INLINE u32 first_selectors(int p) const {
    if constexpr (BITS == 2) return at(p) ^ shifted(p - 2) ^ shifted(p - 5);
    else if constexpr (BITS == 3) return (at(p) ^ at(p - 3) ^ shifted(p - 2)) & 0x77777777;
    else return at(p) ^ at(p - 2) ^ shifted(p - 2);
  }

  INLINE u32 second_selectors(int p) const {
    if constexpr (BITS == 2) return at(p - 3) ^ at(p - 4) ^ shifted(p - 1);
    else if constexpr (BITS == 3) return at(p - 1) & 0x77777777;
    else return at(p - 1) & 0x77777777 ^ shifted(p - 1);
  }

  // Of one octet of a step's columns: both rows of the even one, then of the odd.
  INLINE u32 levels(int step, int upper, const Constants& constants) const {
    const auto stream = [&](u32 selectors) { return step < 4 ? selectors : upper_half(selectors); };
    const int place = step % 4 * 2 + upper;
    const u32 first = first_selectors(place), second = second_selectors(place);
    return look_up<BITS>(constants, stream(first), stream(first ^ 0x88888888u)) +
           permute(constants.levels[4], constants.levels[5], stream(second));
  }

  INLINE void decode(u32 (&a)[4], int step, const Group<T, E>&, const Constants& constants) const {
    UNROLL for (int upper = 0; upper < 2; ++upper) {
      const u32 both = levels(step, upper, constants);
      UNROLL for (int row = 0; row < 2; ++row)
        a[2 * upper + row] = level_pair<T>(both, row ? 0x5351 : 0x5250);
    }
  }
};
