// One warp's product of TILES weight tiles and TOKENS rows of inputs, all in shared memory.
// Weights are the A operand, so few tokens waste little. Inputs lie in two halves of 64 columns,
// 128 bytes a token, with the 16-byte chunks swizzled by the token's number.
#pragma once
#include "decoders/encoding.cuh"
#include "ptx/bits.cuh"
#include "ptx/lanes.cuh"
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
  static constexpr bool HAS_WIDE_OFFSETS = D::DECODING == OFFSETS && D::BITS >= 4;
  static constexpr bool BY_QUARTER = HAS_WIDE_OFFSETS && TOKENS == 2 && D::GROUPS <= 4;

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
    if constexpr (BY_QUARTER) {
      UNROLL for (int i = 0; i < 4 * TILES; ++i)
        sums[i / 4][0][i % 4] = sum_over<1, 4>(sums[i / 4][0][i % 4]);
    }
  }

  template <int COUNT, typename Release, typename Refill>
  static INLINE void add(Sums<COUNT>& sums, Stage stage, const Constants& constants, u32 lane,
                         Release release_previous, Refill refill_previous) {
    if constexpr (WGMMA)
      by_warpgroup(sums, stage, constants, lane, release_previous, refill_previous);
    else if constexpr (BY_QUARTER)
      release_previous(), refill_previous(), by_quarter(sums, stage, lane);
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
    constexpr bool IS_SCALED = D::DECODING != OFFSETS && !D::FP4 && !D::UNGROUPED;
    constexpr bool SCALE_SUMS = IS_SCALED && OCTETS <= 2 && OCTETS <= GROUP_STEPS;
    constexpr bool SHARES_GROUPS = HAS_WIDE_OFFSETS && D::GROUPS == 4;  // a lane works out one
    typename D::Codes codes[TILES];
    typename D::Group own[TILES];
    UNROLL for (int t = 0; t < TILES; ++t) {
      codes[t].read(stage.codes + t * D::CODE_BYTES, lane);
      if constexpr (SHARES_GROUPS)
        own[t].template read<true>(stage.groups + t * D::GROUP_BYTES, lane % 4, lane);
    }
    u32 b[COUNT][4];  // of two steps
    UNROLL for (int g = 0; g < D::GROUPS; ++g) {
      typename D::Group groups[TILES];
      Sums<COUNT> unscaled = {};
      UNROLL for (int t = 0; t < TILES; ++t) {
        if constexpr (SHARES_GROUPS) groups[t] = own[t].from_lane(g);
        else groups[t].read(stage.groups + t * D::GROUP_BYTES, g, lane);
      }
      UNROLL for (int turn = g * GROUP_STEPS; turn < (g + 1) * GROUP_STEPS; ++turn) {
        const int step = D::step_at(turn);
        if (step % 2 == 0) {
          const u8* half = stage.inputs + step / 4 * HALF_BYTES;
          const int at = input_offset(lane % 8 % TOKENS, step % 4 * 2 + lane / 8);
          UNROLL for (int o = 0; o < COUNT; ++o) load_fragments(b[o], half + at + o * 1024);
        }
        UNROLL for (int t = 0; t < TILES; ++t) {
          u32 a[4];
          codes[t].decode(a, step, groups[t], constants);
          if constexpr (!SCALE_SUMS) groups[t].apply_scales(a);
          UNROLL for (int o = 0; o < COUNT; ++o)
            mma<T>(SCALE_SUMS ? unscaled[t][o] : sums[t][o], a, b[o] + step % 2 * 2);
        }
      }
      if constexpr (SCALE_SUMS) {
        UNROLL for (int t = 0; t < TILES; ++t)
          UNROLL for (int o = 0; o < COUNT; ++o)
            UNROLL for (int i = 0; i < 4; ++i)
              sums[t][o][i] += unscaled[t][o][i] * groups[t].scale[i / 2];
      }
    }
  }

  // Two tokens leave six of a product's eight columns free, so each quarter of the tile gets two,
  // and a lane scales only its own quarter's sums. Offsets go with the sum of the inputs, and so
  // does the base that codes are read with.
  static INLINE void by_quarter(Sums<1>& sums, Stage stage, u32 lane) {
    typename D::Codes codes[TILES];
    UNROLL for (int t = 0; t < TILES; ++t) codes[t].read(stage.codes + t * D::CODE_BYTES, lane);
    u32 b[4];
    load_fragments(b, stage.inputs + input_offset(lane % 2, lane % 8 / 2 * 4 + lane / 8));
    constexpr u32 ONES = power_pair<T>(0);
    float inputs[4] = {};
    UNROLL for (int i = 0; i < 4; i += 2) mma<T>(inputs, {ONES, ONES, ONES, ONES}, b + i);
    Sums<1> unscaled[2] = {};  // two chains of products, each half as long
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const u32 is_own = lane / 8 == step / 2, *all = b + step % 2 * 2;
      const u32 kept[2] = {multiply_add(all[0], is_own, 0), multiply_add(all[1], is_own, 0)};
      UNROLL for (int t = 0; t < TILES; ++t) {
        u32 a[4];
        codes[t].raise(a, step);
        mma<T>(unscaled[step % 2][t][0], a, kept);
      }
    }
    UNROLL for (int t = 0; t < TILES; ++t) {
      typename D::Group group;
      group.template read<true>(stage.groups + t * D::GROUP_BYTES, lane % 4 * D::GROUPS / 4, lane);
      UNROLL for (int i = 0; i < 4; ++i) {
        const float zero = D::Codes::base(i / 2) + (1 << (D::BITS - 1));
        const float centred = unscaled[0][t][0][i] - zero * inputs[i] + unscaled[1][t][0][i];
        sums[t][0][i] += group.offset[i / 2] * inputs[i];
        sums[t][0][i] += group.scale[i / 2] * centred;
      }
    }
  }
};
