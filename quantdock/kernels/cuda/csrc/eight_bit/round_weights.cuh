// From a packed tile to int8, in registers: decode, scale each row to fill int8, mix and round.
//
// A rounder does most of that when it is made. `word` finishes one of a lane's two rows in one
// step: four bytes, from the lower and then the upper octet of its columns. HalfRounder serves any
// format. Instructions set the product's pace, so the common formats have shorter ways.
#pragma once
#include "decoders/decoder.cuh"
#include "eight_bit/mixing.cuh"

template <typename E>
struct PackedTile {
  typename Decoder<F16, E>::Codes codes;
  const u8* groups;
  const Constants& constants;
  const float (&multipliers)[2];  // take the lane's rows of decoded weights to int8
  u32 lane;

  // With scales that take it to int8, in steps of `unit`.
  INLINE Group<F16, E> group(int index, float unit) const {
    Group<F16, E> own;
    own.read(groups, index, lane);
    UNROLL for (int row = 0; row < 2; ++row) {
      own.scale[row] = (multipliers[row] * unit) * (E::UNGROUPED ? 1 : own.scale[row]);
      if constexpr (E::DECODING == OFFSETS) own.offset[row] *= multipliers[row] * unit;
    }
    return own;
  }
};

template <typename E, bool MIXES>
struct HalfRounder {
  using T = F16;
  // So small a step keeps every format's scales in range. Adding 1.5 rounds to it.
  static constexpr float STEP = 1.0f / 1024;
  static constexpr u32 ROUNDER = 0x3e003e00;
  u32 pairs[2][MIXED_COLUMNS];

  INLINE HalfRounder(const PackedTile<E>& tile) {
    UNROLL for (int g = 0; g < E::GROUPS; ++g) {
      const auto group = tile.group(g, STEP);
      UNROLL for (int turn = g * E::GROUP_STEPS; turn < (g + 1) * E::GROUP_STEPS; ++turn) {
        const int step = E::step_at(turn);
        u32 a[4];
        tile.codes.decode(a, step, group, tile.constants);
        UNROLL for (int row = 0; row < 2; ++row) {
          u32 scales = finite_halves(group.scale[row]);  // a group of zeros may have any
          if constexpr (E::DECODING == OFFSETS) {
            UNROLL for (int i = row; i < 4; i += 2)
              a[i] = fma_pairs<T>(a[i], scales, finite_halves(group.offset[row]));
            scales = power_pair<T>(0);
          }
          scale(pairs[row], step, a[row], a[row + 2], scales);
        }
      }
    }
    if constexpr (MIXES) finish_mixing(pairs[0]), finish_mixing(pairs[1]);
  }

  static INLINE void scale(u32* row, int step, u32 lower, u32 upper, u32 scales) {
    if constexpr (MIXES) {  // with the transform's first round
      const auto signed_scales = [&](bool negated) { return scales ^ negated * 0x80008000u; };
      lower = multiply_pairs<T>(lower, signed_scales(is_negated(2 * step)));
      row[2 * step] = fma_pairs<T>(upper, signed_scales(is_negated(2 * step + 1)), lower);
      row[2 * step + 1] = fma_pairs<T>(upper, signed_scales(!is_negated(2 * step + 1)), lower);
    } else {
      row[2 * step] = fma_pairs<T>(lower, scales, ROUNDER);
      row[2 * step + 1] = fma_pairs<T>(upper, scales, ROUNDER);
    }
  }

  static INLINE void finish_mixing(u32* row) {
    UNROLL for (int distance = 2; distance < MIXED_COLUMNS; distance *= 2)
      UNROLL for (int i = 0; i < MIXED_COLUMNS; ++i)
        if (!(i & distance)) {
          const u32 low = row[i], high = row[i + distance];
          row[i] = add_pairs<T>(low, high), row[i + distance] = subtract_pairs<T>(low, high);
        }
    UNROLL for (int i = 0; i < MIXED_COLUMNS; ++i) row[i] = add_pairs<T>(row[i], ROUNDER);
  }

  INLINE u32 word(int row, int step) const {
    return __byte_perm(pairs[row][2 * step], pairs[row][2 * step + 1], 0x6420);
  }
};

// Fixed-point pairs have eight bits of fraction. Sums and multiples of a word are those of its two
// numbers, since what a negative one borrows from its neighbour is lost in the fraction.
INLINE u32 whole_parts(u32 first, u32 second) { return __byte_perm(first, second, 0x7531); }
constexpr u32 FIXED_ONE = 256, FIXED_HALVES = 0x00800080;

// The rounds of a Walsh-Hadamard transform that pair words whose numbers differ in one bit of BITS.
// Two rounds take six instructions for four words, since one instruction adds three.
template <u32 BITS, int COUNT>
INLINE void mix_words(u32 (&v)[COUNT]) {
  constexpr u32 NEAR = BITS & -BITS, FAR = (BITS - NEAR) & -(BITS - NEAR);
  if constexpr (BITS != 0) {
    UNROLL for (int i = 0; i < COUNT; ++i) {
      if (i & (NEAR | FAR)) continue;
      const u32 sum = v[i] + v[i + NEAR], difference = v[i] - v[i + NEAR];
      const u32 c = FAR ? v[i + FAR] : 0, d = FAR ? v[i + FAR + NEAR] : 0;
      const auto add = [](u32 a, u32 b, u32 c) { return FAR ? unmerged(a + b) + c : a; };
      v[i + FAR] = add(sum, -c, -d), v[i + FAR + NEAR] = add(difference, -c, d);
      v[i] = add(sum, c, d), v[i + NEAR] = add(difference, c, -d);
    }
    mix_words<BITS - NEAR - FAR>(v);
  }
}

