// What share.cu, collect.cu and the CPU's gpu_experts.c tell each other.
#pragma once
#include "ptx/barriers.cuh"

enum : u64 { POSTED = 1, ANSWERED };

struct Header {
  u64 state, layer, tokens, top_k;
};

struct Balance {
  float share, highest;  // of the misses
  float link_ns;         // for one expert
  float misses, shared;  // in the latest layer, if there were enough to share
};
