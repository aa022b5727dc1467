// What launches.py passes to quantdock_multiply.
#pragma once
#include "decode.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

struct Batch {
  int expert, first, count;  // a run of `order`; a negative expert gives zeros
};

struct Arguments {
#if TMA
  TensorMap x_map, code_map, group_map;
#endif
  const u16* x;
  const u8* codes;
  const u8* groups;
  const Constants* constants;
  const u16* bias;
  u16* y;
  const int* order;      // ROUTED: the rows of y, sorted by expert
  const Batch* batches;  // ROUTED: one for each block along z
  int tokens, outputs;
  int columns;  // of x, a multiple of 8
  int share;    // tiles along a row for each block of a cluster
  int top_k;    // ROUTED: rows of y for each row of x, or 0 if x is sorted like `order`
};
