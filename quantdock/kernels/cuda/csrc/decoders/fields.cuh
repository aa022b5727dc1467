// Codes that each stand for one weight: integers, a codebook's levels and small floats.
#pragma once
#include "decoders/group.cuh"
#include "decoders/words.cuh"

// A field in the mantissa of a float whose exponent makes the field's lowest bit worth one reads
// as 2^exponent + code, so converting takes one instruction for two codes.
template <typename T, int WIDTH>
struct Field {
  static constexpr int MANTISSA = T::MANTISSA;
  u32 pair;
  int exponent;

  INLINE Field(u32 word, int position) {
    const int place = position % 8 + WIDTH <= MANTISSA ? position % 8 : 0;
    exponent = MANTISSA - place;
    const u32 mask = (((1 << WIDTH) - 1) << place) * 0x10001u;
    pair = mask_and_fill(word >> (position - place), mask, power_pair<T>(exponent));
  }

  INLINE u32 value() const { return subtract_pairs<T>(pair, power_pair<T>(exponent)); }

  INLINE u32 minus(u32 zero_pair) const {
    if (exponent == MANTISSA) return subtract_pairs<T>(pair, zero_pair);
    // 2^MANTISSA - 2^exponent: a run of ones under the next lower exponent.
    const u32 ones = ((1 << MANTISSA) - (2 << exponent)) * 0x10001u;
    const u32 zero = subtract_pairs<T>(zero_pair, power_pair<T>(MANTISSA - 1) | ones);
    return subtract_pairs<T>(pair, zero);
  }
};

// Two E2M1 or E4M3 codes, moved into the lowest exponents of a 16-bit float, where subnormal codes
// stay subnormal. The sum carries a sign up to the top.
template <typename T, int WIDTH>
INLINE u32 small_float(u32 word, int position) {
  constexpr int SHIFT = T::MANTISSA - (WIDTH == 4 ? 1 : 3);
  constexpr u32 SIGN = 1 << (SHIFT + WIDTH - 1), MAGNITUDE = SIGN - (1 << SHIFT);
  const int place = position % 8;
  const u32 fields = word >> (position - place) & (((1 << WIDTH) - 1) << place) * 0x10001u;
  return multiply_add(fields, 1 << (SHIFT - place), (0x8000 - SIGN) * 0x10001u) &
         (0x8000 | MAGNITUDE) * 0x10001u;
}

// Two of a word's int8, which `selectors` puts in the low bytes of its halves. bfloat16's mantissa
// cannot hold a byte, so the sign bit goes into what is subtracted.
template <typename T>
INLINE u32 signed_pair(u32 bytes, u32 selectors) {
  constexpr u32 BASE = power_pair<T>(T::MANTISSA);
  const u32 pair = permute(bytes, 0, selectors);
  return subtract_pairs<T>(mask_and_fill(pair, 0x007f007f, BASE),
                           mask_and_fill(pair, 0x00800080, BASE));
}

template <typename T, typename E>
struct FieldCodes {
  static constexpr int BITS = E::BITS;
  Words<BITS> own;

  INLINE void read(const u8* tile, u32 lane) { own.read(tile, lane); }

  // Codes of 4 to 6 bits, each plus base(row).
  INLINE void raise(u32 (&a)[4], int step) const {
    constexpr u32 BASE = power_pair<T>(T::MANTISSA);
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (BITS == 4) a[i] = Field<T, 4>(own.nibbles(step), 4 * i).pair;
      else a[i] = permute(own.bytes(step, i % 2), BASE, i / 2 ? 0x5351 : 0x5250);
    }
  }

  static INLINE float base(int row) {
    return 1 << (BITS == 4 ? Field<T, 4>(0, 4 * row).exponent : T::MANTISSA);
  }

  // Exactly code - zero, the codebook's level, or a float over a power of two.
  INLINE void decode(u32 (&a)[4], int step, const Group<T, E>& group,
                     const Constants& constants) const {
    const u32 word = own.nibbles(step);
    if constexpr (BITS == 16) {  // a dense expert
      UNROLL for (int i = 0; i < 4; ++i) a[i] = own.words[4 * step + i];
    } else if constexpr (E::FP4) {
      UNROLL for (int i = 0; i < 4; ++i) a[i] = small_float<T, 4>(word, 4 * i);
    } else if constexpr (E::DECODING == FP8) {  // over 256
      const u32 high = own.words[STEPS + step];
      const u32 bytes[2] = {blend(word, high << 4, 0x0f0f0f0f), blend(word >> 4, high, 0x0f0f0f0f)};
      UNROLL for (int i = 0; i < 4; ++i) {
        a[i] = small_float<T, 8>(bytes[i % 2], i / 2 * 8);
        if constexpr (T::IS_BF16) a[i] = multiply_pairs<T>(a[i], power_pair<T>(112));
      }
    } else if constexpr (E::DECODING == INTEGER_LEVELS) {
      const u32 selectors = word >> own.offset(step) & ((1 << BITS) - 1) * 0x11111111u;
      const u32 flipped = selectors ^ 0x88888888u;
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 levels =
            i < 2 ? look_up<BITS>(constants, selectors, flipped)
                  : look_up<BITS>(constants, upper_half(selectors), upper_half(flipped));
        a[i] = level_pair<T>(levels, i % 2 ? 0x5352 : 0x5150);
      }
    } else if constexpr (E::DECODING == WIDE_LEVELS) {
      UNROLL for (int i = 0; i < 4; ++i)
        a[i] = signed_pair<T>(look_up_any(constants.levels, word, i / 2), i % 2 ? 0x4342 : 0x4140);
    } else if constexpr (BITS == 5 || BITS == 6) {
      raise(a, step);
      UNROLL for (int i = 0; i < 4; ++i) a[i] = subtract_pairs<T>(a[i], group.zero_pair[i % 2]);
    } else if constexpr (BITS == 8) {  // by nibbles, since bf16's mantissa cannot hold a byte
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 low = subtract_pairs<T>(Field<T, 4>(word, 4 * i).value(), group.zero_pair[i % 2]);
        const u32 high = Field<T, 4>(own.words[STEPS + step], 4 * i).value();
        a[i] = fma_pairs<T>(high, power_pair<T>(4), low);
      }
    } else {
      UNROLL for (int i = 0; i < 4; ++i)
        a[i] = Field<T, BITS>(word, 4 * i + own.offset(step)).minus(group.zero_pair[i % 2]);
    }
  }
};
