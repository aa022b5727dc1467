// Copies, barriers and launch overlap, each with its stand-in for the cards that lack it.
#pragma once
#include "numbers.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Hide where an address came from, or the compiler works it out again in every turn of a loop.
template <typename T>
INLINE const T* opaque(const T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

INLINE u8* opaque_shared(u8* pointer) {
  u32 address = shared_address(pointer);
  asm volatile("" : "+r"(address));
  return (u8*)__cvta_shared_to_generic(address);
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// If `wanted`, start copying 16 bytes into shared memory: the source's, or else `zeros`.
INLINE void start_copy(const u8* target, const void* source, bool wanted, bool zeros = false) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred wanted, zeros; setp.ne.u32 wanted, %2, 0; setp.ne.u32 zeros, %3, 0;"
      "@wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros;}" ::"r"(
          shared_address(target)),
      "l"(source), "r"(u32(wanted)), "r"(u32(zeros))
      : "memory");
#else
  const uint4 value = wanted && !zeros ? __ldg((const uint4*)source) : make_uint4(0, 0, 0, 0);
  if (wanted) *(uint4*)target = value;
#endif
}

INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING>
INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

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

#if __CUDA_ARCH__ >= 900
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

// At the same barrier in a block of the cluster.
INLINE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile(
      "{.reg .u32 at; mapa.shared::cluster.u32 at, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(barrier), "r"(rank)
      : "memory");
}

// One of the barrier's arrivals, made once this thread's copies so far have landed.
INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void show_copies_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8 x 8 fragments, each column as 16 bytes. A lane says where column lane % 8 of its goes.
INLINE void store_transposed(u8* column, const u32 (&pieces)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(column)),
               "r"(pieces[0]), "r"(pieces[1]), "r"(pieces[2]), "r"(pieces[3])
               : "memory");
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

INLINE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Start copying a box of a matrix, or the same box of each in a stack. Whatever lies outside arrives
// as zeros. What is read once leaves L2 before activations and other kernels' code. The rest gets no
// policy at all, since even the normal one slows the copy down.
template <bool READ_ONCE = false, bool STACK = false>
INLINE void start_box(u32 target, const void* map, int column, int row, u32 barrier) {
#define COPY(axes, place, hint, policy)                                                            \
  asm volatile("{.reg .b64 first; createpolicy.fractional.L2::evict_first.b64 first;"              \
               "cp.async.bulk.tensor." axes ".shared::cluster.global.mbarrier::complete_tx::bytes" \
               hint " [%0], [%1, {%2, %3" place "}], [%4]" policy ";}"                             \
               :: "r"(target), "l"(map), "r"(column), "r"(row), "r"(barrier), "r"(0) : "memory")
  if constexpr (READ_ONCE && STACK) COPY("3d", ", %5", ".L2::cache_hint", ", first");
  else if constexpr (READ_ONCE) COPY("2d", "", ".L2::cache_hint", ", first");
  else if constexpr (STACK) COPY("3d", ", %5", "", "");
  else COPY("2d", "", "", "");
#undef COPY
}

// A box into both blocks of a cluster, each of which counts it at its own barrier.
INLINE void start_box_for_pair(u32 target, const void* map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(map), "r"(column), "r"(row), "r"(barrier), "h"(u16(3))
      : "memory");
}

// For wgmma, rows of 128 swizzled bytes. `start` counts in 16 bytes of shared memory.
INLINE u64 swizzled_matrix(u32 start) { return 1ull << 62 | 64ull << 32 | 1 << 16 | start; }

// Read what `local` points to in another block of the cluster.
INLINE float4 read_from_block(const float* local, int rank) {
  float4 v;
  asm volatile(
      "{.reg .u32 at; mapa.shared::cluster.u32 at, %4, %5;"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at];}"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(shared_address(local)), "r"(rank));
  return v;
}
#endif
