// Waiting: for the previous kernel, for warps, for a cluster and for barriers in shared memory.
#pragma once
#include "ptx/language.cuh"

// From Hopper on, a kernel starts while the one before it drains. Until this returns, it must
// write nothing and read only weights.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Some of a block's warps. Number 0 is that of __syncthreads, and 15 is the last.
template <int THREADS>
INLINE void meet_warps(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

// Between any two blocks: whoever sees the value sees what was written before it.
INLINE void release_to(u64* place, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(place), "l"(value) : "memory");
}

INLINE void await_value(const u64* place, u64 value) {
  asm volatile(
      "{.reg .pred other; .reg .u64 seen; again: ld.acquire.gpu.global.u64 seen, [%0];"
      "setp.ne.u64 other, seen, %1; @other bra again;}" ::"l"(place), "l"(value)
      : "memory");
}

// For a whole block, among so many. The last sees what the others wrote, and zeroes the counter.
INLINE bool arrives_last(u32* counter, u32 blocks) {
  u32 before = 0;
  __syncthreads();
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
  return __syncthreads_or(threadIdx.x == 0 && before == blocks - 1);
}

// The rest needs Hopper.

// Orders no memory, so it does not wait for stores to land.
INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// Show this block's shared memory to the cluster. The narrow fences came with CUDA 12.8.
INLINE void sync_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  meet_cluster();
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

INLINE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Of the same place in a block of the cluster.
INLINE u32 address_in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

INLINE void arrive_in_cluster(u32 barrier, bool wanted) {
  asm volatile(
      "{.reg .pred wanted; setp.ne.u32 wanted, %1, 0;"
      "@wanted mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(barrier), "r"(u32(wanted))
      : "memory");
}

// One of the barrier's arrivals, made once this thread's copies so far have landed.
INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void expect_bytes(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

INLINE void await_barrier(u32 barrier, int lap) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again;}" ::"r"(barrier),
      "r"(lap & 1)
      : "memory");
}
