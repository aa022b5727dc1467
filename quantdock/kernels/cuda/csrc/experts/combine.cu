// Each token's weighted sum of its experts' rows, in the order of its choices.
// A thread owns WIDTH columns of one token: eight, or one where rows are not aligned.
#include "ptx/barriers.cuh"
#include "ptx/numbers.cuh"

constexpr int AT_ONCE = 8;  // rows whose loads are in flight together

struct Arguments {
  const u16* rows;
  const int* experts;
  const int* places;     // the row of each pair, if they were sorted
  const float* weights;  // ones, if absent
  u16* y;
  int columns, top_k, expert_count;
};

template <int WIDTH>
struct alignas(2 * WIDTH) Chunk {
  u16 values[WIDTH];
};

template <typename T, int WIDTH>
__global__ void __launch_bounds__(256) quantdock_combine(const Arguments args) {
  using Chunk = ::Chunk<WIDTH>;
  admit_next_kernel();
  const int token = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * WIDTH;
  float sums[WIDTH] = {};
  UNROLL_BY(1) for (int first = 0; first < args.top_k; first += AT_ONCE) {
    // The routing is older than the product before this kernel, so it needs no waiting.
    int rows[AT_ONCE];
    float weights[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int pair = token * args.top_k + min(first + i, args.top_k - 1);
      const int row = args.places ? __ldcg(args.places + pair) : pair;
      const bool known = u32(__ldcg(args.experts + pair)) < args.expert_count;
      weights[i] = args.weights ? __ldcg(args.weights + pair) : 1.0f;
      rows[i] = known && first + i < args.top_k && column < args.columns ? row : -1;
    }
    await_previous_kernel();
    Chunk chunks[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      if (rows[i] >= 0)
        chunks[i] = *(const Chunk*)(args.rows + u64(rows[i]) * args.columns + column);
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      if (rows[i] >= 0) {
        UNROLL for (int j = 0; j < WIDTH; ++j)
          sums[j] += weights[i] * widen<T>(chunks[i].values[j]);
      }
  }
  if (column >= args.columns) return;
  Chunk result;
  UNROLL for (int j = 0; j < WIDTH; ++j) result.values[j] = make_pair<T>(sums[j], 0);
  *(Chunk*)(args.y + u64(token) * args.columns + column) = result;
}
