// Addresses, and copies into shared memory that every thread makes. Turing's are synchronous.
#pragma once
#include "ptx/language.cuh"

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Hide where an address came from, or the compiler works it out again in every turn of a loop.
INLINE u32 opaque(u32 offset) {
  asm volatile("" : "+r"(offset));
  return offset;
}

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

// The copy engine's swizzle repeats every 1,024 bytes.
INLINE u8* swizzle_aligned_shared() {
  extern __shared__ __align__(1024) u8 aligned_memory[];
  return aligned_memory;
}

INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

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

// Four 8 x 8 fragments of 16-bit numbers. A lane says where row lane % 8 of number lane / 8 lies.
template <bool TRANSPOSED = false>
INLINE void load_fragments(u32 (&pieces)[4], const u8* row) {
#define LOAD(how)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pieces[0]), "=r"(pieces[1]), "=r"(pieces[2]), "=r"(pieces[3])   \
               : "r"(shared_address(row)))
  if constexpr (TRANSPOSED) LOAD(".trans");
  else LOAD("");
#undef LOAD
}

// Hopper: four 8 x 8 fragments, each column as 16 bytes. A lane says where one goes.
INLINE void store_transposed(u8* column, const u32 (&pieces)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(column)),
               "r"(pieces[0]), "r"(pieces[1]), "r"(pieces[2]), "r"(pieces[3])
               : "memory");
}

// Hopper: read what `local` points to in another block of the cluster.
INLINE float4 read_from_block(const float* local, int rank) {
  float4 v;
  asm volatile(
      "{.reg .u32 at; mapa.shared::cluster.u32 at, %4, %5;"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at];}"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(shared_address(local)), "r"(rank));
  return v;
}
