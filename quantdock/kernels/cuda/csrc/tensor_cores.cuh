// One warp's product of TILES weight tiles and TOKENS rows of inputs, all in shared memory.
// Weights are the A operand, so few tokens waste little. Inputs lie in two halves of 64 columns,
// 128 bytes a token, with the 16-byte chunks swizzled by the token's number.
#pragma once
#include "decode.cuh"
#include "memory.cuh"

constexpr int OCTETS = (TOKENS + 7) / 8;
constexpr int HALF_BYTES = TOKENS * 128;

template <int COUNT>  // of octets of tokens, at most OCTETS
using Sums = float[TILES][COUNT][4];

struct Stage {
  const u8* inputs;
  const u8* codes;
  const u8* groups;
};

INLINE u32 input_offset(u32 token, u32 chunk) {
  return chunk / 8 * HALF_BYTES + token * 128 + (chunk % 8 ^ token % 8) * 16;
}

#if WGMMA

WGMMA_INSTRUCTIONS  // wgmma_instruction, for each number of tokens in use

// Returns with its last batch of instructions still reading the inputs.
template <int COUNT, typename Release, typename Refill>
INLINE void accumulate(Sums<COUNT>& sums, Stage stage, const Constants& constants, u32 lane,
                       Release release_previous, Refill refill_previous) {
  constexpr int BATCH = (TOKENS <= 64 ? 4 : 2) / TILES;  // steps decoded while as many multiply
  const u32 start = (shared_address(stage.inputs) & 0x3ffff) / 16;
  Codes codes[TILES];
  Group groups[TILES];
  UNROLL for (int t = 0; t < TILES; ++t) codes[t].read(stage.codes + t * CODE_BYTES, lane);
  UNROLL for (int first = 0; first < STEPS; first += BATCH) {
    u32 a[BATCH][TILES][4];
    UNROLL for (int s = 0; s < BATCH; ++s) {
      const int step = step_at(first + s);
      UNROLL for (int t = 0; t < TILES; ++t) {
        if (step % GROUP_STEPS == 0)
          groups[t].read(stage.groups + t * GROUP_BYTES, step / GROUP_STEPS, lane);
        decode(a[s][t], codes[t], step, groups[t], constants);
        apply_scales(a[s][t], groups[t]);
        UNROLL for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(a[s][t][i]));
      }
    }
    asm volatile("wgmma.fence.sync.aligned;");
    UNROLL for (int s = 0; s < BATCH; ++s) {
      const int step = step_at(first + s);
      UNROLL for (int t = 0; t < TILES; ++t)
        wgmma_instruction(sums[t], a[s][t],
                          swizzled_matrix(start + (step / 4 * HALF_BYTES + step % 4 * 32) / 16));
    }
    asm volatile("wgmma.commit_group.sync.aligned;");
    if (first == STEPS / 2) refill_previous();
    asm volatile("wgmma.wait_group.sync.aligned 1;");
    if (first == 0) release_previous();
  }
}

// Keeps the compiler from moving its own uses of the sums among the instructions in flight.
template <int COUNT>
INLINE void pin(Sums<COUNT>& sums) {
  UNROLL for (int i = 0; i < TILES * COUNT * 4; ++i)
    asm volatile("" : "+f"(sums[i / 4 / COUNT][i / 4 % COUNT][i % 4]) :: "memory");
}

template <int COUNT>
INLINE void finish(Sums<COUNT>& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

#else

INLINE void mma(float (&d)[4], const u32 (&a)[4], const u32* b) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  UNROLL for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
#endif
}

// The B fragments of two steps.
INLINE void read_inputs(u32 (&b)[4], const u8* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
               : "r"(shared_address(row)));
}

template <int COUNT, typename Release, typename Refill>
INLINE void accumulate(Sums<COUNT>& sums, Stage stage, const Constants& constants, u32 lane,
                       Release release_previous, Refill refill_previous) {
  // With few tokens, scaling a group's sums takes fewer instructions than scaling its weights.
  constexpr bool SCALE_SUMS = !FP4 && !UNGROUPED && OCTETS <= 2 && OCTETS <= GROUP_STEPS;
  release_previous();
  refill_previous();
  Codes codes[TILES];
  UNROLL for (int t = 0; t < TILES; ++t) codes[t].read(stage.codes + t * CODE_BYTES, lane);
  u32 b[COUNT][4];
  UNROLL for (int g = 0; g < GROUPS; ++g) {
    Group groups[TILES];
    Sums<COUNT> unscaled = {};
    UNROLL for (int t = 0; t < TILES; ++t)
      groups[t].read(stage.groups + t * GROUP_BYTES, g, lane);
    UNROLL for (int turn = g * GROUP_STEPS; turn < (g + 1) * GROUP_STEPS; ++turn) {
      const int step = step_at(turn);
      if (step % 2 == 0) {
        const u8* half = stage.inputs + step / 4 * HALF_BYTES;
        const int at = input_offset(lane % 8 % TOKENS, step % 4 * 2 + lane / 8);
        UNROLL for (int o = 0; o < COUNT; ++o) read_inputs(b[o], half + at + o * 1024);
      }
      UNROLL for (int t = 0; t < TILES; ++t) {
        u32 a[4];
        decode(a, codes[t], step, groups[t], constants);
        if constexpr (!SCALE_SUMS) apply_scales(a, groups[t]);
        UNROLL for (int o = 0; o < COUNT; ++o)
          mma(SCALE_SUMS ? unscaled[t][o] : sums[t][o], a, b[o] + step % 2 * 2);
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

template <int COUNT>
INLINE void pin(Sums<COUNT>&) {}
template <int COUNT>
INLINE void finish(Sums<COUNT>&) {}

#endif
