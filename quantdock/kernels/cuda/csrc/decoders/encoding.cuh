// The sizes of a packed tile. tiles.py describes the layout and writes it.
#pragma once
#include "ptx/numbers.cuh"

// As in weight/__init__.py.
enum {
  AFFINE, INTEGER_LEVELS, FP8, NVFP4, MXFP4, EXL3_3INST, EXL3_MCG, EXL3_MUL1, TRELLIS, OFFSETS,
  EXL3_AND_A_HALF,  // EXL3_MUL1, with half a bit more than BITS
  WIDE_LEVELS = 12
};

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 128;
constexpr int STEPS = TILE_COLUMNS / 16;  // tensor-core instructions along a tile

INLINE int tiles_down(int rows) { return u32(rows + TILE_ROWS - 1) / TILE_ROWS; }
INLINE int tiles_across(int columns) { return u32(columns + TILE_COLUMNS - 1) / TILE_COLUMNS; }

template <int bits, int decoding, int group, typename ScaleType, bool symmetric, int factorbits>
struct Encoding {
  using Scale = ScaleType;
  static constexpr int BITS = bits, DECODING = decoding;
  static constexpr bool SYMMETRIC = symmetric;  // then no zero point is stored
  // If there are factors, each scale or offset is one of them times a float16 for its row's tile.
  static constexpr int FACTOR_BITS = factorbits, FIELDS = DECODING == OFFSETS ? 2 : 1;
  // Four-bit floats have scales of one byte, relative to a divisor for each row.
  static constexpr bool FP4 = DECODING == NVFP4 || DECODING == MXFP4;
  // A trellis has no groups, only a scale for each row. EXL3's applies once the rows are mixed.
  static constexpr bool EXL3 =
      DECODING >= EXL3_3INST && DECODING <= EXL3_MUL1 || DECODING == EXL3_AND_A_HALF;
  static constexpr bool UNGROUPED = EXL3 || DECODING == TRELLIS;
  static constexpr bool ROW_FACTORS = FP4 || DECODING == TRELLIS;

  static constexpr int GROUPS = TILE_COLUMNS / group, GROUP_STEPS = STEPS / GROUPS;
  static constexpr int HALF_BITS = 2 * BITS + (DECODING == EXL3_AND_A_HALF);
  static constexpr int CODE_BYTES = TILE_ROWS * TILE_COLUMNS * HALF_BITS / 16;
  static constexpr int SCALE_BYTES = TILE_ROWS * (FP4 ? 1 : Scale::BYTES);
  static constexpr int ZERO_BYTES = DECODING == OFFSETS              ? SCALE_BYTES
                                    : DECODING != AFFINE || SYMMETRIC ? 0
                                                                      : TILE_ROWS << (BITS == 8);
  static constexpr int GROUP_BYTES =
      UNGROUPED     ? 0
      : FACTOR_BITS ? TILE_ROWS * FIELDS * (GROUPS * FACTOR_BITS / 8 + 2)
                    : GROUPS * (SCALE_BYTES + ZERO_BYTES);

  // What a row's sums are still to be multiplied by, given its entry in `divisors`.
  static INLINE float row_gain(float entry, float gain) {
    return FP4 ? reciprocal(entry) : entry * gain;
  }

  // The order in which steps are best taken: a trellis hashes two streams' codes at once.
  static INLINE constexpr int step_at(int turn) {
    return DECODING == TRELLIS ? turn & 1 | (turn & 2) << 1 | (turn & 4) >> 1 : turn;
  }
};

// One for each layer.
struct Constants {
  u32 levels[6];      // a byte each, plus 64 unless WIDE; a trellis's second table is the last 8
  float gain;         // undoes the power of two that keeps rotated inputs in range
  float output_gain;  // EXL3: the part of that which waits until the outputs are mixed
};
