// EXL3's transform of the outputs, in place: mix each 128, scale them and add the bias. It follows
// a product whose blocks do not hold whole transforms. A thread owns eight outputs of some tokens.
#include "decoders/encoding.cuh"
#include "parts/butterfly.cuh"
#include "ptx/barriers.cuh"

constexpr int SPAN = 128, THREADS = 128;

struct Arguments {
  uint4* y;
  const float4* scales;
  const Constants* constants;
  const u16* bias;
  const int* experts;  // if given, a block has one token, and this is its expert
  int tokens, chunks, expert_count;
};

template <typename T>
__global__ void __launch_bounds__(THREADS) quantdock_mix(const Arguments args) {
  admit_next_kernel();
  const int own = blockIdx.y * THREADS + threadIdx.x, chunk = min(own, args.chunks - 1);
  int expert = 0;
  if (args.experts) {  // an unknown one's products are zeros
    await_previous_kernel();
    expert = min(max(args.experts[blockIdx.x], 0), args.expert_count - 1);
  }
  alignas(16) float scales[8];
  UNROLL for (int i = 0; i < 2; ++i)
    ((float4*)scales)[i] = args.scales[2 * (u64(expert) * args.chunks + chunk) + i];
  const float gain = args.constants[expert].output_gain;

  await_previous_kernel();
  float bias[8];
  UNROLL for (int i = 0; i < 8; ++i) bias[i] = args.bias ? widen<T>(args.bias[8 * chunk + i]) : 0;
  UNROLL_BY(1) for (int token = blockIdx.x; token < args.tokens; token += gridDim.x) {
    uint4* const y = args.y + u64(token) * args.chunks + chunk;
    const uint4 loaded = own < args.chunks ? *y : uint4{};
    const u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    float v[8];
    UNROLL for (int i = 0; i < 8; ++i) v[i] = widen<T>(pairs[i / 2] >> i % 2 * 16) * gain;
    butterfly<SPAN, THREADS>(v);
    UNROLL for (int i = 0; i < 8; ++i) v[i] = v[i] * scales[i] + bias[i];
    if (own < args.chunks) *y = make_pairs<T>(v);
  }
}
