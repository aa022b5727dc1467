// y = x @ decode(codes).T + bias, and any activation, for large batches on Hopper: a dense layer's
// in 16 or 8 bits, or that of all experts in 8.
//
// The grid has a block for each multiprocessor. An item is a batch of TOKENS tokens times the ROWS
// rows of each of a cluster's two blocks, which fetch half of the inputs each, because L2 could not
// feed them apart. Two warpgroups multiply, one thread fetches weights and another inputs. The ring
// never drains between items.
#include "eight_bit/accumulate.cuh"
#include "parts/activation.cuh"
#include "parts/butterfly.cuh"
#include "parts/cursor.cuh"
#include "large/handover.cuh"
#include "large/pieces.cuh"
#include "parts/routing.cuh"
#include "ptx/tma.cuh"

constexpr int WARPS = 8, ROWS = WARPS * TILE_ROWS;

// Outputs pass through shared memory, `staged` tokens at a time.
template <int tokens, int stages, int staged, int rounding>
struct PersistentBlock {
  static constexpr int TOKENS = tokens, STAGES = stages, STAGED = staged, ROUNDING = rounding;
};

struct Arguments {
  TensorMap x_map, code_map, group_map;
  const Constants* constants;
  const float* divisors;     // ROW_FACTORS, and EXL3's scales
  const float* multipliers;  // if rounded: take each row to int8
  const float* steps;        // if rounded: of each token's integers
  const u16* bias;
  u16* y;
  const Batch* batches;  // ROUTED: x has the sorted rows
  const int* slots;      // ROUTED: see slot_of
  uint4* handed;         // see Handover
  u64 signal;
  int tokens, outputs;  // a multiple of 8, or with a gate of 16 (ROUTED) or 32
  Sharing sharing;      // ROUTED: no item is split, and the batches tell how many there are
};

template <typename T, typename E, typename B, typename F>
struct Persistent {
  static constexpr int TOKENS = B::TOKENS, STAGES = B::STAGES, STAGED = B::STAGED;
  static constexpr bool GATED = F::GATED, ROUTED = F::ROUTED, IS_ROUNDED = B::ROUNDING != UNROUNDED;
  static constexpr bool MIXES_OUTPUTS = E::EXL3 && !ROUTED;
  using A = Either<IS_ROUNDED, IntegerAccumulator<E, B::ROUNDING == MIXED>,
                   Accumulator<Decoder<T, E>, TOKENS, 1, true>>;
  using Cursor = ::Cursor<STAGES>;
  using Totals = float[TOKENS / 2];  // a lane's: for each octet of tokens, two of each of two rows

  static constexpr int HALVES = IS_ROUNDED ? 1 : 2, HALF_BYTES = 128 * TOKENS;  // of the inputs
  static constexpr int INPUT_BYTES = HALVES * HALF_BYTES, GROUPS_AT = WARPS * E::CODE_BYTES;
  static constexpr int WEIGHT_BYTES = GROUPS_AT + WARPS * E::GROUP_BYTES;
  static constexpr int WEIGHTS_AT = STAGES * INPUT_BYTES;
  static constexpr int OUTPUTS_AT = WEIGHTS_AT + STAGES * WEIGHT_BYTES;
  static constexpr int BARRIERS_AT = OUTPUTS_AT + STAGED * 2 * ROWS;

  // A dense layer has all of its gate's rows before those of `up`. A block takes as many of each.
  static constexpr bool GATE_APART = GATED && !ROUTED;
  static constexpr int TILE_RUN = GATE_APART ? WARPS / 2 : WARPS;

  // Within its expert.
  static INLINE int first_row(const Arguments& args, int tile, u32 warp) {
    const int tiles = tiles_down(args.outputs) >> GATE_APART;
    return (min(tile + int(warp % TILE_RUN), tiles - 1) + warp / TILE_RUN * tiles) * TILE_ROWS;
  }

  static INLINE u64 rows_before(const Arguments& args, Batch batch) {
    return u64(batch.expert) * tiles_down(args.outputs) * TILE_ROWS;
  }

