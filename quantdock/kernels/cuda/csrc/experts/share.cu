// Leave some of a layer's missing experts to the CPU, which computes them while the others are
// fetched. offload/cpu_worker.py has the parts of the mailbox.
#include "experts/mailbox.cuh"

constexpr int MOST_USES = 4;  // by tokens; beyond it, the CPU's arithmetic is slower than the link

struct Arguments {
  const int* experts;
  const float* weights;
  const uint4* x;
  const int* slots;  // these two are the layer's own
  float* scores;
  int* remaining;  // `experts` without the CPU's
  Balance* balance;
  Header* header;  // this and the next three lie in host memory
  int* posted_experts;
  float* posted_weights;
  uint4* posted_x;
  int tokens, top_k, count, x_chunks, layer;
  int fewest;  // misses that are worth sharing
  float decay;
};

// One block. The CPU gets the experts of the lowest scores, which are least worth a slot.
__global__ void __launch_bounds__(1024) quantdock_share(const Arguments args) {
  __shared__ int misses, candidates;
  extern __shared__ int uses[];  // negative for the CPU's experts, once they are chosen
  int* const listed = uses + args.count;
  float* const keys = (float*)(listed + args.count);
  const int pairs = args.tokens * args.top_k;
  admit_next_kernel();
  for (int i = threadIdx.x; i < args.count; i += blockDim.x) uses[i] = 0;
  if (threadIdx.x == 0) misses = candidates = 0;
  __syncthreads();
  await_previous_kernel();
  const float share = args.balance->share;
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x)
    if (const u32 expert = args.experts[pair]; expert < args.count) atomicAdd(uses + expert, 1);
  __syncthreads();
  for (int expert = threadIdx.x; expert < args.count; expert += blockDim.x) {
    // place.cu will not see the CPU's experts, and then decays this.
    const float score = args.scores[expert] + uses[expert] / (args.decay * args.tokens);
    if (args.slots[expert] >= 0 || !uses[expert]) continue;
    atomicAdd(&misses, 1);
    if (uses[expert] > MOST_USES) continue;
    const int place = atomicAdd(&candidates, 1);
    listed[place] = expert, keys[place] = score;
  }
  __syncthreads();
  const int offered = misses < args.fewest ? 0 : misses;
  const int shared = min(candidates, int(share * offered));
  for (int i = threadIdx.x; shared && i < candidates; i += blockDim.x) {
    int lower = 0;
    for (int j = 0; j < candidates; ++j)
      lower += keys[j] < keys[i] || (keys[j] == keys[i] && listed[j] < listed[i]);
    if (lower < shared) uses[listed[i]] = -1, args.scores[listed[i]] = keys[i];
  }
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    const int expert = args.experts[pair];
    const bool is_shared = u32(expert) < args.count && uses[expert] < 0;
    args.remaining[pair] = is_shared ? -1 : expert;
    if (!shared) continue;
    args.posted_experts[pair] = is_shared ? expert : -1;
    args.posted_weights[pair] = args.weights[pair];
  }
  if (threadIdx.x == 0) args.balance->misses = offered, args.balance->shared = shared;
  if (!shared) return;
  UNROLL_BY(4) for (int i = threadIdx.x; i < args.x_chunks; i += blockDim.x)
    args.posted_x[i] = args.x[i];
  __syncthreads();
  if (threadIdx.x > 0) return;
  args.header->layer = args.layer, args.header->tokens = args.tokens;
  args.header->top_k = args.top_k;
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(&args.header->state), "l"(u64(POSTED))
               : "memory");
}
