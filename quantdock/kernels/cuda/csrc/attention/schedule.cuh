// Who attends to what. An item is ROWS queries of one request that read the same cached head.
// The items' tiles lie end to end, and every block takes an equal share of them, so a long request
// among short ones delays nobody. It is worked out on the device: a CUDA graph knows no lengths.
#pragma once
#include "attention/rows.cuh"

constexpr int ITEM_OVERHEAD = 8;  // starting an item and ending it take as long as so many tiles

INLINE int tiles_for(int tokens) { return (tokens + TILE - 1) / TILE; }

template <int ROWS, int GROUP>
struct Request {
  int first_token, tokens, length;

  INLINE Request(const Arguments& args, int index) : first_token(0), tokens(0), length(0) {
    if (index >= args.read_requests) return;
    first_token = args.starts[index];
    tokens = max(0, min(args.starts[index + 1], args.read_tokens) - first_token);
    length = max(0, min(args.lengths[index], args.table_width * args.block_tiles * TILE));
  }

  INLINE int context() const { return length - tokens; }
  INLINE int items(const Arguments& args) const {
    return (tokens * GROUP + ROWS - 1) / ROWS * args.heads;
  }

  // The most tokens whose queries one item holds.
  INLINE int item_tokens() const {
    return min(tokens, ROWS % GROUP ? (ROWS + GROUP - 2) / GROUP + 1 : ROWS / GROUP);
  }

  INLINE int copy_tiles(const Arguments& args) const {
    return tiles_for(args.recent + item_tokens() - 1);
  }

  // What every item is allowed: the overhead, then tiles of copies, then tiles of the pages.
  INLINE int item_units(const Arguments& args) const {
    int tiles = tiles_for(length);
    if (args.window && args.causal && !args.ends)
      tiles = min(tiles, tiles_for(args.window + item_tokens() - 1) + 1);
    return ITEM_OVERHEAD + copy_tiles(args) + tiles;
  }

  INLINE long long units(const Arguments& args) const {
    return (long long)items(args) * item_units(args);
  }
};

template <typename T>
INLINE T sum_up_to_lane(T value) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const T lower = __shfl_up_sync(ALL_LANES, value, step);
    if (threadIdx.x % 32 >= step) value += lower;
  }
  return value;
}

// This block's share, and the place in it.
template <int ROWS, int GROUP>
struct Share {
  int size, left = 0;  // in units
  int request = 0, item = 0, unit = 0;
  int slot = blockIdx.x;  // for the partial result: no other block and item have the same sum

  INLINE Share(const Arguments& args, int least) {
    const int lane = threadIdx.x % 32;
    long long total = 0;
    for (int index = lane; index < args.read_requests; index += 32)
      total += Request<ROWS, GROUP>(args, index).units(args);
    total = __shfl_sync(ALL_LANES, sum_up_to_lane(total), 31);
    size = max(least, int((total + gridDim.x - 1) / gridDim.x));
    long long ahead = (long long)blockIdx.x * size;
    if (ahead >= total) return;
    left = total - ahead < size ? total - ahead : size;
    for (int passed = 32; passed == 32; request += passed) {
      const Request<ROWS, GROUP> own(args, request + lane);
      const long long units = sum_up_to_lane(own.units(args));
      const int items = sum_up_to_lane(own.items(args));
      passed = __popc(__ballot_sync(ALL_LANES, units <= ahead));
      if (passed == 0) break;
      ahead -= __shfl_sync(ALL_LANES, units, passed - 1);
      slot += __shfl_sync(ALL_LANES, items, passed - 1);
    }
    const int item_units = Request<ROWS, GROUP>(args, request).item_units(args);
    item = ahead / item_units;
    unit = ahead - (long long)item * item_units;
    slot += item;
  }
};

// The positions from `low` up to `high`, for the query at `position`.
struct Sight {
  int position, low, high;
};

template <int ROWS, int GROUP>
struct Item {
  Request<ROWS, GROUP> request;
  int index, head, first_row, rows;  // `index` is the request's

  INLINE Item(const Arguments& args, Request<ROWS, GROUP> request, int index, int item)
      : request(request), index(index), head(item % args.heads),
        first_row(item / args.heads * ROWS) {
    rows = min(ROWS, request.tokens * GROUP - first_row);
  }

  // Spare rows repeat the last.
  INLINE int token(int row) const { return (first_row + min(row, rows - 1)) / GROUP; }
  INLINE int query_head(int row) const {
    return head * GROUP + (first_row + min(row, rows - 1)) % GROUP;
  }
  INLINE int position(int row) const { return request.context() + token(row); }

  INLINE long long query(const Arguments& args, int row) const {
    return (long long)(request.first_token + token(row)) * args.heads * GROUP + query_head(row);
  }

  INLINE Sight sight(const Arguments& args, int row) const {
    const int at = position(row), reach = args.window ? args.window : 1 << 30;
    int high = at + (args.causal ? 1 : reach);
    if (args.ends) high = max(high, args.ends[request.first_token + token(row)]);
    return {at, max(0, at - reach + 1), min(request.length, high)};
  }
};
