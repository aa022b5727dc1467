// Attention straight from packed pages, for any mix of decoding, verifying and prompts.
// A block's warps take turns at its tiles, each through a ring of its own in shared memory, and
// meet only at the end of an item. finish.cu merges the blocks' results.
#include "attention/mapper.cuh"
#include "attention/running.cuh"
#include "attention/schedule.cuh"
#include "ptx/barriers.cuh"

constexpr int WARM_TILES = 4;  // that each warp fetches into L2 while prepare.cu runs

// A warp's tiles on their way into shared memory.
template <int BITS, int WIDTH, int STAGES, int WARPS>
struct Ring {
  static constexpr int BYTES = Row<BITS, WIDTH>::TILE_BYTES;
  u8* memory;
  int request, head, first, count;  // its tiles are first, first + WARPS, and so on
  int fetched = 0, stage = 0;
  u64 sources = 0;  // each lane looks up one of the next 32

  INLINE void look_up(const Arguments& args) {
    const int own = fetched + threadIdx.x % 32;
    if (own < count) sources = u64(tile_of<BITS, WIDTH>(args, request, head, first + own * WARPS));
  }

  INLINE void warm_l2() const {
    for (int i = 0; i < min(count, WARM_TILES); ++i) {
      const u8* source = (const u8*)__shfl_sync(ALL_LANES, sources, i);
      for (int at = threadIdx.x % 32 * 128; at < BYTES; at += 32 * 128) prefetch_to_l2(source + at);
    }
  }

  INLINE void fetch() {
    const int lane = threadIdx.x % 32;
    if (fetched < count) {
      const u8* source = (const u8*)__shfl_sync(ALL_LANES, sources, fetched % 32) + 16 * lane;
      UNROLL for (int at = 0; at < BYTES; at += 512)
        start_copy(memory + stage * BYTES + 16 * lane + at, source + at, at + 16 * lane < BYTES);
    }
    commit_copies();
    ++fetched;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

  // Waits for the oldest tile, and refills the stage that was read last.
  INLINE const u8* next(const Arguments& args) {
    await_copies<STAGES - 2>();
    __syncwarp();
    if (fetched % 32 == 0) look_up(args);
    fetch();
    return memory + stage * BYTES;
  }
};

template <int BITS, int WIDTH, int ROWS, int GROUP, int STAGES, int WARPS>
struct Attention {
  using Work = Item<ROWS, GROUP>;
  using State = Running<ROWS, WIDTH>;
  using Scores = typename State::Scores;
  static constexpr int RING_BYTES = STAGES * Row<BITS, WIDTH>::TILE_BYTES;
  static constexpr int OUTCOME_BYTES = sizeof(Outcome<ROWS, WIDTH>);
  static constexpr int WARP_BYTES = RING_BYTES > OUTCOME_BYTES ? RING_BYTES : OUTCOME_BYTES;

  static INLINE int position_in(int start, int s) {
    return start + token_in(threadIdx.x % 32 / 4 + 8 * s);
  }

  static INLINE void cap(const Arguments& args, Scores& scores) {
    if (!args.soft_cap) return;
    const float most = args.soft_cap * LOG2_E, stretch = 2 * reciprocal(args.soft_cap);
    UNROLL for (int i = 0; i < ROWS / 2; ++i) {
      float& score = scores[i / 4][i % 4];
      score = most - 2 * most * reciprocal(power_of_two(score * stretch) + 1);
    }
  }

  // The soft cap and ALiBi.
  static INLINE void shape(const Arguments& args, const Work& item, int start, Scores& scores) {
    cap(args, scores);
    if (args.slopes) {
      UNROLL for (int i = 0; i < ROWS / 2; ++i) {
        const int row = State::row(i / 4, i % 2);
        const int distance = position_in(start, i % 4 / 2) - item.position(row);
        scores[i / 4][i % 4] -= args.slopes[item.query_head(row)] * LOG2_E * fabsf(distance);
      }
    }
  }

  // A query reads each position once: from its copy if that is recent and still there.
  // `has_copy` is about the token that has the lane's number.
  static INLINE void mask(const Arguments& args, const Work& item, int start, bool has_copy,
                          bool are_copies, Scores& scores, float (&value_scales)[2]) {
    const u32 copied = __ballot_sync(ALL_LANES, has_copy);
    UNROLL for (int i = 0; i < ROWS / 4; ++i) {
      const Sight sight = item.sight(args, State::row(i / 2, i % 2));
      UNROLL for (int s = 0; s < 2; ++s) {
        const int position = position_in(start, s);
        const bool from_copy =
            copied >> position_in(0, s) & 1 && u32(sight.position - position) < u32(args.recent);
        if (position < sight.low || position >= sight.high || from_copy != are_copies)
          scores[i / 2][2 * s + i % 2] = minus_infinity();
      }
    }
    UNROLL for (int s = 0; s < 2; ++s) value_scales[s] = fminf(value_scales[s], 65504);
  }

