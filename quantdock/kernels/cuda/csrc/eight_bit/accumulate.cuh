// mma/accumulate.cuh for Hopper's int8 tensor cores: one warp's tile, times inputs of 128 swizzled
// bytes a token.
#pragma once
#include "eight_bit/round_weights.cuh"
#include "mma/accumulate.cuh"

struct RowConstants : Constants {
  float multipliers[2];
};

template <typename E, bool MIXES>
struct IntegerAccumulator {
  // Returns with its last instructions still reading the inputs.
  template <int COUNT, typename Release, typename Refill>
  static INLINE void add(int (&sums)[1][COUNT][4], Stage stage, const RowConstants& constants,
                         u32 lane, Release release_previous, Refill) {
    const u32 start = (shared_address(stage.inputs) & 0x3ffff) / 16;
    PackedTile<E> tile = {{}, stage.groups, constants, constants.multipliers, lane};
    tile.codes.read(stage.codes, lane);
    const Rounder<E, MIXES> rounder(tile);
    // Two batches take turns with their registers. The second runs beside the next tile's decoding.
    multiply<0>(sums[0], rounder, start);
    release_previous();
    multiply<2>(sums[0], rounder, start);
  }

  // Two runs of 32 columns. Returns once those before them are done.
  template <int FIRST, int COUNT>
  static INLINE void multiply(int (&sums)[COUNT][4], const Rounder<E, MIXES>& rounder, u32 start) {
    u32 a[2][4];
    UNROLL for (int i = 0; i < 8; ++i) {
      a[i / 4][i % 4] = rounder.word(i % 2, 2 * FIRST + i / 2);
      asm volatile("" : "+r"(a[i / 4][i % 4]));
    }
    begin_wgmma();
    UNROLL for (int i = 0; i < 2; ++i) wgmma(sums, a[i], swizzled_matrix(start + 2 * (FIRST + i)));
    commit_wgmma(), await_older_wgmma();
  }
};
