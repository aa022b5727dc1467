// Store up to 32 new tokens in a 16-bit cache, and attend for them, in one launch.
//
// The cache and the batch's description are older than the previous kernel, so the first tiles load
// while that still runs. Rows that this launch stores are read from the new keys and values, by
// whichever request sees them. The last of a token's blocks merges their results, in a fixed order.
#include "decoding/running.cuh"
#include "ptx/barriers.cuh"

// A warp's ring of tiles. It takes every WARPS-th of its item's.
template <int SIZE, int PITCH, int WARPS, int STAGES>
struct Ring {
  static constexpr int CHUNKS = SIZE / 4, TILE_BYTES = TILE * PITCH, BYTES = STAGES * TILE_BYTES;

  const Arguments& args;
  const Item& item;
  u8* tiles;
  int warp, lane, turns;
  int new_slot;      // of the token with this lane's number
  int page, offset;  // of the turn with this lane's number, among 32

  INLINE int position(int turn) const { return (item.first_tile + warp + turn * WARPS) * TILE; }
  INLINE u8* tile(int turn) const { return tiles + u32(turn) % STAGES * TILE_BYTES; }

  INLINE u32 rows(int turn) const {
    return min(TILE, item.position + item.tokens - position(turn));
  }

  INLINE u32 row_of_new_token(int turn) const {
    return new_slot - Item::from(turn, page * args.page_tokens + offset);
  }

  // Rows past the end become zeros, since their weight of zero would not hide a NaN.
  INLINE void copy_old(int turn) {
    if (turn % 32 == 0) {
      const int first = position(min(turn + lane, turns - 1));
      page = __ldcg(args.table + u64(item.request) * args.table_stride + first / args.page_tokens);
      offset = first % args.page_tokens;
    }
    const u32 count = rows(turn), own = row_of_new_token(turn);
    const u32 fresh = __reduce_or_sync(ALL_LANES, own < count ? 1 << own : 0);
    const uint4* source = args.row(Item::from(turn, page), Item::from(turn, offset));
    UNROLL for (int i = 0; i < TILE * CHUNKS; i += 32) {
      const u32 row = u32(i + lane) / CHUNKS, chunk = u32(i + lane) % CHUNKS;
      start_copy(tile(turn) + row * PITCH + 16 * chunk, source + row * args.row_stride + chunk,
                 !(fresh >> row & 1), row >= count);
    }
  }

  INLINE void copy_new(int turn) const {
    const u32 own = row_of_new_token(turn);
    for (u32 tokens = __ballot_sync(ALL_LANES, own < rows(turn)); tokens; tokens &= tokens - 1) {
      const int token = __ffs(tokens) - 1;
      u8* row = tile(turn) + Item::from(token, own) * PITCH;
      UNROLL for (int i = 0; i < CHUNKS; i += 32)
        start_copy(row + 16 * (i + lane), args.fresh<SIZE>(token, i + lane), i + lane < CHUNKS);
    }
  }
};

template <int SIZE>
INLINE void store_new(const Arguments& args, int token, int slot) {
  if (slot >= 0 && threadIdx.x < SIZE / 4)
    args.row(slot / args.page_tokens, slot % args.page_tokens)[threadIdx.x] =
        *args.fresh<SIZE>(token, threadIdx.x);
}

template <typename T, int SIZE, int ROWS, int WARPS, int STAGES>
__global__ void __launch_bounds__(32 * WARPS) quantdock_decoding(const Arguments args) {
  using R = Running<T, SIZE, ROWS>;
  using Tiles = Ring<SIZE, R::PITCH, WARPS, STAGES>;
  static_assert(ROWS * sizeof(Partial<SIZE>) <= Tiles::BYTES && SIZE / 4 <= 32 * WARPS);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int new_slot = lane < args.written ? __ldcg(args.slots + lane) : -1;
  const Item item(args, ROWS, WARPS);
  const int stored = gridDim.y - 1 - blockIdx.y;  // the last blocks are the likeliest to be idle
  const int stored_slot = stored < 32 ? Item::from(stored, new_slot) : -1;
  if (item.parts == 0) {
    if (stored_slot >= 0 || stored == 0) await_previous_kernel();  // one must, for the next kernel
    return store_new<SIZE>(args, stored, stored_slot);
  }

  const int turns = (item.tiles + WARPS - 1 - warp) / WARPS;
  Tiles ring = {args, item, dynamic_shared() + warp * Tiles::BYTES, warp, lane, turns, new_slot};
  R running(args, item);
  UNROLL_BY(1) for (int turn = 0; turn < min(STAGES, turns); ++turn) ring.copy_old(turn);
  await_previous_kernel();
  admit_next_kernel();  // no sooner, or its blocks would crowd where no idle one of ours is
  running.read_queries(args, item);
  UNROLL for (int turn = 0; turn < STAGES; ++turn) {
    if (turn < turns) ring.copy_new(turn);
    commit_copies();
  }
  store_new<SIZE>(args, stored, stored_slot);
  UNROLL_BY(1) for (int turn = 0; turn < turns; ++turn) {
    await_copies<STAGES - 1>(), __syncwarp();
    running.absorb(args, ring.tile(turn), ring.position(turn));
    __syncwarp();
    if (turn + STAGES < turns) ring.copy_old(turn + STAGES), ring.copy_new(turn + STAGES);
    commit_copies();
  }
  running.leave((Partial<SIZE>*)ring.tiles);
  __syncthreads();

  constexpr u32 QUADS = SIZE / 4;
  const u32 quads = item.tokens * args.group * QUADS;
  const auto head_of = [&](int row) { return blockIdx.x * args.group + row % args.group; };
  const auto write = [&](int row, int quad, const Merged& merged) {
    uint4* token = args.output + (item.token + row / args.group) * args.output_stride;
    const float4 sums = merged.sums;
    const float share = merged.total ? reciprocal(merged.total) : 0;
    ((uint2*)token)[head_of(row) * QUADS + quad] = {
        make_pair<T>(sums.x * share, sums.y * share), make_pair<T>(sums.z * share, sums.w * share)};
  };
  const auto left_by = [&](int part, int row) {
    const int block = blockIdx.x * gridDim.y + blockIdx.y - item.part + part;
    return (Partial<SIZE>*)args.partials + block * ROWS + row;
  };
  UNROLL_BY(1) for (u32 i = threadIdx.x; i < quads; i += 32 * WARPS) {
    const int row = i / QUADS, quad = i % QUADS;
    Merged merged = {{}, NOTHING, 0};
    if (args.sinks && item.part == 0)
      merged.peak = fmaxf(widen<T>(args.sinks[head_of(row)]) * LOG2_E, NOTHING), merged.total = 1;
    const auto of_warp = [&](int w) {
      return (const Partial<SIZE>*)(dynamic_shared() + w * Tiles::BYTES) + row;
    };
    merged.add<WARPS>(of_warp, WARPS, quad);
    if (item.parts == 1) write(row, quad, merged);
    else merged.leave(left_by(item.part, row), quad);
  }
  u32* const arrivals = args.arrivals + item.token * gridDim.x + blockIdx.x;
  if (item.parts == 1 || !arrives_last(arrivals, item.parts)) return;
  UNROLL_BY(1) for (u32 i = threadIdx.x; i < quads; i += 32 * WARPS) {
    const int row = i / QUADS, quad = i % QUADS;
    Merged merged = {{}, NOTHING, 0};
    merged.add<16>([&](int part) { return left_by(part, row); }, item.parts, quad);
    write(row, quad, merged);
  }
}
