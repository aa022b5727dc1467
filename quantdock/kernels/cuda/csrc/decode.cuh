// From packed tiles to tensor-core fragments. tiles.py describes the layout and writes it.
// Needs BITS, DECODING, GROUP (columns under one stored scale) and SCALE_TYPE.
#pragma once
#include "numbers.cuh"

enum { AFFINE, INTEGER_LEVELS, FP8, NVFP4, MXFP4, EXL3_3INST, EXL3_MCG, EXL3_MUL1, TRELLIS };
enum { FP16_SCALES, BF16_SCALES, FP32_SCALES };

// Four-bit floats have scales of one byte, relative to a divisor for each row.
constexpr bool FP4 = DECODING == NVFP4 || DECODING == MXFP4;
// A trellis has no groups, only a scale for each row. EXL3's applies once the rows are mixed.
constexpr bool UNGROUPED = DECODING >= EXL3_3INST, EXL3 = UNGROUPED && DECODING != TRELLIS;
constexpr bool ROW_FACTORS = FP4 || DECODING == TRELLIS;

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 128;
constexpr int STEPS = TILE_COLUMNS / 16;  // tensor-core instructions along a tile
constexpr int GROUPS = TILE_COLUMNS / GROUP, GROUP_STEPS = STEPS / GROUPS;
constexpr int WORDS = 2 * BITS;  // of one lane in one tile
constexpr int CODE_BYTES = WORDS * 32 * 4;
constexpr int SCALE_BYTES = TILE_ROWS * (FP4 ? 1 : SCALE_TYPE == FP32_SCALES ? 4 : 2);
constexpr int ZERO_BYTES = TILE_ROWS * (DECODING != AFFINE ? 0 : BITS == 8 ? 2 : 1);
constexpr int GROUP_BYTES = UNGROUPED ? 0 : GROUPS * (SCALE_BYTES + ZERO_BYTES);

// One for each layer.
struct Constants {
  u32 levels[6];      // the codebook plus 64, a byte each; a trellis's second table is the last 8
  float gain;         // undoes the power of two that keeps rotated inputs in range
  float output_gain;  // EXL3: the part of that which waits until the outputs are mixed
};

// What a row's sums are still to be multiplied by, given its entry in `divisors`.
INLINE float row_gain(float entry, float gain) { return FP4 ? reciprocal(entry) : entry * gain; }

// The order in which steps are best taken: a trellis hashes two streams' codes at once.
INLINE constexpr int step_at(int turn) {
  return DECODING == TRELLIS ? turn & 1 | (turn & 2) << 1 | (turn & 4) >> 1 : turn;
}

// A lane's part of a tile.
struct Fields {
  u32 words[WORDS];

