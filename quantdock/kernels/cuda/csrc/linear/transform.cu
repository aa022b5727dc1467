// Gather, rotate and pad the inputs. A thread owns eight columns of some rows, and reads its
// factors once. The kernel admits the next one at once, so weights stream in meanwhile.
#include "parts/butterfly.cuh"
#include "parts/routing.cuh"
#include "ptx/barriers.cuh"
#include "ptx/memory.cuh"
#include "ptx/numbers.cuh"

enum { NO_ROTATION, BUTTERFLY, SMALL_BLOCKS };
enum { ONE_BY_ONE, BY_CHUNK, BY_ROW };  // the last two need rows that are aligned to 16 bytes

// gather, factors and first are padded to whole chunks of eight columns.
struct Arguments {
  const u16* x;
  const int* gather;
  const float* factors;
  const int* first;    // SMALL_BLOCKS: the first of the four columns that each column mixes
  const int* experts;  // if given, each row of the result is a pair
  const int* order;    // see source_row
  uint4* result;
  int inputs;        // of x
  int rows, chunks;  // of the result
  int top_k, expert_count;
};

// Plain loads: the compiler would move read-only ones behind the wait for the previous kernel.
template <typename T, int COUNT>
INLINE void read_chunk(T (&values)[COUNT], const T* array, u64 chunk) {
  UNROLL for (int i = 0; i < COUNT / 4; ++i)
    *(uint4*)(values + 4 * i) = ((const uint4*)array)[chunk * (COUNT / 4) + i];
}

// Small blocks without a gather: each column mixes its neighbours up to REACH away. Three wide
// loads then serve a chunk, which would take 32 narrow ones as taps.
template <typename T>
struct Bands {
  static constexpr int TAPS = 4, REACH = TAPS - 1, WIDTH = 2 * REACH + 1;
  float factors[8][WIDTH];

  INLINE void read(const Arguments& args, int expert, int chunk) {
    alignas(16) float taps[8 * TAPS];
    alignas(16) int first[8];
    read_chunk(taps, args.factors, u64(expert) * args.chunks + chunk);
    read_chunk(first, args.first, u64(expert) * args.chunks + chunk);
    UNROLL for (int i = 0; i < 8; ++i) {
      const int start = first[i] - (8 * chunk + i - REACH);
      UNROLL for (int j = 0; j < WIDTH; ++j) {
        factors[i][j] = 0;
        UNROLL for (int tap = 0; tap < TAPS; ++tap)
          if (j - tap >= 0 && j - tap <= REACH && start == j - tap)
            factors[i][j] = taps[i * TAPS + tap];
      }
    }
  }

  // Past the ends of a row the factors are zero, so any of its inputs will do.
  INLINE void mix(float (&v)[8], const u16* x, int inputs, int chunk) const {
    const uint4 own = ((const uint4*)x)[chunk];
    const uint2 before = ((const uint2*)x)[max(2 * chunk - 1, 0)];
    const uint2 after = ((const uint2*)x)[min(2 * chunk + 2, inputs / 4 - 1)];
    const u32 pairs[8] = {before.x, before.y, own.x, own.y, own.z, own.w, after.x, after.y};
    UNROLL for (int i = 0; i < 8; ++i)
      UNROLL for (int j = 0; j < WIDTH; ++j) {
        const int at = 4 + i - REACH + j;
        const float term = factors[i][j] * widen<T>(pairs[at / 2] >> at % 2 * 16);
        v[i] = j ? v[i] + term : term;
      }
  }
};

// Each column is the sum of its taps. A source outside the inputs reads as zero.
template <typename T, bool GATHER, int ROTATION, int READ>
struct Taps {
  static constexpr int TAPS = ROTATION == SMALL_BLOCKS ? 4 : 1;
  alignas(16) int sources[8 * TAPS];
  alignas(16) float factors[8 * TAPS];

