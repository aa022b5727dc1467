// A team's ring of STAGES slots in shared memory, each for one tile's width of inputs and weights.
// Either every thread copies a share of each slot, or Hopper's copy engine (TMA) fills them.
#pragma once
#include "decoders/decoder.cuh"
#include "linear/arguments.cuh"
#include "mma/accumulate.cuh"
#include "ptx/barriers.cuh"

template <typename T, typename E, typename B, typename F>
struct Slots {
  static constexpr int TOKENS = B::TOKENS, TILES = B::TILES, WARPS = B::WARPS, TEAMS = B::TEAMS;
  static constexpr int STAGES = B::STAGES;
  static constexpr bool STREAMED = B::STREAMED, ROUTED = F::ROUTED;
  using D = Decoder<T, E>;
  using A = Accumulator<D, TOKENS, TILES, B::WGMMA>;
  using Arguments = ::Arguments<B::TMA>;

  static constexpr int TEAM_THREADS = 32 * WARPS, TEAM_TILES = WARPS * TILES;
  static constexpr int INPUT_BYTES = 2 * A::HALF_BYTES;
  static constexpr int GROUPS_AT = TEAM_TILES * D::CODE_BYTES;
  static constexpr int WEIGHT_BYTES = (GROUPS_AT + TEAM_TILES * D::GROUP_BYTES + 127) / 128 * 128;

  // At the end, partial sums take the ring's place.
  // The pitch avoids bank conflicts.
  static constexpr int ROWS = TEAM_TILES * TILE_ROWS, PITCH = ROWS + 4;
  static constexpr int RING_BYTES = STAGES * (INPUT_BYTES + WEIGHT_BYTES);
  static constexpr int SUM_BYTES = 4 * TOKENS * PITCH;
  static constexpr int BARRIERS_AT = TEAMS * (RING_BYTES > SUM_BYTES ? RING_BYTES : SUM_BYTES);

  // A dense layer has all of its gate's rows before those of `up`. A block takes as many of each.
  static constexpr bool GATE_APART = F::GATED && !ROUTED;
  static constexpr int TILE_RUN = GATE_APART ? TEAM_TILES / 2 : TEAM_TILES;
  static_assert(!GATE_APART || TEAM_TILES % 2 == 0);

  // A team's part of the product. A unit is one tile's width of columns.
  struct Work {
    int first_tile, last_tile;  // tiles past the last are not stored, whatever they hold
    int first_unit, units;      // it takes every TEAMS-th; `units` counts those of a whole row
    int first_token, tokens;
    int slot;  // ROUTED: see slot_of

    // Where the team's tile of this number lies.
    INLINE int tile(u32 own) const {
      if constexpr (!GATE_APART) return min(first_tile + int(own), last_tile);
      return min(first_tile + int(own % TILE_RUN), last_tile) + own / TILE_RUN * (last_tile + 1);
    }
  };

  static INLINE constexpr int slot_before(int slot) { return (slot + STAGES - 1) % STAGES; }

  u8* inputs;
  u8* weights;
  u32 warp, lane;

  INLINE Slots(u8* shared, int team, u32 warp, u32 lane)
      : inputs(shared + team * STAGES * INPUT_BYTES),
        weights(shared + STAGES * (TEAMS * INPUT_BYTES + team * WEIGHT_BYTES)),
        warp(warp),
        lane(lane) {}

  INLINE Stage stage(int slot) const {
    const u8* own = weights + slot * WEIGHT_BYTES;
    return {inputs + slot * INPUT_BYTES, own + warp * TILES * D::CODE_BYTES,
            own + GROUPS_AT + warp * TILES * D::GROUP_BYTES};
  }
};

template <typename S>  // the Slots
struct EngineRing : S {
  using D = typename S::D;
  using Arguments = typename S::Arguments;
  using Work = typename S::Work;
  using S::inputs, S::weights, S::warp;
  static constexpr int STAGES = S::STAGES, TEAMS = S::TEAMS, WARPS = S::WARPS;

