// Hopper's products by a warpgroup, which run while its warps go on. They need the target sm_90a.
#pragma once
#include "ptx/language.cuh"

// Rows of 128 swizzled bytes. `start` counts in 16 bytes of shared memory.
INLINE u64 swizzled_matrix(u32 start) { return 1ull << 62 | 64ull << 32 | start; }

INLINE void show_copies_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;"); }
INLINE void await_older_wgmma() { asm volatile("wgmma.wait_group.sync.aligned 1;"); }
INLINE void await_all_wgmma() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving its own uses of a sum among the instructions in flight.
INLINE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
INLINE void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

template <typename Sum, int TILES, int COUNT>
INLINE void pin_all(Sum (&sums)[TILES][COUNT][4]) {
  UNROLL for (int i = 0; i < TILES * COUNT * 4; ++i) pin(sums[i / 4 / COUNT][i / 4 % COUNT][i % 4]);
}

// Registers for each thread of a warpgroup: what one gives up, another can take.
template <int COUNT>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// An asm statement numbers every sum, which no template can spell.
#define UP_TO_8(F, AND) F(0, 1, 2, 3)
#define UP_TO_16(F, AND) UP_TO_8(F, AND) AND() F(4, 5, 6, 7)
#define UP_TO_32(F, AND) UP_TO_16(F, AND) AND() F(8, 9, 10, 11) AND() F(12, 13, 14, 15)
#define UP_TO_48(F, AND) UP_TO_32(F, AND) AND() F(16, 17, 18, 19) AND() F(20, 21, 22, 23)
#define UP_TO_64(F, AND) UP_TO_48(F, AND) AND() F(24, 25, 26, 27) AND() F(28, 29, 30, 31)
#define UP_TO_80(F, AND) UP_TO_64(F, AND) AND() F(32, 33, 34, 35) AND() F(36, 37, 38, 39)
#define UP_TO_96(F, AND) UP_TO_80(F, AND) AND() F(40, 41, 42, 43) AND() F(44, 45, 46, 47)
#define UP_TO_112(F, AND) UP_TO_96(F, AND) AND() F(48, 49, 50, 51) AND() F(52, 53, 54, 55)
#define UP_TO_128(F, AND) UP_TO_112(F, AND) AND() F(56, 57, 58, 59) AND() F(60, 61, 62, 63)
#define UP_TO_144(F, AND) UP_TO_128(F, AND) AND() F(64, 65, 66, 67) AND() F(68, 69, 70, 71)
#define UP_TO_160(F, AND) UP_TO_144(F, AND) AND() F(72, 73, 74, 75) AND() F(76, 77, 78, 79)
#define UP_TO_176(F, AND) UP_TO_160(F, AND) AND() F(80, 81, 82, 83) AND() F(84, 85, 86, 87)
#define UP_TO_192(F, AND) UP_TO_176(F, AND) AND() F(88, 89, 90, 91) AND() F(92, 93, 94, 95)
#define UP_TO_208(F, AND) UP_TO_192(F, AND) AND() F(96, 97, 98, 99) AND() F(100, 101, 102, 103)
#define UP_TO_224(F, AND) UP_TO_208(F, AND) AND() F(104, 105, 106, 107) AND() F(108, 109, 110, 111)
#define UP_TO_240(F, AND) UP_TO_224(F, AND) AND() F(112, 113, 114, 115) AND() F(116, 117, 118, 119)
#define UP_TO_256(F, AND) UP_TO_240(F, AND) AND() F(120, 121, 122, 123) AND() F(124, 125, 126, 127)
#define NUMBERS(a, b, c, e) "%" #a ", %" #b ", %" #c ", %" #e
#define FLOATS(a, ...) "+f"(d[a / 4][0]), "+f"(d[a / 4][1]), "+f"(d[a / 4][2]), "+f"(d[a / 4][3])
#define INTEGERS(a, ...) "+r"(d[a / 4][0]), "+r"(d[a / 4][1]), "+r"(d[a / 4][2]), "+r"(d[a / 4][3])
#define COMMA() ,
#define QUOTED_COMMA() ", "
#define HEAD(N, kind) \
  "wgmma.mma_async.sync.aligned.m64n" #N kind " {" UP_TO_##N(NUMBERS, QUOTED_COMMA) "}, "
#define ON_FLOATS(N, type, i, j, k, l, m)                                                     \
  asm volatile(HEAD(N, "k16.f32." type "." type) "{" NUMBERS(i, j, k, l) "}, %" #m ", 1, 1, 1, 0;" \
               : UP_TO_##N(FLOATS, COMMA)                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// d += a @ b.T, with 64 rows in a and N in b, which lies in shared memory. Floats take 16 columns,
// and bytes 32.
#define WGMMA(N, i, j, k, l, m)                                             \
  template <typename T>                                                     \
  INLINE void wgmma(float (&d)[N / 8][4], const u32 (&a)[4], u64 b) {       \
    if constexpr (T::IS_BF16) ON_FLOATS(N, "bf16", i, j, k, l, m);          \
    else ON_FLOATS(N, "f16", i, j, k, l, m);                                \
  }                                                                         \
  template <typename = void>                                                \
  INLINE void wgmma(int (&d)[N / 8][4], const u32 (&a)[4], u64 b) {         \
    asm volatile(HEAD(N, "k32.s32.s8.s8") "{" NUMBERS(i, j, k, l) "}, %" #m ", 1;" \
                 : UP_TO_##N(INTEGERS, COMMA)                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));     \
  }

WGMMA(8, 4, 5, 6, 7, 8) WGMMA(16, 8, 9, 10, 11, 12)
WGMMA(32, 16, 17, 18, 19, 20) WGMMA(48, 24, 25, 26, 27, 28)
WGMMA(64, 32, 33, 34, 35, 36) WGMMA(80, 40, 41, 42, 43, 44)
WGMMA(96, 48, 49, 50, 51, 52) WGMMA(112, 56, 57, 58, 59, 60)
WGMMA(128, 64, 65, 66, 67, 68) WGMMA(144, 72, 73, 74, 75, 76)
WGMMA(160, 80, 81, 82, 83, 84) WGMMA(176, 88, 89, 90, 91, 92)
WGMMA(192, 96, 97, 98, 99, 100) WGMMA(208, 104, 105, 106, 107, 108)
WGMMA(224, 112, 113, 114, 115, 116) WGMMA(240, 120, 121, 122, 123, 124)
WGMMA(256, 128, 129, 130, 131, 132)

#undef NUMBERS
#undef FLOATS
#undef INTEGERS
#undef COMMA
#undef QUOTED_COMMA
#undef HEAD
#undef ON_FLOATS
#undef WGMMA