  INLINE void read(const u8* tile, u32 lane) {
    if constexpr (WORDS % 4 == 0) {
      UNROLL for (int i = 0; i < WORDS / 4; ++i)
        *(uint4*)(words + 4 * i) = ((const uint4*)tile)[32 * i + lane];
    } else {
      UNROLL for (int i = 0; i < WORDS / 2; ++i)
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

  static INLINE int offset(int step) { return BITS == 2 ? step % 2 * 2 : 0; }
};

// The scales and zero points of a lane's two rows. What a kernel does not use costs nothing.
struct Group {
  float scale[2];
  u32 scale_pair[2];
  u32 zero_pair[2];  // plus 2^MANTISSA, except at 8 bits

  INLINE void read(const u8* tile_groups, int index, u32 lane) {
    if constexpr (FP4) read_bytes(tile_groups, index, lane);
    else if constexpr (!UNGROUPED) read_floats(tile_groups, index, lane);
  }

  // These scales are as much too large as small_float's values are too small.
  INLINE void read_bytes(const u8* tile_groups, int index, u32 lane) {
    alignas(16) u32 words[4];
    if constexpr (GROUPS == 8) *(uint4*)words = ((const uint4*)tile_groups)[lane / 4];
    else *(uint2*)words = ((const uint2*)tile_groups)[lane / 4];
    u32 both = permute(words[index / 2], 0, index % 2 ? 0x4342 : 0x4140);
    if constexpr (DECODING == NVFP4) both = BF16 ? both * 16 + 0x70007000u : both * 128;
    else both = BF16 ? both * 128 : __vsubus2(both, 224 * 0x10001u) * 1024;
    UNROLL for (int row = 0; row < 2; ++row) {
      scale[row] = widen(both >> 16 * row);
      scale_pair[row] = __byte_perm(both, 0, row ? 0x3232 : 0x1010);
    }
  }

  INLINE void read_floats(const u8* tile_groups, int index, u32 lane) {
    const u8* scales = tile_groups + index * (SCALE_BYTES + ZERO_BYTES);
    const u8* zeros = scales + SCALE_BYTES;
    UNROLL for (int row = 0; row < 2; ++row) {
      if constexpr (SCALE_TYPE == FP32_SCALES) {
        scale[row] = ((const float*)scales)[lane / 4 * 2 + row];
        scale_pair[row] = make_pair(scale[row], scale[row]);
      } else {
        const u32 both = ((const u32*)scales)[lane / 4];
        const u16 bits = both >> 16 * row;
        scale[row] = SCALE_TYPE == BF16_SCALES ? from_bf16(bits) : from_fp16(bits);
        scale_pair[row] = (SCALE_TYPE == BF16_SCALES) == BF16
                              ? __byte_perm(both, 0, row ? 0x3232 : 0x1010)
                              : make_pair(scale[row], scale[row]);
      }
      if constexpr (DECODING == FP8) {
        scale[row] *= 256;  // see decode; this also keeps it clear of float16's subnormal numbers
        scale_pair[row] = make_pair(scale[row], scale[row]);
      } else if constexpr (BITS == 8) {
        const float zero = ((const u16*)zeros)[lane / 4 * 2 + row];
        zero_pair[row] = make_pair(zero, zero);
      } else if constexpr (DECODING == AFFINE) {
        const u32 both = ((const u16*)zeros)[lane / 4];
        zero_pair[row] = permute(both, power_pair(MANTISSA), row ? 0x5151 : 0x5050);
      }
    }
  }
};

// A field in the mantissa of a float whose exponent makes the field's lowest bit worth one reads
// as 2^exponent + code, so converting takes one instruction for two codes.
struct Field {
  u32 pair;
  int exponent;

  INLINE Field(u32 word, int position) {
    constexpr int WIDTH = BITS == 8 ? 4 : BITS;
    const int place = position % 8 + WIDTH <= MANTISSA ? position % 8 : 0;
    exponent = MANTISSA - place;
    const u32 mask = (((1 << WIDTH) - 1) << place) * 0x10001u;
    pair = mask_and_fill(word >> (position - place), mask, power_pair(exponent));
  }

  INLINE u32 value() const { return subtract_pairs(pair, power_pair(exponent)); }

  INLINE u32 minus(u32 zero_pair) const {
    if (exponent == MANTISSA) return subtract_pairs(pair, zero_pair);
    // 2^MANTISSA - 2^exponent: a run of ones under the next lower exponent.
    const u32 ones = ((1 << MANTISSA) - (2 << exponent)) * 0x10001u;
    return subtract_pairs(pair, subtract_pairs(zero_pair, power_pair(MANTISSA - 1) | ones));
  }
};

// Two E2M1 or E4M3 codes, moved into the lowest exponents of a 16-bit float, where subnormal codes
// stay subnormal. The sum carries a sign up to the top.
INLINE u32 small_float(u32 word, int position) {
  constexpr int WIDTH = FP4 ? 4 : 8, SHIFT = MANTISSA - (FP4 ? 1 : 3);
  constexpr u32 SIGN = 1 << (SHIFT + WIDTH - 1), MAGNITUDE = SIGN - (1 << SHIFT);
  const int place = position % 8;
  const u32 fields = word >> (position - place) & (((1 << WIDTH) - 1) << place) * 0x10001u;
  return multiply_add(fields, 1 << (SHIFT - place), (0x8000 - SIGN) * 0x10001u) &
         (0x8000 | MAGNITUDE) * 0x10001u;
}

// Four codebook levels for the low four nibbles. Every level's sign bit is clear, so a selector
// with its fourth bit set gives zero, and the two halves of a 16-level table simply add.
INLINE u32 look_up(const Constants& constants, u32 selectors, u32 flipped) {
  const u32* levels = constants.levels;
  const u32 low = permute(levels[0], levels[1], selectors);
  return BITS == 4 ? low + permute(levels[2], levels[3], flipped) : low;
}

// Two bytes of look_up's as numbers.
INLINE u32 level_pair(u32 levels, u32 selectors) {
  // Only byte 1 is used. The rest varies, or the compiler would reload a constant for each use.
  const u32 fill = power_pair(MANTISSA) + (threadIdx.x << 16);
  return subtract_pairs(permute(levels, fill, selectors), power_pair(MANTISSA) | 64 * 0x10001u);
}

#if DECODING == 8  // TRELLIS
#include "trellis.cuh"
#elif DECODING >= 5  // EXL3
#include "exl3.cuh"
#else
using Codes = Fields;

// One step's A fragment, exactly: code - zero, the codebook's level, or a float over a power of two.
INLINE void decode(u32 (&a)[4], const Codes& codes, int step, const Group& group,
                   const Constants& constants) {
  const u32 word = codes.nibbles(step);
  if constexpr (BITS == 16) {  // a dense expert
    UNROLL for (int i = 0; i < 4; ++i) a[i] = codes.words[4 * step + i];
  } else if constexpr (FP4) {
    UNROLL for (int i = 0; i < 4; ++i) a[i] = small_float(word, 4 * i);
  } else if constexpr (DECODING == FP8) {  // over 256
    const u32 high = codes.words[STEPS + step];
    const u32 bytes[2] = {blend(word, high << 4, 0x0f0f0f0f), blend(word >> 4, high, 0x0f0f0f0f)};
    UNROLL for (int i = 0; i < 4; ++i) {
      a[i] = small_float(bytes[i % 2], i / 2 * 8);
      if constexpr (BF16) a[i] = multiply_pairs(a[i], power_pair(112));
    }
  } else if constexpr (DECODING == INTEGER_LEVELS) {
    const u32 selectors = word >> Codes::offset(step) & ((1 << BITS) - 1) * 0x11111111u;
    const u32 flipped = selectors ^ 0x88888888u;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 levels = i < 2 ? look_up(constants, selectors, flipped)
                               : look_up(constants, upper_half(selectors), upper_half(flipped));
      a[i] = level_pair(levels, i % 2 ? 0x5352 : 0x5150);
    }
  } else if constexpr (BITS == 8) {  // by nibbles, since bf16's mantissa cannot hold a byte
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 low = subtract_pairs(Field(word, 4 * i).value(), group.zero_pair[i % 2]);
      a[i] = fma_pairs(Field(codes.words[STEPS + step], 4 * i).value(), power_pair(4), low);
    }
  } else {
    UNROLL for (int i = 0; i < 4; ++i)
      a[i] = Field(word, 4 * i + Codes::offset(step)).minus(group.zero_pair[i % 2]);
  }
}
#endif

INLINE void apply_scales(u32 (&a)[4], const Group& group) {
  if constexpr (UNGROUPED) return;
  UNROLL for (int i = 0; i < 4; ++i) a[i] = multiply_pairs(a[i], group.scale_pair[i % 2]);
}
