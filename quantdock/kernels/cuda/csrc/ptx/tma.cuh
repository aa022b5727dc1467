// Hopper's copy engine. driver.py's tensor_map describes what it copies from.
#pragma once
#include "ptx/language.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

INLINE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Start copying a box of a matrix, or of a stack from its `level` on. Whatever lies outside
// arrives as zeros. What is read once leaves L2 before activations and other kernels' code. The
// rest gets no policy at all, since even the normal one slows the copy down.
template <bool READ_ONCE = false, bool STACK = false>
INLINE void start_box(u32 target, const void* map, int column, int row, u32 barrier,
                      int level = 0) {
#define COPY(axes, place, hint, policy)                                                            \
  asm volatile("{.reg .b64 first; createpolicy.fractional.L2::evict_first.b64 first;"              \
               "cp.async.bulk.tensor." axes ".shared::cluster.global.mbarrier::complete_tx::bytes" \
               hint " [%0], [%1, {%2, %3" place "}], [%4]" policy ";}"                             \
               :: "r"(target), "l"(map), "r"(column), "r"(row), "r"(barrier), "r"(level)              \
               : "memory")
  if constexpr (READ_ONCE && STACK) COPY("3d", ", %5", ".L2::cache_hint", ", first");
  else if constexpr (READ_ONCE) COPY("2d", "", ".L2::cache_hint", ", first");
  else if constexpr (STACK) COPY("3d", ", %5", "", "");
  else COPY("2d", "", "", "");
#undef COPY
}

// One unit of some tiles of the Encoding E: their codes, and `groups_at` further on any groups.
template <typename E, bool READ_ONCE, bool STACK, typename Maps>
INLINE void start_tiles(u32 target, int groups_at, const Maps& maps, int unit, int tile,
                        u32 barrier, int level = 0) {
  constexpr auto start = start_box<READ_ONCE, STACK>;
  start(target, &maps.code_map, unit * (E::CODE_BYTES / 8), tile, barrier, level);
  if constexpr (!E::UNGROUPED)
    start(target + groups_at, &maps.group_map, unit * (E::GROUP_BYTES / 8), tile, barrier, level);
}

// A box into both blocks of a cluster, each of which counts it at its own barrier.
INLINE void start_box_for_pair(u32 target, const void* map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(map), "r"(column), "r"(row), "r"(barrier), "h"(u16(3))
      : "memory");
}
