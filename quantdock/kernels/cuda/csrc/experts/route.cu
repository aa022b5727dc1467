// Sort pairs by expert and cut each expert's run into even batches, largest first. The order
// of a run's rows varies, but no row's result depends on its place. Each block places a slice of
// the pairs, and counts all the others too, which is quicker than asking the other blocks.
#include "parts/routing.cuh"
#include "ptx/barriers.cuh"

constexpr int CLASSES = 16;  // of batch sizes
constexpr int KEPT = 4;      // pairs of a thread

struct Arguments {
  const int* experts;
  int* order;   // the pair in each sorted row
  int* places;  // the sorted row of each pair
  Batch* batches;
  int pairs, expert_count, capacity;
  int most, step;  // a batch has at most so many rows, and costs as much as a multiple of `step`
};

struct Cut {
  int batches, size, size_class;

  INLINE Cut(u32 rows, const Arguments& args) {
    batches = (rows + args.most - 1) / args.most;
    size = ((rows + batches - 1) / batches + args.step - 1) / args.step * args.step;
    size_class = u32(args.most - size) * CLASSES / args.most;
  }
};

// By one warp: for each count, the sum of those before it.
INLINE void add_up(int* sums, const int* counts, int size) {
  const int each = (size + 31) / 32, first = threadIdx.x * each, stop = min(first + each, size);
  int own = 0;
  for (int i = first; i < stop; ++i) own += counts[i];
  int sum = own;
  UNROLL for (int distance = 1; distance < 32; distance *= 2)
    sum += __shfl_up_sync(~0u, sum, distance) * (threadIdx.x >= distance);
  sum -= own;
  for (int i = first; i < stop; ++i) sums[i] = sum, sum += counts[i];
}

__global__ void __launch_bounds__(1024) quantdock_route(const Arguments args) {
  __shared__ int in_class[CLASSES];
  extern __shared__ int counts[];
  const int bins = args.expert_count + 1;  // the last collects the pairs that have no expert
  int* const firsts = counts + bins;
  int* const offsets = firsts + bins;  // among the batches of its class
  const auto bin_of = [&](int pair) {
    return min(u32(args.experts[pair]), u32(args.expert_count));
  };

  admit_next_kernel();
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) counts[bin] = 0;
  if (threadIdx.x < CLASSES) in_class[threadIdx.x] = 0;
  __syncthreads();
  await_previous_kernel();

  const int start = blockIdx.x * KEPT * blockDim.x;
  const auto count = [&](int first, int stop) {
    UNROLL_BY(8) for (int pair = first + threadIdx.x; pair < stop; pair += blockDim.x)
      atomicAdd(counts + bin_of(pair), 1);
  };
  if (start > 0) count(0, start), __syncthreads();
  const auto own = [&](int i) { return start + i * int(blockDim.x) + int(threadIdx.x); };
  u32 bin[KEPT], rank[KEPT];
  UNROLL for (int i = 0; i < KEPT; ++i)
    if (own(i) < args.pairs) bin[i] = bin_of(own(i));
  UNROLL for (int i = 0; i < KEPT; ++i)
    if (own(i) < args.pairs) rank[i] = atomicAdd(counts + bin[i], 1);
  __syncthreads();
  if (blockIdx.x + 1 < gridDim.x) count(start + KEPT * blockDim.x, args.pairs), __syncthreads();

  if (threadIdx.x < 32) add_up(firsts, counts, bins);
  for (int bin = threadIdx.x; bin < args.expert_count; bin += blockDim.x) {
    if (counts[bin] == 0) continue;
    const Cut cut(counts[bin], args);
    offsets[bin] = atomicAdd(in_class + cut.size_class, cut.batches);
  }
  __syncthreads();

  UNROLL for (int i = 0; i < KEPT; ++i)
    if (own(i) < args.pairs) {
      const int row = firsts[bin[i]] + rank[i];
      args.order[row] = own(i), args.places[own(i)] = row;
    }
  if (blockIdx.x > 0) return;

  int total = 0;
  UNROLL for (int i = 0; i < CLASSES; ++i) total += in_class[i];
  for (int expert = threadIdx.x; expert < args.expert_count; expert += blockDim.x) {
    const int rows = counts[expert];
    if (rows == 0) continue;
    const Cut cut(rows, args);
    int batch = offsets[expert];
    UNROLL for (int i = 0; i < CLASSES; ++i) batch += i < cut.size_class ? in_class[i] : 0;
    UNROLL_BY(1) for (int done = 0; done < rows; done += cut.size)
      args.batches[batch++] = {expert, firsts[expert] + done, min(cut.size, rows - done), total};
  }
  for (int i = total + threadIdx.x; i < args.capacity; i += blockDim.x)
    args.batches[i] = {0, 0, 0, total};
}
