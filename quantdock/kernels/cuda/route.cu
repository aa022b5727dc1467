// Sort (token, slot) pairs by expert and cut each expert's run into batches, in one block.
// The order inside a run varies, but no row's result depends on its place in a batch.
#include "memory.cuh"

struct Arguments {
  const int* experts;
  int* order;
  int3* batches;  // expert, first, count; the spare ones are empty
  int pairs, expert_count, batch_count;
};

extern "C" __global__ void quantdock_route(const Arguments args) {
  extern __shared__ int counts[];
  const int bins = args.expert_count + 1;  // the last collects the pairs that have no expert
  int* const cursors = counts + (bins + 3) / 4 * 4;  // the compiler reads four counts at once
  const auto bin_of = [&](int pair) {
    return min(u32(args.experts[pair]), u32(args.expert_count));
  };

  admit_next_kernel();
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) counts[bin] = 0;
  __syncthreads();
  await_previous_kernel();
  for (int i = threadIdx.x; i < args.batch_count; i += blockDim.x)
    args.batches[i] = make_int3(0, 0, 0);
  for (int pair = threadIdx.x; pair < args.pairs; pair += blockDim.x)
    atomicAdd(counts + bin_of(pair), 1);
  __syncthreads();

  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    if (counts[bin] == 0) continue;
    int first = 0, batch = 0;
    for (int earlier = 0; earlier < bin; ++earlier) {
      first += counts[earlier];
      batch += (counts[earlier] + TOKENS - 1) / TOKENS;
    }
    cursors[bin] = first;
    const int expert = bin < args.expert_count ? bin : -1;
    for (int done = 0; done < counts[bin]; done += TOKENS)
      args.batches[batch++] = make_int3(expert, first + done, min(TOKENS, counts[bin] - done));
  }
  __syncthreads();

  for (int pair = threadIdx.x; pair < args.pairs; pair += blockDim.x)
    args.order[atomicAdd(cursors + bin_of(pair), 1)] = pair;
}
