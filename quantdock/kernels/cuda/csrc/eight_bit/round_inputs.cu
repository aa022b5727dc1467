// Mix each token's inputs and round them to int8 under one step. A block takes a token, and four
// threads take 128 columns, in the order in which round_weights.cu holds the weights.
#include "eight_bit/mixing.cuh"
#include "parts/butterfly.cuh"
#include "ptx/barriers.cuh"
#include "ptx/numbers.cuh"

constexpr int SPAN = 128, THREADS = 1024;

struct Arguments {
  const u32* x;  // [tokens, columns], in pairs
  uint4* bytes;  // [tokens, 128 * units]
  float* steps;  // [tokens]
  int columns, units;
};

template <typename T>
__global__ void __launch_bounds__(THREADS) quantdock_round_inputs(const Arguments args) {
  __shared__ u32 peaks[32];
  const int unit = threadIdx.x / 4, quarter = threadIdx.x % 4;
  const u32* const row = args.x + u64(blockIdx.x) * (args.columns / 2);
  await_previous_kernel();
  admit_next_kernel();
  float values[32];
  UNROLL for (int octet = 0; octet < 16; ++octet) {
    const int column = 128 * unit + 8 * octet + 2 * quarter;
    const u32 pair = (column < args.columns ? row[column / 2] : 0) ^ signs(octet, quarter);
    values[2 * octet] = widen<T>(pair) * (1.0f / SPAN);
    values[2 * octet + 1] = widen<T>(pair >> 16) * (1.0f / SPAN);
  }
  butterfly<SPAN, THREADS>(values);  // its rounds may come in any order

  u32 peak = 0;  // as an integer, so that NaN is the largest and reaches every output
  UNROLL for (const float value : values) peak = max(peak, __float_as_uint(value) << 1);
  peak = __reduce_max_sync(~0u, peak);
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  peak = __reduce_max_sync(~0u, threadIdx.x % 32 < blockDim.x / 32 ? peaks[threadIdx.x % 32] : 0);
  const float step = __uint_as_float(peak >> 1) / 127, inverse = step > 1e-36f ? 1 / step : 0;
  if (threadIdx.x == 0) args.steps[blockIdx.x] = step;

  // Adding this leaves the nearest integer in the low byte.
  const auto rounded = [&](int i) {
    return __float_as_uint(fmaf(values[i], inverse, 12582912.0f));
  };
  const auto word = [&](int s) {
    return __byte_perm(__byte_perm(rounded(4 * s), rounded(4 * s + 1), 0x40),
                       __byte_perm(rounded(4 * s + 2), rounded(4 * s + 3), 0x40), 0x5410);
  };
  if (unit < args.units)
    store_unit(args.bytes + (u64(blockIdx.x) * args.units + unit) * 8, quarter, word);
}