  // Calls body(piece, batch, first tile). Clusters that run together take the same 2,048 tokens,
  // which then stay in L2.
  template <typename Body>
  static INLINE void for_each_piece(const Arguments& args, Body body) {
    constexpr u32 BAND = (2048 + TOKENS - 1) / TOKENS;
    const u32 down = ROUTED ? args.batches->total : u32(args.tokens + TOKENS - 1) / TOKENS;
    const u32 across = u32(args.outputs + 2 * ROWS - 1) / (2 * ROWS);
    Pieces pieces(args.sharing, blockIdx.x / 2, gridDim.x / 2);
    UNROLL_BY(1) for (Piece piece; pieces.next(piece, down * across);) {
      const u32 first = piece.item / (BAND * across) * BAND, place = piece.item % (BAND * across);
      const u32 band = min(BAND, down - first), index = first + place % band;
      Batch batch = {0, int(index) * TOKENS, min(args.tokens - int(index) * TOKENS, TOKENS)};
      if constexpr (ROUTED) batch = args.batches[index];
      body(piece, batch, (place / band * 2 + blockIdx.x % 2) * TILE_RUN);
    }
  }

  template <typename Start>
  static INLINE void fetch(const Arguments& args, Cursor cursor, int bytes, Start start) {
    for_each_piece(args, [&](Piece piece, Batch batch, int tile) {
      if constexpr (ROUTED) batch.expert = slot_of(batch.expert, args.slots);
      UNROLL_BY(1) for (int unit = piece.first; unit < piece.stop; ++unit, cursor.advance()) {
        await_barrier(cursor.free(), cursor.lap ^ 1);
        expect_bytes(cursor.full(), bytes);
        start(cursor.slot, cursor.full(), unit, batch, tile);
      }
    });
  }

  static INLINE void fetch_weights(const Arguments& args, u32 shared, Cursor cursor) {
    fetch(args, cursor, WEIGHT_BYTES, [&](u32 slot, u32 full, int unit, Batch batch, int tile) {
      const u32 target = shared + WEIGHTS_AT + slot * WEIGHT_BYTES;
      start_tiles<E, false, GATE_APART || ROUTED>(target, GROUPS_AT, args, unit, tile, full,
                                                  batch.expert);
    });
  }

  static INLINE void fetch_inputs(const Arguments& args, u32 shared, Cursor cursor) {
    const u32 own = blockIdx.x % 2 * (TOKENS / 2);
    await_previous_kernel();
    fetch(args, cursor, INPUT_BYTES, [&](u32 slot, u32 full, int unit, Batch batch, int) {
      UNROLL for (int half = 0; half < HALVES; ++half)
        start_box_for_pair(shared + slot * INPUT_BYTES + half * HALF_BYTES + 128 * own, &args.x_map,
                           64 * (HALVES * unit + half), batch.first + own, full);
    });
  }

  // What each piece reads before it can start. Waiting for the previous kernel empties L1.
  static INLINE void prefetch_rows(const Arguments& args, u32 warp) {
    UNROLL_BY(1) for (int pass = ROUTED; pass < 2; ++pass) {
      if (pass) await_previous_kernel();
      for_each_piece(args, [&](Piece, Batch batch, int tile) {
        const u64 row = rows_before(args, batch) + first_row(args, tile, warp);
        prefetch(args.constants + batch.expert);
        if constexpr (IS_ROUNDED) prefetch(args.multipliers + row);
        if constexpr (E::ROW_FACTORS) prefetch(args.divisors + row);
      });
    }
  }

  // What takes a lane's totals to outputs.
  struct Factors {
    float gains[2], bias[2] = {};
    float steps[(TOKENS + 31) / 32];  // spread over the lanes

