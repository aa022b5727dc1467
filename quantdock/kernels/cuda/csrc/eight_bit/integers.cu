// y = x @ weights.T + bias on Hopper's int8 tensor cores, once both are rounded.
//
// An item is TOKENS tokens times ROWS outputs. The grid has a block for each multiprocessor, and
// they take the items in turn. Two warpgroups multiply, each for half of the tokens, and one thread
// sets the copy engine. The two blocks of a cluster share the longer side of their items and fetch
// half of it each, because L2 could not feed them apart.
//
// Of each 32 outputs, number 8a + 2b + c has the weights' row 8b + 2a + c, so that a lane's sums
// are for eight neighbours.
#include "parts/cursor.cuh"
#include "ptx/memory.cuh"
#include "ptx/numbers.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr int WARPS = 8;

struct Arguments {
  TensorMap x_map, weight_map;  // they count in two bytes
  const float* steps;           // of each token's integers
  const float* divisors;        // the inverse of each output's
  const float* gain;
  const u16* bias;
  u16* y;
  int tokens, outputs;  // a multiple of 8
  int units, pitch;     // of 128 columns in x, and of columns in y
};

template <typename T, int TOKENS, int ROWS, int STAGES>
struct Integers {
  static constexpr int TILES = TOKENS / 128;  // of 64 tokens, for each warpgroup
  static constexpr bool SHARES_TOKENS = TOKENS > ROWS;
  static constexpr int INPUT_BYTES = 128 * TOKENS, SLOT_BYTES = INPUT_BYTES + 128 * ROWS;
  static constexpr int BARRIERS_AT = STAGES * SLOT_BYTES;

  using Cursor = ::Cursor<STAGES>;
  using Sums = int[TILES][ROWS / 8][4];

  // Calls body(first token, first output) for this block's items, which may lie past the end.
  // Clusters that run together take the same BAND tokens, which then stay in L2.
  template <typename Body>
  static INLINE void for_each_item(const Arguments& args, Body body) {
    constexpr u32 HIGH = SHARES_TOKENS ? TOKENS : 2 * TOKENS;
    constexpr u32 WIDE = SHARES_TOKENS ? 2 * ROWS : ROWS;
    constexpr u32 BAND = 2048 / HIGH;
    const u32 down = (args.tokens + HIGH - 1) / HIGH, across = (args.outputs + WIDE - 1) / WIDE;
    const u32 rank = blockIdx.x % 2;
    UNROLL_BY(1) for (u32 item = blockIdx.x / 2; item < down * across; item += gridDim.x / 2) {
      const u32 first = item / (BAND * across) * BAND, place = item % (BAND * across);
      const u32 band = min(BAND, down - first);
      body((first + place % band) * HIGH + (SHARES_TOKENS ? 0 : rank * TOKENS),
           place / band * WIDE + (SHARES_TOKENS ? rank * ROWS : 0));
    }
  }

  static INLINE void fetch(const Arguments& args, u32 shared, Cursor cursor) {
    for_each_item(args, [&](int token, int output) {
      UNROLL_BY(1) for (int unit = 0; unit < args.units; ++unit, cursor.advance()) {
        await_barrier(cursor.free(), cursor.lap ^ 1);
        expect_bytes(cursor.full(), SLOT_BYTES);
        const auto side = [&](u32 at, const TensorMap* map, int row, int rows, bool is_shared) {
          const u32 target = shared + cursor.slot * SLOT_BYTES + at;
          const u32 own = blockIdx.x % 2 * rows / 2;
          if (is_shared)
            start_box_for_pair(target + 128 * own, map, 64 * unit, row + own, cursor.full());
          else start_box(target, map, 64 * unit, row, cursor.full());
        };
        side(0, &args.x_map, token, TOKENS, SHARES_TOKENS);
        side(INPUT_BYTES, &args.weight_map, output, ROWS, !SHARES_TOKENS);
      }
    });
  }

  static INLINE void pin_all(Sums& sums) {
    UNROLL for (int i = 0; i < TILES * ROWS / 2; ++i)
      pin(sums[i / (ROWS / 2)][i % (ROWS / 2) / 4][i % 4]);
  }

