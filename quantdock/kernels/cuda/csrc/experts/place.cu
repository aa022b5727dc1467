// Give a slot to each expert that a layer wants, and list those that must be fetched. One block.
// offload/table.py has the same policy in torch.
#include "experts/table.cuh"

constexpr int THREADS = 1024;
constexpr int RANKS = THREADS;  // of scores; a thread counts the slots of one

struct Arguments {
  const int* experts;  // the layer's own numbers; if absent, all are wanted and none is scored
  int* slots;
  float* scores;
  int* owners;
  const u64* sources;
  const int* chunks;
  Transfer* transfers;
  Status* status;
  u64* report;  // in host memory, if the counts are to be shown there
  int pairs, tokens;
  int first, count;           // the layer's experts among all
  int kept_first, kept_stop;  // others that are still being read
  int slot_count;
  int copying;  // blocks that will fetch on another stream
  int counts_hits;
  float decay;
};

// Five bits of exponent and five of mantissa. An empty slot has rank 0.
INLINE int rank_of(float score) {
  return min(max((__float_as_int(score) >> 18) - (103 << 5), 1), RANKS - 1);
}

// The sum of the values of all the threads before this one.
INLINE int sum_before(int own, int (&of_warps)[32]) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = own;
  UNROLL for (int distance = 1; distance < 32; distance *= 2)
    sum += __shfl_up_sync(~0u, sum, distance) * (lane >= distance);
  if (lane == 31) of_warps[warp] = sum;
  __syncthreads();
  int earlier = lane < warp ? of_warps[lane] : 0;
  UNROLL for (int distance = 1; distance < 32; distance *= 2)
    earlier += __shfl_xor_sync(~0u, earlier, distance);
  return earlier + sum - own;
}

// The `wanted` slots of the lowest ranks, among those whose experts are not needed.
INLINE void choose_victims(const Arguments& args, const int* uses, int wanted, int* victims) {
  __shared__ int in_rank[RANKS], of_warps[32], last_rank, below, tied;
  const auto rank = [&](int slot) {
    const int owner = args.owners[slot];
    if (owner < 0) return 0;
    const u32 own = owner - args.first;
    const bool is_kept = owner >= args.kept_first && owner < args.kept_stop;
    return is_kept || (own < args.count && uses[own]) ? RANKS : rank_of(args.scores[owner]);
  };
  in_rank[threadIdx.x] = 0;
  __syncthreads();
  UNROLL_BY(4) for (int slot = threadIdx.x; slot < args.slot_count; slot += THREADS)
    if (const int found = rank(slot); found < RANKS) atomicAdd(in_rank + found, 1);
  __syncthreads();
  const int own = in_rank[threadIdx.x], before = sum_before(own, of_warps);
  if (before < wanted && before + own >= wanted) last_rank = threadIdx.x, below = 0, tied = before;
  __syncthreads();
  UNROLL_BY(4) for (int slot = threadIdx.x; slot < args.slot_count; slot += THREADS) {
    const int found = rank(slot);
    if (found > last_rank) continue;
    const int place = atomicAdd(found < last_rank ? &below : &tied, 1);
    if (place < wanted) victims[place] = slot;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(THREADS) quantdock_place(const Arguments args) {
  __shared__ int hits, misses;
  __shared__ u64 chunks;
  extern __shared__ int uses[];
  int* const missing = uses + args.count;
  int* const victims = missing + args.count;
  for (int i = threadIdx.x; i < args.count; i += THREADS) uses[i] = !args.experts;
  if (threadIdx.x == 0) hits = misses = chunks = 0;
  __syncthreads();
  await_previous_kernel();
  // Waiting here, and not for an event, holds in a graph that was captured earlier too.
  if (threadIdx.x == THREADS - 1) await_value(&args.status->copying, 0);
  UNROLL_BY(8) for (int pair = threadIdx.x; pair < args.pairs; pair += THREADS)
    if (const u32 own = args.experts[pair]; own < args.count) atomicAdd(uses + own, 1);
  __syncthreads();
  admit_next_kernel();

  for (int own = threadIdx.x; own < args.count; own += THREADS) {
    const int expert = args.first + own, slot = args.slots[expert];
    if (args.experts)
      args.scores[expert] = args.scores[expert] * args.decay + float(uses[own]) / args.tokens;
    if (!uses[own]) continue;
    if (slot < 0) missing[atomicAdd(&misses, 1)] = expert;
    else atomicAdd(&hits, 1);
  }
  __syncthreads();

  if (misses) {
    choose_victims(args, uses, misses, victims);
    for (int i = threadIdx.x; i < misses; i += THREADS) {
      const int expert = missing[i], slot = victims[i], size = args.chunks[expert];
      args.transfers[i] = {(const uint4*)args.sources[expert], slot, size};
      if (const int evicted = args.owners[slot]; evicted >= 0) args.slots[evicted] = -1;
      args.owners[slot] = expert, args.slots[expert] = slot;
      atomicAdd(&chunks, u64(size));
    }
    __syncthreads();
  }
  if (threadIdx.x > 0) return;
  Status status = *args.status;
  if (args.counts_hits) status.hits += hits, status.misses += misses;
  status.bytes += 16 * chunks, status.transfers = misses, status.copying = args.copying;
  *args.status = status;
  if (args.report)
    args.report[0] = status.hits, args.report[1] = status.misses, args.report[2] = status.bytes;
}
