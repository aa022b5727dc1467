// Add the residual to each token's inputs and normalise them, rotate or mix them, and round them to
// int8 under one step. A thread takes PARTS runs of 16 columns, and a block takes whole rows.
#include "eight_bit/mixing.cuh"
#include "parts/butterfly.cuh"
#include "ptx/barriers.cuh"
#include "ptx/numbers.cuh"
#include "ptx/warp.cuh"

constexpr int RUN = 16, THREADS = 1024;

struct Arguments {
  const uint4* x;         // [rows, columns]
  const uint4* residual;  // NORMS: as x
  const uint4* scales;    // NORMS: one for each column
  uint4* totals;          // NORMS: the new residual
  const float4* factors;  // SPAN > 1: of the rotation, one for each column
  const int* places;      // if given, each row goes to the sorted rows of its top_k pairs
  uint4* result;          // [rows, 16 * runs] in bytes, or UNROUNDED and as x
  float* steps;
  int rows, columns;  // a multiple of 8
  int runs, row_threads, top_k;
  float epsilon;
};

template <typename T>
INLINE void read_run(float (&v)[RUN], const uint4* row, int run, int columns) {
  UNROLL for (int half = 0; half < 2; ++half)
    widen_pairs<T>(((float(*)[8])v)[half],
                   RUN * run + 8 * half < columns ? row[2 * run + half] : uint4{});
}

template <typename T>
INLINE void write_run(uint4* row, int run, int columns, const float (&v)[RUN]) {
  UNROLL for (int half = 0; half < 2; ++half)
    if (RUN * run + 8 * half < columns)
      row[2 * run + half] = make_pairs<T>(((const float(*)[8])v)[half]);
}

template <int SPAN>
INLINE void rotate(float (&v)[RUN], const float4* factors, int run, int columns) {
  UNROLL for (int i = 0; i < RUN; i += 4) {
    const float4 f = factors[min(RUN * run + i, columns - 4) / 4];
    v[i] *= f.x, v[i + 1] *= f.y, v[i + 2] *= f.z, v[i + 3] *= f.w;
  }
  butterfly<SPAN, THREADS>(v);
}

INLINE void mix(float (&v)[RUN], u32 run) {
  float factors[2];
  UNROLL for (int half = 0; half < 2; ++half)
    factors[half] = (is_negated(run % 8 * 2 + half) ? -1.0f : 1.0f) / MIXED_COLUMNS;
  UNROLL for (int i = 0; i < 8; ++i) {
    float set[2] = {v[i] * factors[0], v[8 + i] * factors[1]};
    butterfly<MIXED_COLUMNS, THREADS>(set);
    v[i] = set[0], v[8 + i] = set[1];
  }
}

// Each warp's value goes to all lanes of its row's warps, one to a lane. The other lanes get zero.
template <int USE>  // each has its own memory, which saves a barrier
INLINE u32 from_each_warp(u32 own, u32 row_warps) {
  __shared__ u32 values[32];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (lane == 0) values[warp] = own;
  __syncthreads();
  return lane < row_warps ? values[warp - warp % row_warps + lane] : 0;
}

INLINE float warp_sum(float value) {
  UNROLL for (int distance = 16; distance; distance /= 2)
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// `start` is the row's, in x. A thread that only fills its block stores no columns.
template <typename T, int PARTS>
INLINE void normalise(float (&values)[PARTS][RUN], const Arguments& args, u64 start, u32 own,
                      int stored) {
  float squares = 0, other[RUN];
  UNROLL for (int p = 0; p < PARTS; ++p) {
    const int run = own + p * args.row_threads;
    read_run<T>(other, args.residual + start, run, args.columns);
    UNROLL for (int i = 0; i < RUN; ++i)
      values[p][i] += other[i], squares += values[p][i] * values[p][i];
    write_run<T>(args.totals + start, run, stored, values[p]);
    read_run<T>(other, args.scales, run, args.columns);
    UNROLL for (int i = 0; i < RUN; ++i) values[p][i] *= other[i];
  }
  const u32 each = from_each_warp<0>(__float_as_uint(warp_sum(squares)), args.row_threads / 32);
  const float inverse = rsqrtf(warp_sum(__uint_as_float(each)) / args.columns + args.epsilon);
  UNROLL for (int i = 0; i < PARTS * RUN; ++i) values[i / RUN][i % RUN] *= inverse;
}

// In the order in which a lane of round_weights.cuh holds the weights.
INLINE uint4 rounded(const float (&v)[RUN], float inverse) {
  // Adding this leaves the nearest integer in the low byte.
  const auto byte = [&](int i) { return __float_as_uint(fmaf(v[i], inverse, 12582912.0f)); };
  const auto word = [&](int i) {
    return __byte_perm(__byte_perm(byte(i), byte(i + 1), 0x40),
                       __byte_perm(byte(i + 8), byte(i + 9), 0x40), 0x5410);
  };
  return {word(0), word(2), word(4), word(6)};
}

// SPAN is the size of the layer's butterfly, or 1. An UNROUNDED batch is only normalised.
template <typename T, bool NORMS, int ROUNDING, int SPAN, int PARTS>
__global__ void __launch_bounds__(THREADS) quantdock_round_inputs(const Arguments args) {
  const u32 width = args.row_threads, own = threadIdx.x % width;
  const int wanted = blockIdx.x * (blockDim.x / width) + threadIdx.x / width;
  const u64 row = min(wanted, args.rows - 1);
  const u64 start = row * (args.columns / 8);
  const int stored = wanted < args.rows ? args.columns : 0;
  UNROLL for (int p = 0; NORMS && p < PARTS; ++p)
    prefetch_to_l2(args.scales + min(2 * (own + p * width), args.columns / 8u - 1));
  await_previous_kernel();
  admit_next_kernel();
  float values[PARTS][RUN];
  UNROLL for (int p = 0; p < PARTS; ++p)
    read_run<T>(values[p], args.x + start, own + p * width, args.columns);
  if constexpr (NORMS) normalise<T>(values, args, start, own, stored);
  if constexpr (ROUNDING == UNROUNDED) {
    UNROLL for (int p = 0; p < PARTS; ++p)
      write_run<T>(args.result + start, own + p * width, stored, values[p]);
    return;
  }

  u32 peak = 0;  // as an integer, so that NaN is the largest and reaches every output
  UNROLL for (int p = 0; p < PARTS; ++p) {
    if constexpr (SPAN > 1) rotate<SPAN>(values[p], args.factors, own + p * width, args.columns);
    if constexpr (ROUNDING == MIXED) mix(values[p], own);
    UNROLL for (const float value : values[p]) peak = max(peak, __float_as_uint(fabsf(value)));
  }
  peak = __reduce_max_sync(~0u, from_each_warp<1>(__reduce_max_sync(~0u, peak), width / 32));
  if (wanted >= args.rows) return;

  const float step = __uint_as_float(peak) / 127, inverse = step > 1e-36f ? 1 / step : 0;
  uint4 bytes[PARTS];
  UNROLL for (int p = 0; p < PARTS; ++p) bytes[p] = rounded(values[p], inverse);
  const auto store = [&](u64 place) {
    UNROLL for (int p = 0; p < PARTS; ++p)
      if (const int run = own + p * width; run < args.runs)
        args.result[place * args.runs + run] = bytes[p];
    if (own == 0) args.steps[place] = step;
  };
  if (!args.places) return store(row);
  UNROLL_BY(4) for (int choice = 0; choice < args.top_k; ++choice)
    store(__ldcg(args.places + row * args.top_k + choice));
}
