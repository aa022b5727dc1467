// A block multiplies 16 vectors by a head's matrices. Each thread holds 8 numbers of one vector.
#pragma once
#include "attention/rows.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"

typedef float Octet[8];

template <typename T>
INLINE void read_octet(Octet& x, const u16* from, bool wanted = true) {
  const uint4 four = wanted ? *(const uint4*)from : make_uint4(0, 0, 0, 0);
  const u32 pairs[] = {four.x, four.y, four.z, four.w};
  UNROLL for (int j = 0; j < 8; ++j) x[j] = widen<T>(pairs[j / 2] >> j % 2 * 16);
}

INLINE void read_floats(Octet& x, const float* from) {
  UNROLL for (int i = 0; i < 2; ++i) {
    const float4 four = ((const float4*)from)[i];
    x[4 * i] = four.x, x[4 * i + 1] = four.y, x[4 * i + 2] = four.z, x[4 * i + 3] = four.w;
  }
}

// A warp's 16 rows of a matrix, read before the previous kernel ends if registers can hold them.
template <int WIDTH>
struct Matrix {
  static constexpr int STEPS = WIDTH / 32;
  static constexpr bool HELD = WIDTH <= 128;
  const uint4* rows;
  uint4 held[HELD ? STEPS : 1][2];

  INLINE Matrix(const Arguments& args, int head, int which) {
    const int row =
        (head * MATRICES + which) * WIDTH + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    rows = (const uint4*)(args.matrices + row * WIDTH) + threadIdx.x % 4;
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      if constexpr (HELD) held[i / 2][i % 2] = rows[i / 2 * 4 + i % 2 * WIDTH];
      else prefetch(rows + i / 2 * 4 + i % 2 * WIDTH);
    }
  }

  INLINE uint4 piece(int step, int half) const {
    if constexpr (HELD) return held[step][half];
    else return rows[step * 4 + half * WIDTH];
  }
};

template <int WIDTH>
struct Mapper {
  static constexpr int LANES = WIDTH / 8, THREADS = 16 * LANES;

  static INLINE int vector() { return threadIdx.x / LANES; }
  static INLINE int column() { return threadIdx.x % LANES * 8; }

  static INLINE float dot(const Octet& a, const Octet& b) {
    float sum = 0;
    UNROLL for (int j = 0; j < 8; ++j) sum += a[j] * b[j];
    return sum_over<1, LANES>(sum);
  }

  // The largest magnitude, but never zero.
  static INLINE float peak(const Octet& x) {
    float most = 1e-30f;
    UNROLL for (int j = 0; j < 8; ++j) most = fmaxf(most, fabsf(x[j]));
    return max_over<1, LANES>(most);
  }

  // The first 8 vectors go through `first`. Each is brought into float16's range on the way.
  static INLINE void apply(Octet& x, const Matrix<WIDTH>& first, const Matrix<WIDTH>& second,
                           float gain) {
    // The padding keeps both clear of bank conflicts.
    __shared__ uint4 inputs[16][LANES + 4];
    __shared__ float4 outputs[16][WIDTH / 4 + 1];
    const int lane = threadIdx.x % 32;
    const float size = peak(x), shrink = reciprocal(size);
    UNROLL for (int j = 0; j < 8; ++j) x[j] *= shrink;
    inputs[vector()][column() / 8] = make_pairs<F16>(x);
    __syncthreads();
    UNROLL for (int n = 0; n < 2; ++n) {
      const Matrix<WIDTH>& matrix = n ? second : first;
      float sums[4] = {};
      UNROLL for (int step = 0; step < WIDTH / 32; ++step) {
        const uint4 upper = matrix.piece(step, 0), lower = matrix.piece(step, 1);
        const uint4 in = inputs[8 * n + lane / 4][4 * step + lane % 4];
        const u32 a[2][4] =
            {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
        const u32 b[] = {in.x, in.y, in.z, in.w};
        mma<F16>(sums, a[0], b);
        mma<F16>(sums, a[1], b + 2);
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        float* row = (float*)outputs[8 * n + lane % 4 * 2 + i % 2];
        row[threadIdx.x / 32 * 16 + i / 2 * 8 + lane / 4] = sums[i];
      }
    }
    __syncthreads();
    read_floats(x, (const float*)outputs[vector()] + column());
    UNROLL for (int j = 0; j < 8; ++j) x[j] *= size * gain;
  }
};