  INLINE void read(const Arguments& args, int expert, int chunk) {
    const u64 before = u64(expert) * args.chunks;
    if constexpr (ROTATION != NO_ROTATION) read_chunk(factors, args.factors, before + chunk);
    if constexpr (ROTATION == SMALL_BLOCKS) {
      alignas(16) int first[8];
      read_chunk(first, args.first, before + chunk);
      UNROLL for (int i = 0; i < 8 * TAPS; ++i) {
        const int column = first[i / TAPS] + i % TAPS;
        sources[i] = GATHER ? args.gather[8 * before + column] : column;
      }
    } else if constexpr (GATHER) {
      read_chunk(sources, args.gather, before + chunk);
    } else {
      UNROLL for (int i = 0; i < 8; ++i) sources[i] = 8 * chunk + i;
    }
  }

  INLINE float weigh(int tap, u16 bits) const {
    return ROTATION == NO_ROTATION ? widen<T>(bits) : widen<T>(bits) * factors[tap];
  }

  INLINE void mix(float (&v)[8], const u16* x, int inputs, int chunk) const {
    if constexpr (READ == BY_CHUNK) {
      const uint4 loaded = ((const uint4*)x)[chunk];
      const u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLL for (int i = 0; i < 8; ++i) v[i] = weigh(i, pairs[i / 2] >> i % 2 * 16);
    } else {
      UNROLL for (int i = 0; i < 8 * TAPS; ++i) {
        const u32 source = sources[i];
        const float term = weigh(i, source < inputs ? x[source] : 0);
        v[i / TAPS] = i % TAPS ? v[i / TAPS] + term : term;
      }
    }
  }
};

// Scattered reads cost global memory a transaction each, and shared memory only a few conflicts.
INLINE const u16* stage_row(const u16* x, int inputs, bool again) {
  extern __shared__ uint4 staged[];
  if (again) __syncthreads();
  UNROLL_BY(1) for (int i = threadIdx.x; i < inputs / 8; i += blockDim.x)
    start_copy((const u8*)(staged + i), x + 8 * i, true);
  commit_copies();
  await_copies<0>();
  __syncthreads();
  return (const u16*)staged;
}

// SPAN is the butterfly's size, THREADS the most in a block, and AT_ONCE the rows whose loads are
// in flight together.
template <typename T, bool GATHER, int ROTATION, int SPAN, int READ, int THREADS, int AT_ONCE>
__global__ void __launch_bounds__(THREADS) quantdock_transform(const Arguments args) {
  admit_next_kernel();
  const int place = blockIdx.y * blockDim.x + threadIdx.x, chunk = min(place, args.chunks - 1);
  int row = AT_ONCE * blockIdx.x, token = row, expert = 0;
  if (args.experts) {  // then a block has one row
    await_previous_kernel();
    token = source_row(row, args.order, args.top_k);
    expert = args.experts[args.order ? args.order[row] : row];
    if (expert < 0 || expert >= args.expert_count) return;
  }
  Either<ROTATION == SMALL_BLOCKS && READ == BY_CHUNK, Bands<T>, Taps<T, GATHER, ROTATION, READ>>
      mixer = {};
  mixer.read(args, expert, chunk);

  await_previous_kernel();
  UNROLL_BY(1) do {
    float values[AT_ONCE][8];
    UNROLL for (int r = 0; r < AT_ONCE; ++r) {
      const u16* x = args.x + u64(r ? min(token + r, args.rows - 1) : token) * args.inputs;
      if constexpr (READ == BY_ROW) x = stage_row(x, args.inputs, row != blockIdx.x);
      mixer.mix(values[r], x, args.inputs, chunk);
    }
    UNROLL for (int r = 0; r < AT_ONCE; ++r) {
      auto& v = values[r];
      if constexpr (ROTATION == BUTTERFLY) butterfly<SPAN, THREADS>(v);
      if (place < args.chunks && (r == 0 || row + r < args.rows))
        args.result[u64(row + r) * args.chunks + chunk] = make_pairs<T>(v);
    }
    token = row += AT_ONCE * gridDim.x;
  } while (row < args.rows);
}
