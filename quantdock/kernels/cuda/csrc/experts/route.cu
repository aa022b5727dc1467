// Sort pairs by expert and cut each expert's run into even batches, largest first, in one block.
// The order of runs and of their rows varies, but no row's result depends on its place.
#include "parts/routing.cuh"
#include "ptx/barriers.cuh"

constexpr int CLASSES = 16;  // of batch sizes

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

__global__ void __launch_bounds__(1024) quantdock_route(const Arguments args) {
  __shared__ int in_class[CLASSES], rows_given;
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
  if (threadIdx.x == 0) rows_given = 0;
  __syncthreads();
  await_previous_kernel();

  // A thread keeps its first pairs, and their ranks in their runs, in registers.
  constexpr int KEPT = 16;
  u32 bin[KEPT], rank[KEPT];
  UNROLL for (int i = 0; i < KEPT; ++i)
    if (const int pair = i * blockDim.x + threadIdx.x; pair < args.pairs) bin[i] = bin_of(pair);
  UNROLL for (int i = 0; i < KEPT; ++i)
    if (i * blockDim.x + threadIdx.x < args.pairs) rank[i] = atomicAdd(counts + bin[i], 1);
  UNROLL_BY(4)
  for (int pair = KEPT * blockDim.x + threadIdx.x; pair < args.pairs; pair += blockDim.x)
    args.places[pair] = atomicAdd(counts + bin_of(pair), 1);
  __syncthreads();

  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    if (counts[bin] == 0) continue;
    firsts[bin] = atomicAdd(&rows_given, counts[bin]);
    const Cut cut(counts[bin], args);
    if (bin < args.expert_count) offsets[bin] = atomicAdd(in_class + cut.size_class, cut.batches);
  }
  __syncthreads();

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

  const auto place = [&](int pair, int row) { args.order[row] = pair, args.places[pair] = row; };
  UNROLL for (int i = 0; i < KEPT; ++i)
    if (const int pair = i * blockDim.x + threadIdx.x; pair < args.pairs)
      place(pair, firsts[bin[i]] + rank[i]);
  UNROLL_BY(4)
  for (int pair = KEPT * blockDim.x + threadIdx.x; pair < args.pairs; pair += blockDim.x)
    place(pair, firsts[bin_of(pair)] + args.places[pair]);
}
