// What decoding.py gives to quantdock_decoding, and how its blocks share a batch out.
#pragma once
#include "ptx/warp.cuh"

constexpr int TILE = 16;  // cached tokens

struct Arguments {
  const uint4 *queries, *keys, *values;  // [tokens, heads, SIZE]
  uint4* output;
  uint4* pages;  // [pages, heads, page_tokens, a key and a value]
  const long long* slots;
  const int *starts, *lengths, *table;
  const u16* sinks;
  float* partials;  // a Partial for each row of each block
  u32* arrivals;    // [32 tokens, heads]: zero between launches
  int query_stride, key_stride, value_stride, output_stride;  // as the next three, in uint4
  int page_stride, head_stride, row_stride;
  int page_tokens, table_stride, written, requests, group;
  int shares;  // the batch's tiles are cut into about so many runs
  int window;
  float scale, soft_cap;

  INLINE uint4* row(int page, int offset) const {
    return pages + u64(page) * page_stride + u64(blockIdx.x) * head_stride + offset * row_stride;
  }

  // 16 bytes of a new token's row.
  template <int SIZE>
  INLINE const uint4* fresh(int token, int chunk) const {
    const int place = blockIdx.x * (SIZE / 8) + chunk % (SIZE / 8);
    return (chunk < SIZE / 8 ? keys + token * key_stride : values + token * value_stride) + place;
  }
};

// Some tokens of one request, and a run of the tiles that they see. The grid is heads x items.
struct Item {
  int request, token, tokens, position;  // of the first token
  int first_tile, tiles;
  int part, parts = 0;  // the items of these tokens are neighbours. An idle block has none

  // A lane first stands for a request, and then for a token.
  INLINE Item(const Arguments& args, int rows, int warps) {
    const int lane = threadIdx.x % 32, listed = min(lane, args.requests - 1);
    const int starts = __ldcg(args.starts + listed), stops = __ldcg(args.starts + listed + 1);
    const int lengths = __ldcg(args.lengths + listed);
    int own = 0;
    for (int r = 0; r < args.requests; ++r) own += from(r, stops) <= lane;
    const int at_once = rows / args.group, left = from(own, stops) - lane;
    const bool leads = (lane - from(own, starts)) % at_once == 0 && own < args.requests;
    const int count = min(at_once, left), place = from(own, lengths) - left;
    const int begin = max(0, place + 1 - args.window) / TILE;
    const int seen = leads ? max(0, (place + count + TILE - 1) / TILE - begin) : 0;

    const int total = __reduce_add_sync(ALL_LANES, seen);
    const int share = max(warps, (total + args.shares - 1) / args.shares);
    const bool is_short = 2 * seen <= 5 * warps;  // merging parts would cost more than it saves
    const int runs = !leads ? 0 : is_short ? 1 : (seen + share - 1) / share;
    int so_far = runs;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, so_far, distance);
      if (lane >= distance) so_far += before;
    }
    token = __ffs(__ballot_sync(ALL_LANES, so_far > blockIdx.y)) - 1;
    if (token < 0) return;
    request = from(token, own), tokens = from(token, count), position = from(token, place);
    parts = from(token, runs), part = blockIdx.y - from(token, so_far - runs);
    const int all = from(token, seen), skipped = all * part / parts;
    first_tile = from(token, begin) + skipped, tiles = all * (part + 1) / parts - skipped;
  }

  static INLINE int from(int lane, int value) { return __shfl_sync(ALL_LANES, value, lane); }
};
