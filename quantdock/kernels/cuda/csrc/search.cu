// The Viterbi search of kernels/search.py: a block for each stream, and a thread for each state.
// It follows cpu/native/search.h, but a survivor keeps what it has fed back in registers.
#include "ptx/numbers.cuh"

constexpr int STREAM = 64, WINDOWS = 4096;

struct Arguments {
  const float* targets;
  const uint4* coupling;  // float16
  const float* emphasis;
  const float* levels;
  u8* codes;
};

template <int BITS>  // a cost and a target, at [oldest code][family]
__shared__ float2 rivals[2][WINDOWS >> BITS];
template <int BITS>
__shared__ uint4 exchange[WINDOWS >> BITS];
template <int BITS>  // the oldest code of each predecessor, in fields of 2 or 4 bits
__shared__ u32 dropped[STREAM / (BITS == 2 ? 16 : 8)][WINDOWS >> BITS];

template <int BITS>
struct Search {
  static constexpr int CODES = 1 << BITS, STATES = WINDOWS / CODES, FAMILIES = STATES / CODES;
  static constexpr int FIELD = BITS == 2 ? 2 : 4, PER_WORD = 32 / FIELD;

  static INLINE int competing_place(int state) { return state % CODES * FAMILIES + state / CODES; }

  static INLINE int predecessor(int step, int state) {
    const int oldest =
        dropped<BITS>[step / PER_WORD][state] >> step % PER_WORD * FIELD & (CODES - 1);
    return (state * CODES + oldest) % STATES;
  }

  struct Survivor {
    float levels[CODES];  // of the windows that end in this thread's state
    float cost, missed;
    int place;  // of its predecessor
    u32 history;

    INLINE void advance(int step, float target, float emphasis) {
      rivals<BITS>[step % 2][competing_place(threadIdx.x)] = {cost, target};
      __syncthreads();
      int best = 0;
      UNROLL for (int oldest = 0; oldest < CODES; ++oldest) {
        const float2 rival = rivals<BITS>[step % 2][oldest * FAMILIES + threadIdx.x % FAMILIES];
        const float error = rival.y - levels[oldest], weighted = error * emphasis;
        const float sum = weighted * weighted + rival.x;
        if (oldest == 0 || sum < cost) cost = sum, missed = error, best = oldest;
      }
      place = best * FAMILIES + threadIdx.x % FAMILIES;
      history = history >> FIELD | best << (32 - FIELD);
      if (step % PER_WORD == PER_WORD - 1) dropped<BITS>[step / PER_WORD][threadIdx.x] = history;
    }
  };

  // The state in which the stream should end and so begin: the best for the targets round there.
  static INLINE int seam_state(Survivor& own, const float* targets, const float* emphasis) {
    own.cost = 0;
    UNROLL_BY(2) for (int step = 0; step < STREAM; ++step)
      own.advance(step, targets[step ^ STREAM / 2], emphasis[step ^ STREAM / 2]);
    // Costs are not negative, so they compare as their bits do.
    u32* const least = (u32*)exchange<BITS>;
    if (threadIdx.x == 0) *least = ~0u;
    __syncthreads();
    atomicMin(least, __float_as_uint(own.cost) / STATES * STATES + threadIdx.x);
    __syncthreads();
    int state = *least % STATES;
    UNROLL_BY(1) for (int step = STREAM - 1; step >= STREAM / 2; --step)
      state = predecessor(step, state);
    __syncthreads();
    return state;
  }

  static INLINE void run(const Arguments& args) {
    const float* const targets = args.targets + u64(blockIdx.x) * STREAM;
    Survivor own = {};
    UNROLL for (int i = 0; i < CODES; ++i) own.levels[i] = args.levels[threadIdx.x * CODES + i];
    int state = seam_state(own, targets, args.emphasis);

    own.cost = threadIdx.x == state ? 0 : 1e30f;
    uint4 fed[STREAM / 8] = {};
    float target = targets[0];
    UNROLL_BY(1) for (int step = 0; step < STREAM; ++step) {
      own.advance(step, target, args.emphasis[step]);
      const int next = step + 1;
      const u32 missed = make_pair<F16>(own.missed, own.missed);
      UNROLL for (int part = 0; part < STREAM / 8; ++part) {
        if (part < next / 8) continue;
        exchange<BITS>[competing_place(threadIdx.x)] = fed[part];
        __syncthreads();
        const uint4 v = exchange<BITS>[own.place];
        const uint4 c = __ldg(args.coupling + step * (STREAM / 8) + part);
        __syncthreads();
        const auto feed = [&](u32 by, u32 to) { return fma_pairs<F16>(missed, by, to); };
        const uint4 sum = fed[part] =
            {feed(c.x, v.x), feed(c.y, v.y), feed(c.z, v.z), feed(c.w, v.w)};
        if (part == next / 8) {
          const u32 pair = next & 4 ? (next & 2 ? sum.w : sum.z) : next & 2 ? sum.y : sum.x;
          target = targets[next] + widen<F16>(pair >> next % 2 * 16);
        }
      }
    }
    __syncthreads();
    if (threadIdx.x > 0) return;
    UNROLL_BY(1) for (int step = STREAM - 1; step >= 0; --step) {
      args.codes[u64(blockIdx.x) * STREAM + step] = state / FAMILIES;
      state = predecessor(step, state);
    }
  }
};

template <int BITS>
__global__ void __launch_bounds__(WINDOWS >> BITS) quantdock_search(const Arguments args) {
  Search<BITS>::run(args);
}
