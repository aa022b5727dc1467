// EXL3's transform of the outputs: mix each 128 rows, then pick, scale and add the bias.
// A thread owns eight rows of some tokens, and reads its tables once.
constexpr int SPAN = 128, THREADS = 128;

#include "butterfly.cuh"
#include "decode.cuh"
#include "memory.cuh"

struct Arguments {
  const uint4* products;
  const int* places;  // of each row among the outputs, or -1
  const float* scales;
  const Constants* constants;
  const u16* bias;
  const int* experts;  // if given, a block has one token, and this is its expert
  u16* y;
  int tokens, chunks, outputs, expert_count;
};

extern "C" __global__ void __launch_bounds__(THREADS) quantdock_mix(const Arguments args) {
  admit_next_kernel();
  const int own = blockIdx.y * THREADS + threadIdx.x, chunk = min(own, args.chunks - 1);
  int expert = 0;
  if (args.experts) {  // an unknown one's products are zeros
    await_previous_kernel();
    expert = min(max(args.experts[blockIdx.x], 0), args.expert_count - 1);
  }
  alignas(16) int places[8];
  alignas(16) float scales[8];
  UNROLL for (int i = 0; i < 2; ++i) {
    const u64 at = 2 * (u64(expert) * args.chunks + chunk) + i;
    ((uint4*)places)[i] = ((const uint4*)args.places)[at];
    ((uint4*)scales)[i] = ((const uint4*)args.scales)[at];
  }
  const float gain = args.constants[expert].output_gain;
  bool in_a_row = places[0] % 8 == 0 && args.outputs % 8 == 0;
  UNROLL for (int i = 1; i < 8; ++i) in_a_row &= places[i] == places[0] + i;

  await_previous_kernel();
  float bias[8];
  UNROLL for (int i = 0; i < 8; ++i) bias[i] = args.bias ? widen(args.bias[max(places[i], 0)]) : 0;
  UNROLL_BY(2) for (int token = blockIdx.x; token < args.tokens; token += gridDim.x) {
    const uint4 loaded = args.products[u64(token) * args.chunks + chunk];
    const u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    float v[8];
    UNROLL for (int i = 0; i < 8; ++i) v[i] = widen(pairs[i / 2] >> i % 2 * 16) * gain;
    butterfly(v);
    UNROLL for (int i = 0; i < 8; ++i) v[i] = v[i] * scales[i] + bias[i];
    u16* const y = args.y + u64(token) * args.outputs;
    if (own < args.chunks && in_a_row) {
      *(uint4*)(y + places[0]) = make_uint4(make_pair(v[0], v[1]), make_pair(v[2], v[3]),
                                            make_pair(v[4], v[5]), make_pair(v[6], v[7]));
    } else if (own < args.chunks) {
      UNROLL for (int i = 0; i < 8; ++i)
        if (places[i] >= 0) y[places[i]] = make_pair(v[i], 0);
    }
  }
}