  static INLINE void accumulate(Sums& sums, int units, u32 shared, Cursor& cursor, u32 warp,
                                u32 lane) {
    u32 last_free;
    pin_all(sums);
    UNROLL_BY(1) for (int unit = 0; unit < units; ++unit, cursor.advance()) {
      const u32 slot = ((shared & 0x3ffff) + cursor.slot * SLOT_BYTES) / 16;
      await_barrier(cursor.full(), cursor.lap);
      begin_wgmma();
      UNROLL for (int step = 0; step < 4; ++step)
        UNROLL for (int t = 0; t < TILES; ++t)
          wgmma(sums[t], swizzled_matrix(slot + (warp / 4 * TILES + t) * 512 + 2 * step),
                swizzled_matrix(slot + INPUT_BYTES / 16 + 2 * step));
      commit_wgmma(), await_older_wgmma();
      if (unit > 0 && lane < 2) arrive_in_block(last_free, lane);
      last_free = cursor.free();
    }
    await_all_wgmma();
    pin_all(sums);
    if (lane < 2) arrive_in_block(last_free, lane);
  }

  static INLINE void multiply(const Arguments& args, int first_token, int first_output, u32 shared,
                       Cursor& cursor, u32 warp, u32 lane) {
    const int token = first_token + warp / 4 * (TOKENS / 2) + warp % 4 * 16 + lane / 4;
    const auto token_at = [&](int i) { return token + i / 2 * 64 + i % 2 * 8; };
    float steps[2 * TILES];
    UNROLL for (int i = 0; i < 2 * TILES; ++i)
      steps[i] = args.steps[min(token_at(i), args.tokens - 1)] * *args.gain;
    if (const int output = first_output + 8 * lane; output < args.outputs)
      prefetch(args.divisors + output);
    Sums sums = {};
    accumulate(sums, args.units, shared, cursor, warp, lane);

    UNROLL for (int part = 0; part < ROWS / 32; ++part) {
      const int output = first_output + 32 * part + lane % 4 * 8;
      float factors[8], bias[8];
      UNROLL for (int k = 0; k < 8; k += 4) {
        const float4 d = __ldg((const float4*)(args.divisors + min(output, args.outputs - 8) + k));
        factors[k] = reciprocal(d.x), factors[k + 1] = reciprocal(d.y);
        factors[k + 2] = reciprocal(d.z), factors[k + 3] = reciprocal(d.w);
      }
      UNROLL for (int k = 0; k < 8; ++k)
        bias[k] = args.bias && output < args.outputs ? widen<T>(args.bias[output + k]) : 0;
      UNROLL for (int i = 0; i < 2 * TILES; ++i) {
        const auto value = [&](int k) {
          return sums[i / 2][4 * part + k / 2][i % 2 * 2 + k % 2] * steps[i] * factors[k] + bias[k];
        };
        const auto pair = [&](int k) { return make_pair<T>(value(k), value(k + 1)); };
        const uint4 row = {pair(0), pair(2), pair(4), pair(6)};
        if (token_at(i) < args.tokens && output < args.outputs)
          *(uint4*)(args.y + u64(token_at(i)) * args.pitch + output) = row;
      }
    }
  }

  static INLINE void run(const Arguments& args, u8* memory) {
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const u32 shared = shared_address(memory);
    Cursor cursor = {shared + BARRIERS_AT};
    if (threadIdx.x == 0) {
      prefetch_map(&args.x_map), prefetch_map(&args.weight_map);
      cursor.init_barriers(1, 2 * WARPS);
    }
    __syncwarp();
    meet_cluster();
    await_previous_kernel();
    admit_next_kernel();
    if (warp >= WARPS) {
      give_up_registers<40>();
      if (warp == WARPS && elect_one()) fetch(args, shared, cursor);
    } else {
      take_registers<232>();
      for_each_item(args, [&](int token, int output) {
        multiply(args, token, output, shared, cursor, warp, lane);
      });
    }
    __syncwarp();
    meet_cluster();  // the other block may still arrive at this one's barriers
  }
};

template <typename T, int TOKENS, int ROWS, int STAGES>
__global__ void __launch_bounds__(32 * (WARPS + 4), 1)
quantdock_integers(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 memory[];
  Integers<T, TOKENS, ROWS, STAGES>::run(args, memory);
}