  static INLINE bool is_fresh(const Arguments& args, const Work& item, int position) {
    return args.fresh && position >= item.request.context();
  }

  // The trailer of the row at a lane's place in a tile of copies, if an earlier step wrote it.
  static INLINE const uint2* old_trailer(const Arguments& args, const Work& item, int start) {
    const int position = start + threadIdx.x % TILE;
    if (position < 0 || position >= item.request.length || is_fresh(args, item, position))
      return nullptr;
    const u8* row = row_of<BITS, WIDTH>(args, item.index, item.head, position);
    return (const uint2*)(row + Row<BITS, WIDTH>::TRAILER);
  }

  static INLINE uint2 read(const uint2* trailer) { return trailer ? *trailer : make_uint2(0, 0); }

  static INLINE void absorb_copies(const Arguments& args, const Work& item, int start,
                                   uint2 trailer, State& state) {
    const int position = start + threadIdx.x % TILE;
    const bool fresh = is_fresh(args, item, position) && position < item.request.length;
    const int token = item.request.first_token + position - item.request.context();
    const u8* copy = fresh ? fresh_row<WIDTH>(args, token, item.head)
                           : copy_for<WIDTH>(args, item.head, trailer.y);
    const uint2 tag = fresh ? trailer : tag_of<WIDTH>(copy);
    state.template absorb<8>(
        [&](int token) { return (const u8*)__shfl_sync(ALL_LANES, u64(copy), token); },
        [&](Scores& scores, float (&value_scales)[2]) {
          shape(args, item, start, scores);
          mask(args, item, start, fresh | tags(tag, trailer), true, scores, value_scales);
        });
  }

  // A tile that some query sees only in part, or partly through copies.
  static INLINE void absorb_edge(const Arguments& args, const Work& item, int start, const u8* tile,
                                 State& state) {
    using R = Row<BITS, WIDTH>;
    const uint2 trailer = *(const uint2*)(tile + threadIdx.x % TILE * R::BYTES + R::TRAILER);
    const uint2 tag = tag_of<WIDTH>(copy_for<WIDTH>(args, item.head, trailer.y));
    state.template absorb<BITS>(
        [&](int token) { return tile + token * R::BYTES; },
        [&](Scores& scores, float (&value_scales)[2]) {
          const bool has_copy =
              is_fresh(args, item, start + threadIdx.x % TILE) | tags(tag, trailer);
          shape(args, item, start, scores);
          mask(args, item, start, has_copy, false, scores, value_scales);
        });
  }

  static INLINE const float* value_anchor(const Arguments& args, const Work& item) {
    return ((const Offsets<WIDTH>*)args.offsets)[item.head].anchors[VALUES];
  }

  // The item's units from `first` up to `stop`.
  static INLINE void run(const Arguments& args, const Work& item, int first, int stop,
                         bool is_early) {
    const int warp = threadIdx.x / 32, copy_tiles = item.request.copy_tiles(args);
    u8* memory = opaque_shared(dynamic_shared() + warp * WARP_BYTES);
    const int oldest_copy = item.position(0) - args.recent + 1;
    const Sight last = item.sight(args, ROWS - 1);
    const int low = item.sight(args, 0).low;
    const int unit_of_tile_0 = ITEM_OVERHEAD + copy_tiles - low / TILE;
    const int end_tile = min(stop - unit_of_tile_0, tiles_for(max(0, last.high)));
    // The warps that have no tile of copies take the first of the pages' tiles.
    const int first_tile = max(first - unit_of_tile_0, low / TILE) + WARPS - 1 - warp;
    const int tiles = max(0, (end_tile - first_tile + WARPS - 1) / WARPS);
    int copies = oldest_copy + (max(first - ITEM_OVERHEAD, 0) + warp) * TILE;
    const int copies_end = oldest_copy + min(stop - ITEM_OVERHEAD, copy_tiles) * TILE;

    Ring<BITS, WIDTH, STAGES, WARPS> ring = {memory, item.index, item.head, first_tile, tiles};
    ring.look_up(args);
    const uint2* trailer_at = copies < copies_end ? old_trailer(args, item, copies) : nullptr;
    if (is_early) {
      // Any page may still be being written: a prefix can be shared in the step that computes it.
      ring.warm_l2();
      prefetch(value_anchor(args, item) + threadIdx.x * 8 % WIDTH);
      if (trailer_at) {
        const u8* copy = copy_for<WIDTH>(args, item.head, peek(&trailer_at->y));
        for (int at = threadIdx.x % 32 / TILE * 64; at < Row<8, WIDTH>::BYTES; at += 128)
          prefetch_to_l2(copy + at);
      }
      await_previous_kernel();
    }
    uint2 trailer = read(trailer_at);
    UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) ring.fetch();
    State state(args, [&](int row) { return item.query(args, row); });
    while (copies < copies_end) {
      absorb_copies(args, item, copies, trailer, state);
      if ((copies += WARPS * TILE) < copies_end) trailer = read(old_trailer(args, item, copies));
    }
    state.template shift_for<BITS>();

