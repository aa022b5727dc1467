// One warp's attention for ROWS queries, a tile at a time, and how such results are merged.
// Keys and values are the A operands, so that few queries waste little.
#pragma once
#include "decoding/item.cuh"
#include "parts/softmax.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/numbers.cuh"

template <int SIZE>
struct alignas(16) Partial {
  float sums[SIZE], peak, total;
};

// Four of a query's sums.
struct Merged {
  float4 sums = {};
  float peak, total;

  // The loads of BATCH partial results are in flight together.
  template <int BATCH, typename PartialAt>
  INLINE void add(PartialAt partial_at, int count, int quad) {
    UNROLL_BY(1) for (int first = 0; first < count; first += BATCH) {
      float4 parts[BATCH];
      float2 notes[BATCH];
      const float before = peak;
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const auto* partial = partial_at(min(first + i, count - 1));
        parts[i] = ((const float4*)partial->sums)[quad], notes[i] = *(const float2*)&partial->peak;
      }
      UNROLL for (int i = 0; i < BATCH; ++i) peak = fmaxf(peak, notes[i].x);
      const float shrink = power_of_two(before - peak);
      total *= shrink, sums.x *= shrink, sums.y *= shrink, sums.z *= shrink, sums.w *= shrink;
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const float weight = first + i < count ? power_of_two(notes[i].x - peak) : 0;
        total += weight * notes[i].y;
        sums.x += weight * parts[i].x, sums.y += weight * parts[i].y;
        sums.z += weight * parts[i].z, sums.w += weight * parts[i].w;
      }
    }
  }

  template <int SIZE>
  INLINE void leave(Partial<SIZE>* partial, int quad) const {
    ((float4*)partial->sums)[quad] = sums;
    if (quad == 0) partial->peak = peak, partial->total = total;
  }
};

template <typename T, int SIZE, int ROWS>
struct Running {
  static constexpr int N = ROWS / 8, STEPS = SIZE / 16;
  static constexpr int PITCH = 4 * SIZE + 16;  // of a tile's rows; it avoids bank conflicts

  // A lane has two tokens' scores, and some sums, for the queries 8 n + 2 (lane % 4) + c.
  u32 queries[N][STEPS][2];
  int positions[N][2];
  float sums[N][STEPS][4] = {}, peaks[N][2], totals[N][2] = {};

  static INLINE int row(int n, int c) { return 8 * n + threadIdx.x % 4 * 2 + c; }

  INLINE Running(const Arguments& args, const Item& item) {
    UNROLL for (int i = 0; i < 2 * N; ++i) {
      positions[i / 2][i % 2] = item.position + row(i / 2, i % 2) / args.group;
      peaks[i / 2][i % 2] = NOTHING;
    }
  }

  INLINE void read_queries(const Arguments& args, const Item& item) {
    UNROLL for (int n = 0; n < N; ++n) {
      const int own = min(8 * n + int(threadIdx.x % 32 / 4), item.tokens * args.group - 1);
      const uint4* token = args.queries + (item.token + own / args.group) * args.query_stride;
      const int head = blockIdx.x * args.group + own % args.group;
      const u32* pairs = (const u32*)token + head * (SIZE / 2);
      UNROLL for (int i = 0; i < 2 * STEPS; ++i)
        queries[n][i / 2][i % 2] = pairs[4 * i + threadIdx.x % 4];
    }
  }

  INLINE void absorb(const Arguments& args, const u8* tile, int first_position) {
    const u32 lane = threadIdx.x % 32;
    const u8* keys = tile + lane % 16 * PITCH + lane / 16 * 16;
    const u8* values = tile + (lane / 16 * 8 + lane % 8) * PITCH + 2 * SIZE + lane / 8 % 2 * 16;
    float halves[2][N][4] = {};  // two chains of products, each half as long
    u32 a[4], weights[N][2];
    UNROLL for (int step = 0; step < STEPS; ++step) {
      load_fragments(a, keys + 32 * step);
      UNROLL for (int n = 0; n < N; ++n) mma<T>(halves[step % 2][n], a, queries[n][step]);
    }
    UNROLL for (int n = 0; n < N; ++n) {
      float scores[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        float score = (halves[0][n][i] + halves[1][n][i]) * args.scale;
        if (args.soft_cap) score = args.soft_cap * tanhf(score * reciprocal(args.soft_cap));
        const u32 distance = positions[n][i % 2] - (first_position + lane / 4 + i / 2 * 8);
        scores[i] = distance < args.window ? score * LOG2_E : minus_infinity();
      }
      UNROLL for (int c = 0; c < 2; ++c) {
        const float peak = fmaxf(peaks[n][c], max_over<4, 32>(fmaxf(scores[c], scores[c + 2])));
        const float shrink = power_of_two(peaks[n][c] - peak);
        UNROLL for (int i = c; i < 4; i += 2) scores[i] = power_of_two(scores[i] - peak);
        peaks[n][c] = peak, totals[n][c] = totals[n][c] * shrink + scores[c] + scores[c + 2];
        UNROLL for (int i = 0; i < 2 * STEPS; ++i) sums[n][i / 2][i % 2 * 2 + c] *= shrink;
      }
      UNROLL for (int s = 0; s < 2; ++s)
        weights[n][s] = transpose_fragment(make_pair<T>(scores[2 * s], scores[2 * s + 1]));
    }
    UNROLL for (int step = 0; step < STEPS; ++step) {
      load_fragments<true>(a, values + 32 * step);
      UNROLL for (int n = 0; n < N; ++n) mma<T>(sums[n][step], a, weights[n]);
    }
  }

  INLINE void leave(Partial<SIZE>* partials) const {
    const int g = threadIdx.x % 32 / 4;
    UNROLL for (int n = 0; n < N; ++n)
      UNROLL for (int c = 0; c < 2; ++c) {
        Partial<SIZE>& own = partials[row(n, c)];
        UNROLL for (int i = 0; i < 2 * STEPS; ++i)
          own.sums[8 * i + g] = sums[n][i / 2][i % 2 * 2 + c];
        const float total = sum_over<4, 32>(totals[n][c]);
        if (g == 0) own.peak = peaks[n][c], own.total = total;
      }
  }
};
