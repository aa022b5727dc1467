// Tensor-core products by one warp.
#pragma once
#include "ptx/language.cuh"

// d += a @ b.T, for 16 x 16 in a and 8 x 16 in b's two words.
template <typename T>
INLINE void mma(float (&d)[4], const u32 (&a)[4], const u32* b) {
#define MMA(type)                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "        \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (T::IS_BF16) MMA("bf16");
  else if constexpr (CAPABILITY >= 80) MMA("f16");
  else {
    UNROLL for (int i = 0; i < 2; ++i)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
  }
#undef MMA
}

// A 16 x 8 matrix times an 8 x 8 one, in place and all in float16.
INLINE void mma_in_place(u32& upper, u32& lower, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 "
               "{%0, %1}, {%0, %1}, {%2}, {%3, %3};"
               : "+r"(upper), "+r"(lower)
               : "r"(b), "r"(0));
}