// Narrow integers, mixed. The rounds within a group come before its scale, on four codes at once.
template <typename E>
struct IntegerRounder {
  static constexpr int RUN = E::GROUP_STEPS;
  u32 pairs[2][MIXED_COLUMNS];

  // What the rounds within a group make of a zero point of one, in their output of this number.
  static INLINE constexpr int zero_weight(int first_step, int output) {
    int sum = 0;
    for (int s = 0; s < RUN; ++s)
      sum += is_negated(2 * (first_step + s)) ^ is_odd(s & output) ? -1 : 1;
    return sum;
  }

  INLINE IntegerRounder(const PackedTile<E>& tile) {
    UNROLL for (int first = 0; first < STEPS; first += RUN) {
      const auto group = tile.group(first / RUN, FIXED_ONE);
      UNROLL for (int row = 0; row < 2; ++row) {
        u32 bytes[RUN];  // plus 128, which no sum reaches under these signs
        UNROLL for (int s = 0; s < RUN; ++s) {
          const int step = first + s, position = 4 * row + tile.codes.own.offset(step);
          const u32 mask = ((1 << E::BITS) - 1) * 0x01010101u;
          const u32 codes = tile.codes.own.nibbles(step) >> position & mask;
          bytes[s] = (is_negated(2 * step) ? -codes : codes) + (s == 0) * 0x80808080u;
        }
        mix_words<RUN - 1>(bytes);
        const u32 zeros = permute(group.zero_pair[row], 0, 0);
        const u32 scale = __float2int_rn(group.scale[row]);
        const u32 offset = unmerged(-128 * 0x10001u * scale);
        UNROLL for (int s = 0; s < RUN; ++s) {
          const u32 four = bytes[s] - zero_weight(first, s) * zeros;
          // An upper octet's sign differs in odd steps, which only exchanges the rounds' outputs.
          const u32 sign = RUN == 1 && first % 2 ? -1 : 1, other = RUN == 1 ? 0 : s ^ 1;
          pairs[row][2 * (first + s)] =
              multiply_add(four & 0x00ff00ff, scale, offset + (first == 0) * FIXED_HALVES);
          pairs[row][2 * (first + other) + 1] =
              multiply_add(permute(four, 0, 0x4341), sign * scale, sign * offset);
        }
      }
    }
    UNROLL for (int row = 0; row < 2; ++row) mix_words<MIXED_COLUMNS - 2 * RUN + 1>(pairs[row]);
  }

  INLINE u32 word(int row, int step) const {
    return whole_parts(pairs[row][2 * step], pairs[row][2 * step + 1]);
  }
};

// A codebook's levels, unmixed: each group rounds its codebook, and the codes choose from that.
template <typename E>
struct LevelRounder {
  static constexpr int WORDS = E::BITS == 4 ? 4 : E::BITS - 1;
  u32 tables[E::GROUPS][2][4] = {}, selectors[STEPS];

  INLINE LevelRounder(const PackedTile<E>& tile) {
    UNROLL for (int g = 0; g < E::GROUPS; ++g) {
      const auto group = tile.group(g, FIXED_ONE);
      UNROLL for (int i = 0; i < 2 * WORDS; ++i) {
        const auto rounded = [&](u32 bytes) {
          const u32 levels = permute(tile.constants.levels[i / 2], 0, bytes) - 64 * 0x10001u;
          return multiply_add(levels, __float2int_rn(group.scale[i % 2]), FIXED_HALVES);
        };
        tables[g][i % 2][i / 2] = whole_parts(rounded(0x4140), rounded(0x4342));
      }
    }
    const auto& codes = tile.codes.own;
    UNROLL for (int step = 0; step < STEPS; ++step)  // a row in each half
      selectors[step] = permute(codes.nibbles(step), 0, 0x3120) >> codes.offset(step);
  }

  INLINE u32 word(int row, int step) const {
    const u32* table = tables[step / E::GROUP_STEPS][row];
    if constexpr (E::BITS == 4) return look_up_any(table, selectors[step], row);
    const u32 both = selectors[step] & ((1 << E::BITS) - 1) * 0x11111111u;
    return permute(table[0], table[1], row ? upper_half(both) : both);
  }
};

// RotorQuant's trellis, unmixed. Its levels are bytes already, so its rows' multipliers are one.
template <typename E>
struct TrellisRounder {
  u32 levels[STEPS][2];

  INLINE TrellisRounder(const PackedTile<E>& tile) {
    Constants raised = tile.constants;  // by 128 in all, which is a change of the top bit
    raised.levels[4] += 0x40404040, raised.levels[5] += 0x40404040;
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      const int step = E::step_at(i / 2);
      levels[step][i % 2] = tile.codes.levels(step, i % 2, raised);
    }
  }

  INLINE u32 word(int row, int step) const {
    return permute(levels[step][0], levels[step][1], row ? 0x7531 : 0x6420) ^ 0x80808080;
  }
};

template <typename E, bool MIXES>
using Rounder = Either<
    MIXES, Either<E::DECODING == AFFINE && E::BITS <= 4, IntegerRounder<E>, HalfRounder<E, true>>,
    Either<E::DECODING == INTEGER_LEVELS, LevelRounder<E>,
           Either<E::DECODING == TRELLIS, TrellisRounder<E>, HalfRounder<E, false>>>>;
