// Where a warp is in a ring of STAGES slots that never drains between a block's items.
#pragma once
#include "ptx/barriers.cuh"

// A slot has one barrier that says it is full, and one for free.
template <int STAGES>
struct Cursor {
  u32 barriers, slot = 0, lap = 0;

  INLINE u32 full() const { return barriers + 16 * slot; }
  INLINE u32 free() const { return barriers + 16 * slot + 8; }
  INLINE void advance() { if (++slot == STAGES) slot = 0, lap ^= 1; }

  INLINE void init_barriers(int fillers, int readers) const {
    UNROLL for (u32 slot = 0; slot < STAGES; ++slot) {
      const Cursor each = {barriers, slot};
      init_barrier(each.full(), fillers), init_barrier(each.free(), readers);
    }
    publish_barriers();
  }
};
