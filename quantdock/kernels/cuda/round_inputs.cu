// Mix each token's inputs and round them to int8 under one step. A block takes a token, and four
// threads take 128 columns, in the order in which round_weights.cu holds the weights.
#include "memory.cuh"
#include "mixing.cuh"

struct Arguments {
  const u32* x;  // [tokens, columns], in pairs
  uint4* bytes;  // [tokens, 128 * units]
  float* steps;  // [tokens]
  int columns, units;
};

extern "C" __global__ void __launch_bounds__(1024) quantdock_round_inputs(const Arguments args) {
  __shared__ u32 peaks[32];
  const int unit = threadIdx.x / 4, quarter = threadIdx.x % 4;
  const u32* const row = args.x + u64(blockIdx.x) * (args.columns / 2);
  await_previous_kernel();
  admit_next_kernel();
  float2 values[16];
  UNROLL for (int i = 0; i < 16; ++i) {
    const int column = 128 * unit + 8 * i + 2 * quarter;
    const u32 pair = column < args.columns ? row[column / 2] : 0;
    values[i] = {widen(pair) * (1.0f / MIXED), widen(pair >> 16) * (1.0f / MIXED)};
  }
  mix<1>(values, [](float2& a, float2& b) {
    const float2 sum = {a.x + b.x, a.y + b.y};
    b = {a.x - b.x, a.y - b.y}, a = sum;
  });

  u32 peak = 0;  // as an integer, so that NaN is the largest and reaches every output
  UNROLL for (int i = 0; i < 16; ++i)
    peak = max(peak, max(__float_as_uint(values[i].x) << 1, __float_as_uint(values[i].y) << 1));
  peak = __reduce_max_sync(~0u, peak);
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  peak = __reduce_max_sync(~0u, threadIdx.x % 32 < blockDim.x / 32 ? peaks[threadIdx.x % 32] : 0);
  const float step = __uint_as_float(peak >> 1) / 127, inverse = step > 1e-36f ? 1 / step : 0;
  if (threadIdx.x == 0) args.steps[blockIdx.x] = step;

  // Adding this leaves the nearest integer in the low byte.
  const auto rounded = [&](float v) { return __float_as_uint(fmaf(v, inverse, 12582912.0f)); };
  const auto word = [&](int s) {
    const float2 low = values[2 * s], high = values[2 * s + 1];
    return __byte_perm(__byte_perm(rounded(low.x), rounded(low.y), 0x40),
                       __byte_perm(rounded(high.x), rounded(high.y), 0x40), 0x5410);
  };
  if (unit < args.units)
    store_unit(args.bytes + (u64(blockIdx.x) * args.units + unit) * 8, quarter, word);
}
