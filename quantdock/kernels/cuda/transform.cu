// Gather, rotate and pad the inputs, eight columns to a thread. Needs GATHER, ROTATION and SPAN,
// the butterfly's size. It admits the next kernel at once, so weights stream in meanwhile.
#include "memory.cuh"

enum { NO_ROTATION, BUTTERFLY, SMALL_BLOCKS };

struct Arguments {
  const u16* x;
  const int* gather;
  const float* factors;
  const int* first;    // SMALL_BLOCKS: the first of the four columns that each column mixes
  const int* experts;  // if given, each row of the result is a (token, slot) pair
  const int* order;    // which pair
  uint4* result;
  int inputs;   // of x
  int columns;  // of the result, before padding to a multiple of 8
  int top_k, expert_count;
};

INLINE void butterfly(float (&v)[8]) {
  UNROLL for (int distance = 1; distance < 8 && distance < SPAN; distance *= 2)
    UNROLL for (int i = 0; i < 8; ++i)
      if (!(i & distance)) {
        const float low = v[i], high = v[i | distance];
        v[i] = low + high, v[i | distance] = low - high;
      }
  UNROLL for (int distance = 1; distance < SPAN / 8; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
    UNROLL for (int i = 0; i < 8; ++i) {
      float other;
      if (distance < 32) {
        other = __shfl_xor_sync(~0u, v[i], distance);
      } else {
        __shared__ float exchange[THREADS];
        exchange[threadIdx.x] = v[i];
        __syncthreads();
        other = exchange[threadIdx.x ^ distance];
        __syncthreads();
      }
      v[i] = other + sign * v[i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) quantdock_transform(const Arguments args) {
  admit_next_kernel();
  const int row = blockIdx.x, chunk = blockIdx.y * THREADS + threadIdx.x;
  u64 table = 0;
  int token = row;
  if (args.experts) {
    await_previous_kernel();
    const int pair = args.order[row], expert = args.experts[pair];
    if (expert < 0 || expert >= args.expert_count) return;
    table = u64(expert) * args.columns, token = pair / args.top_k;
  }

  constexpr int TAPS = ROTATION == SMALL_BLOCKS ? 4 : 1;
  int sources[8][TAPS];
  float factors[8][TAPS];
  UNROLL for (int i = 0; i < 8; ++i) {
    const int column = min(chunk * 8 + i, args.columns - 1);
    const int first = ROTATION == SMALL_BLOCKS ? args.first[table + column] : column;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) {
      const int source = GATHER ? args.gather[table + first + tap] : first + tap;
      sources[i][tap] = chunk * 8 + i < args.columns ? source : -1;
      factors[i][tap] = ROTATION ? args.factors[(table + column) * TAPS + tap] : 1.0f;
    }
  }

  await_previous_kernel();
  const u16* x = args.x + u64(token) * args.inputs;
  float v[8] = {};
  if (ROTATION != SMALL_BLOCKS && !GATHER && (u64(x) | 2 * args.columns) % 16 == 0) {
    const uint4 loaded = ((const uint4*)x)[min(chunk, args.columns / 8 - 1)];
    const u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    UNROLL for (int i = 0; i < 8; ++i) v[i] = widen(pairs[i / 2] >> i % 2 * 16) * factors[i][0];
  } else {
    UNROLL for (int i = 0; i < 8; ++i)
      UNROLL for (int tap = 0; tap < TAPS; ++tap) {
        const u16 bits = u32(sources[i][tap]) < args.inputs ? x[sources[i][tap]] : 0;
        v[i] += widen(bits) * factors[i][tap];
      }
  }
  if constexpr (ROTATION == BUTTERFLY) butterfly(v);

  const int chunks = (args.columns + 7) / 8;
  if (chunk < chunks)
    args.result[u64(row) * chunks + chunk] = make_uint4(
        make_pair(v[0], v[1]), make_pair(v[2], v[3]), make_pair(v[4], v[5]), make_pair(v[6], v[7]));
}
