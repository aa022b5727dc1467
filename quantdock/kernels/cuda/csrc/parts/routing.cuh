// What route.cu leaves for the products. A pair is one token's choice of one expert. Between the
// first product and the weighted sum, every matrix has a row for each pair, sorted by expert.
#pragma once
#include "ptx/language.cuh"

struct alignas(16) Batch {
  int expert, first, count;  // a run of sorted rows; the spare batches are empty
  int total;                 // of batches that are not
};

// Past L1: a kernel that starts early may read these before it has waited for the one before it.
INLINE Batch read_batch(const Batch* batch) {
  Batch b;
  asm volatile("ld.global.cg.v4.s32 {%0, %1, %2, %3}, [%4];"
               : "=r"(b.expert), "=r"(b.first), "=r"(b.count), "=r"(b.total)
               : "l"(batch)
               : "memory");
  return b;
}

// Where an expert's codes and groups lie along their first axis. Only a cache has `slots`.
INLINE int slot_of(int expert, const int* slots) { return slots ? __ldcg(slots + expert) : expert; }

// The row of x that a sorted row reads. Without `order`, pairs were not sorted. Without `top_k`,
// x has a row for each pair already.
INLINE u32 source_row(u32 row, const int* order, u32 top_k) {
  return top_k == 0 ? row : (order ? u32(order[row]) : row) / top_k;
}