  const Arguments& args;
  const Work work;
  u32 barriers;  // for each slot, one that says it is full and one that says it is free

  INLINE u32 full(int slot) const { return barriers + 16 * slot; }
  INLINE u32 free(int slot) const { return barriers + 16 * slot + 8; }

  INLINE EngineRing(u8* shared, int team, u32 warp, u32 lane, const Arguments& args, Work work)
      : S(shared, team, warp, lane), args(args), work(work) {
    barriers = shared_address(shared) + S::BARRIERS_AT + 16 * STAGES * team;
    if (warp == 0 && lane == 0) {
      prefetch_map(&args.code_map), prefetch_map(&args.group_map), prefetch_map(&args.x_map);
      UNROLL for (int slot = 0; slot < STAGES; ++slot)
        init_barrier(full(slot), 1), init_barrier(free(slot), WARPS);
      publish_barriers();
    }
    __syncthreads();
  }

  // The warps take turns to start the copies, so that none falls behind.
  INLINE bool starts(int turn) const { return u32(turn) % WARPS == warp && elect_one(); }

  INLINE void start_weights(int slot, int turn) const {
    const u32 target = shared_address(weights) + slot * S::WEIGHT_BYTES;
    const int unit = work.first_unit + turn * TEAMS;
    expect_bytes(full(slot), S::INPUT_BYTES + S::TEAM_TILES * (D::CODE_BYTES + D::GROUP_BYTES));
    start_tiles<D, S::STREAMED, S::GATE_APART>(target, S::GROUPS_AT, args, unit, work.first_tile,
                                               full(slot));
  }

  INLINE void start_inputs(int slot, int turn) const {
    const u32 target = shared_address(inputs) + slot * S::INPUT_BYTES;
    const int column = (work.first_unit + turn * TEAMS) * TILE_COLUMNS, row = work.first_token;
    UNROLL for (int half = 0; half < 2; ++half)
      start_box(target + half * S::A::HALF_BYTES, &args.x_map, column + 64 * half, row, full(slot));
  }

  INLINE void fill_weights(int slot) const { if (starts(slot)) start_weights(slot, slot); }
  INLINE void fill_inputs(int slot) const { if (starts(slot)) start_inputs(slot, slot); }
  INLINE void commit() const {}
  INLINE void meet() const {}
  INLINE void next_lap() const {}
  INLINE void await(int slot, int lap) const { await_barrier(full(slot), lap); }
  INLINE void release(int slot) const { if (elect_one()) arrive(free(slot)); }

  INLINE void refill_behind(int slot, int lap) const {
    const int target = S::slot_before(slot), turn = lap * STAGES + slot + STAGES - 1;
    if (u32(turn) % WARPS != warp) return;
    await_barrier(free(target), lap - (slot == 0));
    if (elect_one()) start_weights(target, turn), start_inputs(target, turn);
  }
};

template <typename S>  // the Slots
struct ThreadRing : S {
  using D = typename S::D;
  using Arguments = typename S::Arguments;
  using Work = typename S::Work;
  using S::lane, S::stage;
  static constexpr int STAGES = S::STAGES, TEAMS = S::TEAMS, TILES = S::TILES;

  static constexpr int PASS = S::TEAM_THREADS / 16, PASSES = (S::TOKENS + PASS - 1) / PASS;
  static constexpr int CHUNKS = D::GROUP_BYTES / 16, GROUP_PASSES = (TILES * CHUNKS + 31) / 32;

  // What this thread copies for the lap's first turn. `ahead` counts turns from there.
  const u8* codes[TILES];
  const u8* groups[GROUP_PASSES + D::UNGROUPED];
  const u16* x[PASSES];
  int columns_left;
  int team, first_token, tokens;