    // Of two tokens in one row.
    INLINE u32 outputs(const Totals& totals, int octet, int row, u32 lane) const {
      float y[2];
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        y[odd] = totals[4 * octet + 2 * row + odd];
        if constexpr (IS_ROUNDED)
          y[odd] *= __shfl_sync(~0u, steps[octet / 4], octet % 4 * 8 + lane % 4 * 2 + odd);
        y[odd] = y[odd] * gains[row] + bias[row];
        if constexpr (!GATED) y[odd] = F::apply(y[odd]);
      }
      return make_pair<T>(y[0], y[1]);
    }
  };

  // A token's ROWS outputs, in chunks of eight that are swizzled by its number.
  static INLINE u8* staged(u8* shared, u32 token, u32 chunk) {
    return shared + OUTPUTS_AT + token * 2 * ROWS + (chunk ^ token % 8) * 16;
  }

  // Eight staged outputs. With a gate they are activated, and EXL3's are mixed with the other rows.
  static INLINE uint4 finished(const Arguments& args, u8* shared, u32 token, u32 chunk, int column,
                               float output_gain) {
    const uint4 own = *(const uint4*)staged(shared, token, chunk);
    if constexpr (!GATED && !MIXES_OUTPUTS) return own;
    float v[8], up[8];
    widen_pairs<T>(v, own);
    if constexpr (GATED) {
      widen_pairs<T>(up, *(const uint4*)staged(shared, token, chunk + WARPS));
      UNROLL for (int i = 0; i < 8; ++i) v[i] = F::apply(v[i], up[i]);
    } else {
      butterfly<ROWS, 32 * WARPS>(v);
      UNROLL for (int i = 0; i < 8; ++i) {
        const int output = min(column, args.outputs - 8) + i;
        v[i] = v[i] * output_gain * __ldg(args.divisors + output) +
               (args.bias ? widen<T>(__ldg(args.bias + output)) : 0);
      }
    }
    return make_pairs<T>(v);
  }

  static INLINE void write_outputs(const Arguments& args, const Totals& totals,
                                   const Factors& factors, float output_gain, Batch batch, int tile,
                                   u8* shared, u32 warp, u32 lane) {
    constexpr int CHUNKS = GATED ? WARPS : 2 * WARPS, PASS = 32 * WARPS / CHUNKS;  // tokens at once
    static_assert(STAGED % PASS == 0);
    const int width = args.outputs >> GATED, token = threadIdx.x / CHUNKS;
    const int chunk = threadIdx.x % CHUNKS, column = 8 * (tile * (CHUNKS / TILE_RUN) + chunk);
    u16* const y = args.y + u64(batch.first + token) * width + column;
    const int tokens_left = column < width ? batch.count - token : 0;
    // The gate's chunks are staged before those of `up`.
    const u32 own_chunk = GATED && ROUTED ? warp + lane / 16 * WARPS : 2 * warp + lane / 16;
    UNROLL for (int first = 0; first < TOKENS; first += STAGED) {
      if (ROUTED && first >= batch.count) break;
      meet_warps<32 * WARPS>(1);  // the last ones have been read
      UNROLL for (int at = 0; at < STAGED && first + at < TOKENS; at += 16) {
        u32 pieces[4];
        UNROLL for (int i = 0; i < 4; ++i)
          pieces[i] = factors.outputs(totals, (first + at) / 8 + i % 2, i / 2, lane);
        store_transposed(staged(shared, at + lane % 16, own_chunk), pieces);
      }
      meet_warps<32 * WARPS>(1);
      UNROLL for (int at = 0; at < STAGED && first + at < TOKENS; at += PASS) {
        const uint4 outputs = finished(args, shared, at + token, chunk, column, output_gain);
        if (first + at < tokens_left) *(uint4*)(y + u64(first + at) * width) = outputs;
      }
    }
  }

  template <typename Sums>
  static INLINE void accumulate(Sums& sums, int units, const RowConstants& constants, u8* shared,
                                Cursor& cursor, u32 warp, u32 lane) {
    u8* const codes = opaque_shared(shared + WEIGHTS_AT + warp * E::CODE_BYTES);
    u8* const groups = opaque_shared(shared + WEIGHTS_AT + GROUPS_AT + warp * E::GROUP_BYTES);
    // Two lanes free each slot, in one block each.
    const u32 frees = address_in_block(cursor.barriers + 8, lane % 2), own_lane = opaque(lane);
    u32 last_slot = 0;
    bool releases = false;
    const auto release = [&] { arrive_in_cluster(frees + 16 * last_slot, releases); };
    // The shuffles tell the compiler that the whole warp agrees.
    cursor.slot = __shfl_sync(~0u, cursor.slot, 0), cursor.lap = __shfl_sync(~0u, cursor.lap, 0);
    units = __shfl_sync(~0u, units, 0);
    pin_all(sums);
    UNROLL_BY(1) do {  // with a way round the loop, the compiler would wait after each wgmma
      const Stage stage = {shared + cursor.slot * INPUT_BYTES, codes + cursor.slot * WEIGHT_BYTES,
                           groups + cursor.slot * WEIGHT_BYTES};
      await_barrier(cursor.full(), cursor.lap);
      A::add(sums, stage, constants, own_lane, release, [] {});
      last_slot = cursor.slot, releases = lane < 2;
      cursor.advance();
    } while (--units);
    await_all_wgmma(), pin_all(sums);
    release();
  }

  static INLINE void multiply(const Arguments& args, Piece piece, Batch batch, int tile, u8* shared,
                              Cursor& cursor, u32 warp, u32 lane) {
    RowConstants constants = {args.constants[batch.expert]};
    Factors factors;
    const int first = first_row(args, tile, warp) + lane / 4;
    UNROLL for (int i = 0; i < 2; ++i) {
      const u64 row = rows_before(args, batch) + first + 8 * i;
      const float own = E::ROW_FACTORS ? E::row_gain(args.divisors[row], 1) : 1;
      if constexpr (IS_ROUNDED) constants.multipliers[i] = args.multipliers[row] * own;
      factors.gains[i] = constants.gain * (IS_ROUNDED ? reciprocal(args.multipliers[row]) : own);
    }
    if constexpr (IS_ROUNDED)
      prefetch(args.steps + batch.first + min(8 * int(lane), batch.count - 1));

    Either<IS_ROUNDED, int, float> sums[1][TOKENS / 8][4] = {};
    accumulate(sums, piece.stop - piece.first, constants, shared, cursor, warp, lane);

    UNROLL for (int i = 0; IS_ROUNDED && 32 * i < TOKENS; ++i)
      factors.steps[i] = args.steps[batch.first + min(32 * i + int(lane), batch.count - 1)];
    UNROLL for (int i = 0; i < 2; ++i) {
      const u64 output = u64(batch.expert) * args.outputs + min(first + 8 * i, args.outputs - 1);
      if (!MIXES_OUTPUTS && args.bias) factors.bias[i] = widen<T>(args.bias[output]);
    }
    Totals totals;
    UNROLL for (int i = 0; i < TOKENS / 2; ++i) totals[i] = sums[0][i / 4][i % 4];
    if constexpr (!ROUTED) {
      const auto from = [&](u32 cluster) {
        const u32 number = (2 * cluster + blockIdx.x % 2) * WARPS + warp;
        return Handover<TOKENS / 2, IS_ROUNDED>(args.handed, number, args.signal);
      };
      if (piece.hands_over) return from(blockIdx.x / 2).give(totals, lane);
      UNROLL_BY(1) for (int helper = piece.first_helper; helper < blockIdx.x / 2; ++helper)
        from(helper).add_to(totals, lane);
    }
    write_outputs(args, totals, factors, constants.output_gain, batch, tile, shared, warp, lane);
  }

  static INLINE void run(const Arguments& args, u8* shared) {
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    Cursor cursor = {shared_address(shared) + BARRIERS_AT};
    if (threadIdx.x == 0) {
      prefetch_map(&args.x_map), prefetch_map(&args.code_map), prefetch_map(&args.group_map);
      cursor.init_barriers(2, 2 * WARPS);
    }
    __syncwarp();
    sync_cluster();
    if constexpr (ROUTED) await_previous_kernel();
    if (warp >= WARPS) {
      give_up_registers<40>();
      if (warp == WARPS && elect_one()) fetch_weights(args, shared_address(shared), cursor);
      if (warp == WARPS + 1 && elect_one()) fetch_inputs(args, shared_address(shared), cursor);
      if (warp == WARPS + 2 && lane < WARPS) prefetch_rows(args, lane);
    } else {
      take_registers<232>();
      await_previous_kernel();
      admit_next_kernel();
      for_each_piece(args, [&](Piece piece, Batch batch, int tile) {
        multiply(args, piece, batch, tile, shared, cursor, warp, lane);
      });
    }
    __syncwarp();
    meet_cluster();  // the other block may still arrive at this one's barriers
  }
};

// E is an Encoding, B a PersistentBlock and F an Epilogue.
template <typename T, typename E, typename B, typename F>
__global__ void __launch_bounds__(32 * (WARPS + 4), 1)
quantdock_persistent(const __grid_constant__ Arguments args) {
  Persistent<T, E, B, F>::run(args, opaque_shared(swizzle_aligned_shared()));
}
