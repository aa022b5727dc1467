// What launches.py gives to quantdock_multiply, at compile time and at each launch.
#pragma once
#include "decoders/encoding.cuh"
#include "parts/routing.cuh"
#include "ptx/tma.cuh"

template <int tokens, int tiles, int warps, int teams, int stages, bool tma, bool wgmma,
          bool streamed>
struct ThreadBlock {
  static constexpr int TOKENS = tokens, TILES = tiles, WARPS = warps, TEAMS = teams;
  static constexpr int STAGES = stages;
  static constexpr int THREADS = 32 * WARPS * TEAMS;
  static constexpr bool TMA = tma, WGMMA = wgmma, STREAMED = streamed;
};

template <bool TMA>
struct Maps {};
template <>
struct Maps<true> {
  TensorMap x_map, code_map, group_map;
};

template <bool TMA>
struct Arguments : Maps<TMA> {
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
  const int* slots;      // ROUTED: see slot_of
  int tokens, outputs;
  int columns;  // of x, a multiple of 8
  int share;    // tiles along a row for each block of a cluster
  int top_k, expert_count;  // ROUTED
  int routing_is_old;       // ROUTED: it was complete before the previous kernel started
  int code_stride, group_stride;  // ROUTED: bytes from one slot to the next
};
