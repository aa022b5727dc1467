// What launches.py passes to quantdock_multiply.
#pragma once
#include "decode.cuh"
#include "routing.cuh"

struct Arguments {
#if TMA
  TensorMap x_map, code_map, group_map;
#endif
  const u16* x;
  const u8* codes;
  const u8* groups;
  const Constants* constants;
  const float* divisors;  // ROW_FACTORS: one for each row of the tiles
  const u16* bias;
  u16* y;
  const int* order;      // ROUTED: see source_row
  const Batch* batches;  // ROUTED: one for each block along z
  const int* experts;    // ROUTED without batches: each pair is a batch, and has its expert here
  int tokens, outputs;
  int columns;  // of x, a multiple of 8
  int share;    // tiles along a row for each block of a cluster
  int top_k, expert_count;  // ROUTED
  int routing_is_old;       // ROUTED: it was complete before the previous kernel started
};