  INLINE ThreadRing(u8* shared, int team, u32 warp, u32 lane, const Arguments& args, Work work)
      : S(shared, team, warp, lane), team(team),
        first_token(2 * warp + lane / 16), tokens(work.tokens) {
    const auto place = [&](int t) {
      return u64(u32(work.tile(warp * TILES + t) * work.units + work.first_unit));
    };
    const u64 slot = S::ROUTED ? u32(work.slot) : 0;
    const u8* const own_codes = args.codes + slot * u32(args.code_stride);
    const u8* const own_groups = args.groups + slot * u32(args.group_stride);
    UNROLL for (int t = 0; t < TILES; ++t)
      codes[t] = opaque(own_codes + place(t) * D::CODE_BYTES + lane * 16);
    UNROLL for (int p = 0; p < GROUP_PASSES; ++p) {
      const u32 chunk = 32 * p + lane;
      constexpr u32 EACH = CHUNKS + D::UNGROUPED;
      groups[p] = opaque(own_groups + place(chunk / EACH) * D::GROUP_BYTES + chunk % EACH * 16);
    }
    const int column = work.first_unit * TILE_COLUMNS + lane % 16 * 8;
    columns_left = args.columns - column;
    UNROLL for (int p = 0; p < PASSES; ++p) {
      u32 row = work.first_token + min(p * PASS + first_token, tokens - 1);
      if (S::ROUTED) row = source_row(row, args.order, args.top_k);
      x[p] = opaque(args.x + u64(row) * u32(args.columns) + column);
    }
  }

  INLINE void copy_weights(int slot, int ahead) const {
    const Stage target = stage(slot);
    UNROLL for (int t = 0; t < TILES; ++t)
      UNROLL for (int at = 0; at < D::CODE_BYTES; at += 512)
        start_copy(target.codes + t * D::CODE_BYTES + at + lane * 16,
                   codes[t] + ahead * TEAMS * D::CODE_BYTES + at,
                   at + 512 <= D::CODE_BYTES || at + lane * 16 < D::CODE_BYTES);
    UNROLL for (int p = 0; p < GROUP_PASSES; ++p)
      start_copy(target.groups + (32 * p + lane) * 16, groups[p] + ahead * TEAMS * D::GROUP_BYTES,
                 32 * p + lane < TILES * CHUNKS);
  }

  // The rows of absent tokens keep whatever they hold: it reaches only sums that are not stored.
  INLINE void copy_inputs(int slot, int ahead) const {
    const int skipped = ahead * TEAMS * TILE_COLUMNS;
    UNROLL for (int p = 0; p < PASSES; ++p) {
      const int token = p * PASS + first_token;
      const u8* target = stage(slot).inputs + S::A::input_offset(token, lane % 16);
      start_copy(target, x[p] + skipped, token < tokens, columns_left <= skipped);
    }
  }

  INLINE void next_lap() {
    UNROLL for (int t = 0; t < TILES; ++t) codes[t] += STAGES * TEAMS * D::CODE_BYTES;
    UNROLL for (int p = 0; p < GROUP_PASSES; ++p) groups[p] += STAGES * TEAMS * D::GROUP_BYTES;
    UNROLL for (int p = 0; p < PASSES; ++p) x[p] += STAGES * TEAMS * TILE_COLUMNS;
    columns_left -= STAGES * TEAMS * TILE_COLUMNS;
  }

  INLINE void fill_weights(int slot) const { copy_weights(slot, slot); }
  INLINE void fill_inputs(int slot) const { copy_inputs(slot, slot); }
  INLINE void commit() const { commit_copies(); }

  INLINE void meet() const {
    if constexpr (S::WARPS == 1) __syncwarp();
    else if constexpr (TEAMS == 1) __syncthreads();
    else meet_warps<S::TEAM_THREADS>(team + 1);
  }

  // Meeting also says that the whole team is done with the slot before this one.
  INLINE void await(int, int) const { await_copies<STAGES - 2>(), meet(); }

  INLINE void release(int) const {}
  INLINE void refill_behind(int slot, int) const {
    const int target = S::slot_before(slot), ahead = slot + STAGES - 1;
    copy_weights(target, ahead), copy_inputs(target, ahead);
  }
};
