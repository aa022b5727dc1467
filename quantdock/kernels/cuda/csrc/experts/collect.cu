// Wait for the experts that share.cu left to the CPU, and add its results to the GPU's.
#include "experts/mailbox.cuh"
#include "ptx/numbers.cuh"

constexpr float RISE = 0.003f, FALL = 0.1f;  // the share settles where waiting is 3% of fetching
constexpr u64 PATIENCE_NS = 120'000'000'000;

struct Arguments {
  uint2* y;
  Balance* balance;
  const Header* header;
  const float4* result;  // in host memory
  int quads;
};

INLINE u64 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

// Nanoseconds spent after the first look. If the CPU's thread has died, the launch fails.
INLINE u64 await_answer(const Header* header) {
  for (u64 state, start = 0;; start = start ? start : now()) {
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(state) : "l"(&header->state)
                 : "memory");
    const u64 waited = start ? now() - start : 0;
    if (state == ANSWERED) return waited;
    if (waited > PATIENCE_NS) __trap();
  }
}

// The share follows how long the GPU had to wait, so a busy CPU is soon left alone.
template <typename T>
__global__ void __launch_bounds__(256) quantdock_collect(const Arguments args) {
  admit_next_kernel();
  await_previous_kernel();
  const bool is_shared = args.balance->shared > 0;
  if (threadIdx.x == 0) {
    const float waited = is_shared ? await_answer(args.header) : 0;
    if (Balance& balance = *args.balance; blockIdx.x == 0 && balance.misses > 0) {
      const float share = balance.share + RISE - FALL * waited / (balance.misses * balance.link_ns);
      balance.share = fminf(fmaxf(share, 0), balance.highest);
    }
  }
  if (!is_shared) return;
  __syncthreads();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < args.quads; i += gridDim.x * blockDim.x) {
    const float4 more = __ldcv(args.result + i);
    const uint2 own = args.y[i];
    args.y[i] = {make_pair<T>(widen<T>(own.x) + more.x, widen<T>(own.x >> 16) + more.y),
                 make_pair<T>(widen<T>(own.y) + more.z, widen<T>(own.y >> 16) + more.w)};
  }
}
