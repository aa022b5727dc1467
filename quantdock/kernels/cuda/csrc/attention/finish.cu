// After attention: merge each query's partial results, and map them back to the model's values.
#include "attention/mapper.cuh"
#include "ptx/barriers.cuh"

template <typename T>
INLINE float sink_of(const Arguments& args, int head) {
  return args.wide_sinks ? ((const float*)args.sinks)[head]
                         : widen<T>(((const u16*)args.sinks)[head]);
}

template <int WIDTH>
struct Merged {
  float peak, total = 0;
  Octet sums = {};

  // The loads of BATCH partial results are in flight together.
  template <int BATCH>
  INLINE void add(const Arguments& args, int first, int part, int count) {
    float logs[BATCH];
    uint4 partials[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const long long index = first + (long long)min(part + i, count - 1) * args.item_rows;
      logs[i] = args.log_totals[index];
      partials[i] = *(const uint4*)(args.partials + index * WIDTH + Mapper<WIDTH>::column());
    }
    const float before = peak;
    UNROLL for (int i = 0; i < BATCH; ++i) peak = fmaxf(peak, logs[i]);
    const float shrink = power_of_two(before - peak);
    total *= shrink;
    UNROLL for (int j = 0; j < 8; ++j) sums[j] *= shrink;
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const float weight = part + i < count ? power_of_two(logs[i] - peak) : 0;
      const u32 pairs[] = {partials[i].x, partials[i].y, partials[i].z, partials[i].w};
      total += weight;
      UNROLL for (int j = 0; j < 8; ++j) sums[j] += weight * widen<F16>(pairs[j / 2] >> j % 2 * 16);
    }
  }
};

template <typename T, int WIDTH>
__global__ void __launch_bounds__(2 * WIDTH, 256 / WIDTH)
    quantdock_attention_finish(const Arguments args) {
  using Map = Mapper<WIDTH>;
  const int head = blockIdx.y, column = Map::column(), rows = args.read_tokens * args.group;
  const Offsets<WIDTH>& offsets = ((const Offsets<WIDTH>*)args.offsets)[head];
  admit_next_kernel();
  const Matrix<WIDTH> matrix(args, head, VALUES_BACK);
  const float gain = offsets.gains[VALUES_BACK];
  Octet mean;
  read_floats(mean, offsets.means[VALUES] + column);
  await_previous_kernel();

  for (int first = blockIdx.x * 16; first < rows; first += gridDim.x * 16) {
    const int row = min(first + Map::vector(), rows - 1), token = row / args.group;
    const int query_head = head * args.group + row % args.group;
    const bool exists = row == first + Map::vector();
    const Parts parts = args.parts[(long long)token * args.heads * args.group + query_head];
    const int count = exists ? parts.count : 0;
    const float sink = args.sinks ? fmaxf(sink_of<T>(args, query_head) * LOG2_E, -1e30f) : -1e30f;
    Merged<WIDTH> merged = {sink};
    int part = 0;
    for (; count - part > 2; part += 12) merged.template add<12>(args, parts.first, part, count);
    for (; part < count; part += 2) merged.template add<2>(args, parts.first, part, count);
    auto& [peak, total, x] = merged;
    const float share =
        total ? reciprocal(total + (args.sinks ? power_of_two(sink - peak) : 0)) : 0;
    Map::apply(x, matrix, matrix, gain * share);
    UNROLL for (int j = 0; j < 8; ++j) x[j] += mean[j] * total * share;
    u16* to = args.output + (long long)token * args.output_stride + query_head * args.head_size;
    if (exists && column < args.head_size) *(uint4*)(to + column) = make_pairs<T>(x);
  }
}
