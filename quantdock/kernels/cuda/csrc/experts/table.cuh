// What place.cu tells fetch.cu. offload/table.py explains the terms.
#pragma once
#include "ptx/barriers.cuh"

struct alignas(16) Transfer {
  const uint4* source;  // in host memory
  int slot, chunks;     // of 16 bytes
};

struct Status {
  u64 hits, misses, bytes;  // since the start
  u64 transfers;            // that the latest placing listed
  u64 copying;              // blocks of fetch.cu that are still at work on another stream
};
