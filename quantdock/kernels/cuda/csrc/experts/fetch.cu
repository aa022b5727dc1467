// Copy the experts that place.cu listed from host memory into their slots. Only the GPU knows how
// many there are, so the copy engine cannot do it.
#include "experts/table.cuh"

constexpr int AT_ONCE = 4;  // loads of a thread that are in flight together

struct Arguments {
  const Transfer* transfers;
  Status* status;
  uint4* pool;
  int slot_chunks;
  int is_background;
};

INLINE uint4 read_once(const uint4* source) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

__global__ void __launch_bounds__(1024) quantdock_fetch(const Arguments args) {
  await_previous_kernel();
  admit_next_kernel();
  const int count = __ldcg(&args.status->transfers), run = AT_ONCE * blockDim.x;
  UNROLL_BY(1) for (int i = 0; i < count; ++i) {
    const Transfer transfer = args.transfers[i];
    uint4* const target = args.pool + u64(transfer.slot) * args.slot_chunks;
    const int first = (blockIdx.x + i) % gridDim.x * run + threadIdx.x;  // so that all share ends
    UNROLL_BY(1) for (int at = first; at < transfer.chunks; at += gridDim.x * run) {
      uint4 values[AT_ONCE];
      UNROLL for (int j = 0; j < AT_ONCE; ++j)
        if (const int chunk = at + j * blockDim.x; chunk < transfer.chunks)
          values[j] = read_once(transfer.source + chunk);
      UNROLL for (int j = 0; j < AT_ONCE; ++j)
        if (const int chunk = at + j * blockDim.x; chunk < transfer.chunks)
          target[chunk] = values[j];
    }
  }
  if (!args.is_background) return;
  __syncthreads();
  if (threadIdx.x == 0) __threadfence(), atomicAdd(&args.status->copying, ~0ull);
}