    const int end = end_tile * TILE, plain_end = args.slopes ? 0 : min(end, oldest_copy - TILE + 1);
    for (int start = first_tile * TILE; start < end; start += WARPS * TILE) {
      for (; start >= last.low && start < plain_end; start += WARPS * TILE) {
        const u8* tile = ring.next(args);
        state.template absorb<BITS>(
            [&](int token) { return tile + token * Row<BITS, WIDTH>::BYTES; },
            [&](Scores& scores, float (&)[2]) { cap(args, scores); });
      }
      if (start < end) absorb_edge(args, item, start, ring.next(args), state);
    }
    __syncwarp();
    state.template leave<BITS>(*(Outcome<ROWS, WIDTH>*)memory);
  }

  static INLINE void merge_warps(const Arguments& args, const Work& item, int slot) {
    constexpr int LANES = WIDTH / 8;
    const int column = threadIdx.x % LANES * 8;
    const auto outcome = [](int warp) -> const Outcome<ROWS, WIDTH>& {
      return *(const Outcome<ROWS, WIDTH>*)(dynamic_shared() + warp * WARP_BYTES);
    };
    Octet anchor;
    read_floats(anchor, value_anchor(args, item) + column);
    __syncthreads();
    for (int row = threadIdx.x / LANES; row < item.rows; row += WARPS * 32 / LANES) {
      float peak = NOTHING, total = 0, anchored = 0;
      UNROLL for (int warp = 0; warp < WARPS; ++warp) peak = fmaxf(peak, outcome(warp).peaks[row]);
      Octet sums = {}, own;
      UNROLL for (int warp = 0; warp < WARPS; ++warp) {
        const float weight = power_of_two(outcome(warp).peaks[row] - peak);
        total += weight * outcome(warp).totals[row];
        anchored += weight * outcome(warp).anchored[row];
        read_floats(own, &outcome(warp).sums[row][column]);
        UNROLL for (int j = 0; j < 8; ++j) sums[j] += weight * own[j];
      }
      const float share = total ? reciprocal(total) : 0;
      UNROLL for (int j = 0; j < 8; ++j) sums[j] = (sums[j] + anchored * anchor[j]) * share;
      const long long index = (long long)slot * ROWS + row;
      *(uint4*)(args.partials + index * WIDTH + column) = make_pairs<F16>(sums);
      if (column == 0) args.log_totals[index] = peak + __log2f(total);
    }
    __syncthreads();
  }
};

template <int BITS, int WIDTH, int ROWS, int GROUP, int STAGES, int WARPS, int BLOCKS>
__global__ void __launch_bounds__(WARPS * 32, BLOCKS)
    quantdock_attention_attend(const Arguments args) {
  using Kernel = Attention<BITS, WIDTH, ROWS, GROUP, STAGES, WARPS>;
  admit_next_kernel();
  Share<ROWS, GROUP> share(args, max(WARPS, 4));
  for (bool is_early = true; share.left;) {
    const Request<ROWS, GROUP> request(args, share.request);
    if (share.item >= request.items(args)) {
      ++share.request, share.item = 0;
      continue;
    }
    const Item<ROWS, GROUP> item(args, request, share.request, share.item);
    const int units = request.item_units(args), taken = min(share.left, units - share.unit);
    Kernel::run(args, item, share.unit, share.unit + taken, is_early);
    is_early = false;
    if (share.unit == 0 && threadIdx.x < item.rows) {
      const int blocks = 1 + (units - taken + share.size - 1) / share.size;
      args.parts[item.query(args, threadIdx.x)] = {share.slot * ROWS + int(threadIdx.x), blocks};
    }
    Kernel::merge_warps(args, item, share.slot);
    share.left -= taken, share.unit = 0, ++share.item, ++share.slot;
  }
  await_previous_kernel();  // or an empty launch would let the next kernel overtake that one
}
