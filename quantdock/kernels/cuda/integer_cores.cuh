// One warp's product of a weight tile and TOKENS rows of int8 inputs, on Hopper. Weights are decoded
// in float16, mixed as round.cu mixes the inputs, and rounded to int8 under one step for each row.
#pragma once
#include "mixing.cuh"

INLINE u32 add_pairs(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Four weights. Adding 1536 leaves the nearest integer in each low byte.
INLINE u32 to_bytes(u32 low, u32 high) {
  return __byte_perm(add_pairs(low, 0x66006600), add_pairs(high, 0x66006600), 0x6420);
}

// `divisors` take a lane's two rows to units of their steps.
template <int COUNT, typename Release, typename Refill>
INLINE void accumulate(Sums<COUNT>& sums, Stage stage, const Constants& constants,
                       const float (&divisors)[2], u32 lane, Release release_previous,
                       Refill refill_previous) {
  constexpr int BATCH = MIXED / 2;  // steps
  const u32 start = (shared_address(stage.inputs) & 0x3ffff) / 16;
  Codes codes;
  Group group;
  u32 scales[2];
  codes.read(stage.codes, lane);
  UNROLL for (int first = 0; first < STEPS; first += BATCH) {
    u32 pairs[2][2 * BATCH];  // of each row, eight columns apart
    UNROLL for (int s = 0; s < BATCH; ++s) {
      const int step = first + s;
      if (step % GROUP_STEPS == 0) {
        group.read(stage.groups, step / GROUP_STEPS, lane);
        UNROLL for (int row = 0; row < 2; ++row) {
          // A group of zeros may have any scale.
          const float scale = fmaxf(-60000, fminf(60000, group.scale[row] * divisors[row]));
          scales[row] = make_pair(scale, scale);
        }
      }
      u32 a[4];
      decode(a, codes, step, group, constants);
      UNROLL for (int row = 0; row < 2; ++row) {
        const u32 low = multiply_pairs(a[row], scales[row]);
        u32* const to = pairs[row] + 2 * s;
        to[0] = fma_pairs(a[row + 2], scales[row], low);
        to[1] = fma_pairs(a[row + 2], scales[row] ^ 0x80008000, low);
      }
    }
    u32 bytes[BATCH / 2][4];
    UNROLL for (int row = 0; row < 2; ++row) {
      mix<2>(pairs[row], [](u32& a, u32& b) {
        const u32 sum = add_pairs(a, b);
        b = subtract_pairs(a, b), a = sum;
      });
      UNROLL for (int s = 0; s < BATCH; ++s) {
        u32& word = bytes[s / 2][s % 2 * 2 + row];
        word = to_bytes(pairs[row][2 * s], pairs[row][2 * s + 1]);
        asm volatile("" : "+r"(word));
      }
    }
    asm volatile("wgmma.fence.sync.aligned;");
    UNROLL for (int i = 0; i < BATCH / 2; ++i)
      wgmma_instruction(sums[0], bytes[i], input_descriptor(start + first + 2 * i));
    asm volatile("wgmma.commit_group.sync.aligned;");
    if (first == STEPS / 2) refill_previous();
    asm volatile("wgmma.wait_group.sync.aligned 1;");
    if (first == 0) release_previous();
  }
}
