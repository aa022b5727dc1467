// One warp's product of TILES weight tiles and TOKENS rows of inputs, all in shared memory.
// Weights are the A operand, so few tokens waste little. Inputs lie in two halves of 64 columns,
// 128 bytes a token, with the 16-byte chunks swizzled by the token's number.
#pragma once
#include "decoders/encoding.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

struct Stage {
  const u8* inputs;
  const u8* codes;
  const u8* groups;
};

template <typename D, int TOKENS, int TILES, bool WGMMA>  // D is a Decoder
struct Accumulator {
  using T = typename D::Number;
  static constexpr int OCTETS = (TOKENS + 7) / 8, HALF_BYTES = TOKENS * 128;
  static constexpr int GROUP_STEPS = D::GROUP_STEPS;

  template <int COUNT>  // of octets of tokens, at most OCTETS
  using Sums = float[TILES][COUNT][4];

  static INLINE u32 input_offset(u32 token, u32 chunk) {
    return chunk / 8 * HALF_BYTES + token * 128 + (chunk % 8 ^ token % 8) * 16;
  }

  template <int COUNT>
  static INLINE void start(Sums<COUNT>& sums) {
    if constexpr (WGMMA) pin_all(sums);
  }

  template <int COUNT>
  static INLINE void finish(Sums<COUNT>& sums) {
    if constexpr (WGMMA) await_all_wgmma(), start(sums);
  }

  template <int COUNT, typename Release, typename Refill>
  static INLINE void add(Sums<COUNT>& sums, Stage stage, const Constants& constants, u32 lane,
                         Release release_previous, Refill refill_previous) {
    if constexpr (WGMMA)
      by_warpgroup(sums, stage, constants, lane, release_previous, refill_previous);
    else release_previous(), refill_previous(), by_warp(sums, stage, constants, lane);
  }

  // Returns with its last batch of instructions still reading the inputs.
  template <int COUNT, typename Release, typename Refill>
  static INLINE void by_warpgroup(Sums<COUNT>& sums, Stage stage, const Constants& constants,
                                  u32 lane, Release release_previous, Refill refill_previous) {
    constexpr int BATCH = (TOKENS <= 64 ? 4 : 2) / TILES;  // steps decoded while as many multiply
    const u32 start = (shared_address(stage.inputs) & 0x3ffff) / 16;
    typename D::Codes codes[TILES];
    typename D::Group groups[TILES];
    UNROLL for (int t = 0; t < TILES; ++t) codes[t].read(stage.codes + t * D::CODE_BYTES, lane);
    UNROLL for (int first = 0; first < STEPS; first += BATCH) {
      u32 a[BATCH][TILES][4];
      UNROLL for (int s = 0; s < BATCH; ++s) {
        const int step = D::step_at(first + s);
        UNROLL for (int t = 0; t < TILES; ++t) {
          if (step % GROUP_STEPS == 0)
            groups[t].read(stage.groups + t * D::GROUP_BYTES, step / GROUP_STEPS, lane);
          codes[t].decode(a[s][t], step, groups[t], constants);
          groups[t].apply_scales(a[s][t]);
          UNROLL for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(a[s][t][i]));
        }
      }
      begin_wgmma();
      UNROLL for (int s = 0; s < BATCH; ++s) {
        const int step = D::step_at(first + s);
        UNROLL for (int t = 0; t < TILES; ++t)
          wgmma<T>(sums[t], a[s][t],
                   swizzled_matrix(start + (step / 4 * HALF_BYTES + step % 4 * 32) / 16));
      }
      commit_wgmma();
      if (first == STEPS / 2) refill_previous();
      await_older_wgmma();
      if (first == 0) release_previous();
    }
  }

  template <int COUNT>
  static INLINE void by_warp(Sums<COUNT>& sums, Stage stage, const Constants& constants, u32 lane) {
    // With few tokens, scaling a group's sums takes fewer instructions than scaling its weights.
    // Offsets then go with the sum of the inputs, and so does the base that codes are read with.
    constexpr bool SUMS_INPUTS = D::DECODING == OFFSETS && OCTETS == 1 && D::BITS / 4 == 1;
    constexpr bool IS_SCALED = D::DECODING != OFFSETS && !D::FP4 && !D::UNGROUPED;
    constexpr bool SCALE_SUMS = SUMS_INPUTS || IS_SCALED && OCTETS <= 2 && OCTETS <= GROUP_STEPS;
    typename D::Codes codes[TILES];
    UNROLL for (int t = 0; t < TILES; ++t) codes[t].read(stage.codes + t * D::CODE_BYTES, lane);
    u32 b[COUNT][4];  // of two steps
    UNROLL for (int g = 0; g < D::GROUPS; ++g) {
      typename D::Group groups[TILES];
      Sums<COUNT> unscaled = {};
      float inputs[4] = {};
      UNROLL for (int t = 0; t < TILES; ++t)
        groups[t].read(stage.groups + t * D::GROUP_BYTES, g, lane);
      UNROLL for (int turn = g * GROUP_STEPS; turn < (g + 1) * GROUP_STEPS; ++turn) {
        const int step = D::step_at(turn);
        if (step % 2 == 0) {
          const u8* half = stage.inputs + step / 4 * HALF_BYTES;
          const int at = input_offset(lane % 8 % TOKENS, step % 4 * 2 + lane / 8);
          UNROLL for (int o = 0; o < COUNT; ++o) load_fragments(b[o], half + at + o * 1024);
        }
        constexpr u32 ONES = power_pair<T>(0);
        if constexpr (SUMS_INPUTS) mma<T>(inputs, {ONES, ONES, ONES, ONES}, b[0] + step % 2 * 2);
        UNROLL for (int t = 0; t < TILES; ++t) {
          u32 a[4];
          if constexpr (SUMS_INPUTS) codes[t].raise(a, step);
          else codes[t].decode(a, step, groups[t], constants);
          if constexpr (!SCALE_SUMS) groups[t].apply_scales(a);
          UNROLL for (int o = 0; o < COUNT; ++o)
            mma<T>(SCALE_SUMS ? unscaled[t][o] : sums[t][o], a, b[o] + step % 2 * 2);
        }
      }
      if constexpr (SCALE_SUMS) {
        UNROLL for (int t = 0; t < TILES; ++t)
          UNROLL for (int o = 0; o < COUNT; ++o)
            UNROLL for (int i = 0; i < 4; ++i) {
              if constexpr (SUMS_INPUTS) {
                const float zero = D::Codes::base(i / 2) + (1 << (D::BITS - 1));
                unscaled[t][o][i] -= zero * inputs[i];
                sums[t][o][i] += groups[t].offset[i / 2] * inputs[i];
              }
              sums[t][o][i] += unscaled[t][o][i] * groups[t].scale[i / 2];
            }
      }
    }
  }
};
