// One product of every expert on Hopper, with its bias and activation.
//
// An item is one batch of route.cu times ROWS outputs. The grid has a block for each
// multiprocessor, and they take the items in turn. A block's ring never drains between items, which
// matters because small experts have only a few slots' worth of columns. WARPS warps multiply, one
// more sets the copy engine to fetch weights, and FEEDERS warps gather the inputs. An item costs
// only as much as its own tokens, in steps of STEP, so uneven routing wastes little.
#include "decoders/decoder.cuh"
#include "mma/accumulate.cuh"
#include "parts/activation.cuh"
#include "parts/cursor.cuh"
#include "parts/routing.cuh"
#include "ptx/tma.cuh"

constexpr int FEEDERS = 3;  // with the fetcher of weights, a warpgroup

template <int tokens, int step, bool wgmma, int band, int stages, int tiles, int warps>
struct GroupedBlock {
  static constexpr int TOKENS = tokens, STEP = step, BAND = band, STAGES = stages, TILES = tiles;
  static constexpr int WARPS = warps, THREADS = 32 * (WARPS + 1 + FEEDERS);
  static constexpr bool WGMMA = wgmma;
};

struct Arguments {
  TensorMap code_map, group_map;
  const u16* x;
  const Constants* constants;
  const float* divisors;  // ROW_FACTORS: one for each row of the tiles
  const u16* bias;
  u16* y;
  const int* order;
  const Batch* batches;  // the last is always empty
  const int* slots;      // see slot_of
  int outputs;           // of the weights, a multiple of 8, or of 16 with a gate
  int columns;           // of x, a multiple of 8
  int top_k, capacity;
  int routing_is_old;  // it was complete before the previous kernel started
};

template <typename T, typename E, typename B, typename F, bool CONSTANTS>
struct Grouped {
  static constexpr int TOKENS = B::TOKENS, STEP = B::STEP, BAND = B::BAND, STAGES = B::STAGES;
  static constexpr int TILES = B::TILES, WARPS = B::WARPS;
  static constexpr bool GATED = F::GATED;
  using D = Decoder<T, E>;
  using A = Accumulator<D, TOKENS, TILES, B::WGMMA>;
  using Cursor = ::Cursor<STAGES>;

  // From the feeders' warpgroup to the other two.
  static constexpr bool MOVE_REGISTERS = TOKENS > 64;
  static_assert(!MOVE_REGISTERS || WARPS == 8);
  static constexpr int BLOCK_TILES = WARPS * TILES;
  static constexpr int INPUT_BYTES = 2 * A::HALF_BYTES, GROUPS_AT = BLOCK_TILES * D::CODE_BYTES;
  static constexpr int WEIGHT_BYTES = (GROUPS_AT + BLOCK_TILES * D::GROUP_BYTES + 127) / 128 * 128;
  static constexpr int WEIGHTS_AT = STAGES * INPUT_BYTES;
  static constexpr int OUTPUTS_AT = WEIGHTS_AT + STAGES * WEIGHT_BYTES;
  static constexpr int BARRIERS_AT = OUTPUTS_AT + WARPS * 512;

  // Calls body(batch, first tile) for this block's items. Neighbouring blocks take the same outputs
  // of BAND batches, so that an expert with several batches is read from memory once for them.
  template <typename Body>
  static INLINE void for_each_item(const Arguments& args, Body body) {
    const u32 parts = u32(tiles_down(args.outputs) + BLOCK_TILES - 1) / BLOCK_TILES;
    const int total = BAND > 1 ? read_batch(args.batches).total : 0;
    Batch next;
    int next_part;
    const auto look_up = [&](u32 item) {
      const u32 first = item / (BAND * parts) * BAND, place = item % (BAND * parts);
      const u32 band = BAND > 1 ? max(1, min(BAND, total - int(first))) : 1;
      next_part = place / band;
      const u32 index = next_part < parts ? first + place % band : ~0u;
      next = read_batch(args.batches + min(index, u32(args.capacity - 1)));
    };
    look_up(blockIdx.x);
    UNROLL_BY(1) for (u32 item = blockIdx.x;;) {
      // The shuffle tells the compiler that the whole warp agrees.
      const Batch batch = {next.expert, next.first, __shfl_sync(~0u, next.count, 0)};
      if (batch.count == 0) return;
      const int tile = next_part * BLOCK_TILES;
      look_up(item += gridDim.x);
      body(batch, tile);
    }
  }

  static INLINE void fetch_weights(const Arguments& args, u32 shared, Cursor cursor) {
    for_each_item(args, [&](Batch batch, int tile) {
      const int slot = slot_of(batch.expert, args.slots);
      UNROLL_BY(1) for (int unit = 0; unit < tiles_across(args.columns); ++unit, cursor.advance()) {
        await_barrier(cursor.free(), cursor.lap ^ 1);
        if (!elect_one()) continue;
        const u32 target = shared + WEIGHTS_AT + cursor.slot * WEIGHT_BYTES;
        expect_bytes(cursor.full(), BLOCK_TILES * (D::CODE_BYTES + D::GROUP_BYTES));
        start_tiles<E, BAND == 1, true>(target, GROUPS_AT, args, unit, tile, cursor.full(), slot);
      }
    });
  }

  // The rows of absent tokens keep whatever they hold: it reaches only sums that are not stored.
  static INLINE void fetch_inputs(const Arguments& args, const u8* shared, Cursor cursor,
                                  u32 thread) {
    constexpr int PASS = 4 * FEEDERS, PASSES = (TOKENS + PASS - 1) / PASS;
    const u32 first_token = thread / 8, chunk = thread % 8;
    await_previous_kernel();
    for_each_item(args, [&](Batch batch, int) {
      u32 starts[PASSES];  // in chunks of 16 bytes
      UNROLL for (int p = 0; p < PASSES; ++p)
        starts[p] = batch.first + min(p * PASS + first_token, batch.count - 1);
      if (args.top_k) {
        UNROLL for (int p = 0; p < PASSES; ++p) starts[p] = args.order[starts[p]];
        UNROLL for (int p = 0; p < PASSES; ++p) starts[p] /= u32(args.top_k);
      }
      UNROLL for (int p = 0; p < PASSES; ++p) starts[p] *= u32(args.columns) / 8;
      UNROLL_BY(1) for (int unit = 0; unit < tiles_across(args.columns); ++unit, cursor.advance()) {
        await_barrier(cursor.free(), cursor.lap ^ 1);
        const int column = unit * TILE_COLUMNS + 8 * chunk;
        const uint4* x = opaque((const uint4*)(args.x + column));
        UNROLL for (int p = 0; p < PASSES; ++p) {
          if (p * PASS >= batch.count) break;
          const u32 token = p * PASS + first_token;
          const u8* target = shared + cursor.slot * INPUT_BYTES + A::input_offset(token, chunk);
          UNROLL for (int half = 0; half < 2; ++half)
            start_copy(target + half * A::HALF_BYTES, x + starts[p] + 8 * half, token < batch.count,
                       column + 64 * half >= args.columns);
        }
        arrive_after_copies(cursor.full());
      }
    });
    commit_copies(), await_copies<0>();
  }

  // Sums hold a token in each column. Four 8 x 8 pieces at a time turn over in shared memory, so
  // that every lane writes 16 bytes of one token.
  template <int COUNT>
  static INLINE void write_outputs(const Arguments& args, float (&sums)[TILES][COUNT][4],
                                   Batch batch, int tile, float gain, u8* scratch, u32 lane) {
    constexpr int HALVES = GATED ? 1 : 2, PIECES = HALVES * TILES;  // for eight tokens
    float bias[TILES][2] = {}, gains[TILES][2];
    UNROLL for (int i = 0; i < 2 * TILES; ++i) {
      const int row = min(tile * TILE_ROWS + 8 * i + int(lane / 4), args.outputs - 1);
      const u64 rows_before = u64(batch.expert) * tiles_down(args.outputs) * TILE_ROWS;
      gains[i / 2][i % 2] =
          D::ROW_FACTORS ? D::row_gain(args.divisors[rows_before + row], gain) : gain;
    }
    if (args.bias) {
      UNROLL for (int i = 0; i < 2 * TILES; ++i) {
        const int row = min(tile * TILE_ROWS + 8 * i + int(lane / 4), args.outputs - 1);
        bias[i / 2][i % 2] = widen<T>(args.bias[u64(batch.expert) * args.outputs + row]);
      }
    }
    const auto at = [&](u32 token, u32 piece) {
      return scratch + token * 64 + (piece ^ token / 2) * 16;
    };
    const int width = GATED ? args.outputs / 2 : args.outputs;
    const int column = (tile * HALVES + lane % PIECES) * 8;
    const int token = lane % 4 / PIECES * 8 + lane / 4;
    u16* const y = args.y + u64(batch.first + token) * width + column;
    const int tokens_left = column < width ? batch.count - token : 0;
    UNROLL for (int first = 0; first < COUNT * PIECES; first += 4) {
      u32 pieces[4] = {};
      UNROLL for (int i = 0; i < 4 && first + i < COUNT * PIECES; ++i) {
        const int octet = (first + i) / PIECES, t = i % PIECES / HALVES, half = i % HALVES;
        const auto sum = [&](int k) {
          return sums[t][octet][k] * gains[t][k / 2] + bias[t][k / 2];
        };
        pieces[i] = GATED ? make_pair<T>(F::apply(sum(0), sum(2)), F::apply(sum(1), sum(3)))
                          : make_pair<T>(F::apply(sum(2 * half)), F::apply(sum(2 * half + 1)));
      }
      __syncwarp();
      store_transposed(at(lane % 8, lane / 8), pieces);
      __syncwarp();
      const uint4 row = *(const uint4*)at(lane / 4, lane % 4);
      const int skipped = first / PIECES * 8;
      if (skipped < tokens_left) *(uint4*)(y + u64(skipped) * width) = row;
    }
  }

  template <int WIDTH = STEP>
  static INLINE void multiply(const Arguments& args, Batch batch, int tile, u8* shared,
                              Cursor& cursor, u32 warp, u32 lane) {
    if constexpr (WIDTH < TOKENS) {
      if (batch.count > WIDTH)
        return multiply<WIDTH + STEP>(args, batch, tile, shared, cursor, warp, lane);
    }
    Constants constants = {{}, 1.0f};
    if constexpr (CONSTANTS) constants = args.constants[batch.expert];
    float sums[TILES][WIDTH / 8][4] = {};
    A::start(sums);
    UNROLL_BY(1) for (int unit = 0; unit < tiles_across(args.columns); ++unit, cursor.advance()) {
      const u8* weights = shared + WEIGHTS_AT + cursor.slot * WEIGHT_BYTES;
      const Stage stage = {shared + cursor.slot * INPUT_BYTES,
                           weights + warp * TILES * D::CODE_BYTES,
                           weights + GROUPS_AT + warp * TILES * D::GROUP_BYTES};
      await_barrier(cursor.full(), cursor.lap);
      if constexpr (B::WGMMA) show_copies_to_wgmma();
      A::add(sums, stage, constants, lane, [] {}, [] {});
      // Other warps cover the pause. Instructions left in flight would pin registers for every
      // WIDTH.
      A::finish(sums);
      if (elect_one()) arrive(cursor.free());
    }
    u8* const scratch = shared + OUTPUTS_AT + 512 * warp;
    write_outputs(args, sums, batch, tile + warp * TILES, constants.gain, scratch, lane);
  }

  static INLINE void run(const Arguments& args, u8* shared) {
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    Cursor cursor = {shared_address(shared) + BARRIERS_AT};
    if (threadIdx.x == 0) {
      prefetch_map(&args.code_map), prefetch_map(&args.group_map);
      cursor.init_barriers(1 + 32 * FEEDERS, WARPS);
    }
    __syncthreads();
    // With old routing only the feeders wait. Nothing is written before their inputs have arrived.
    if (!args.routing_is_old) await_previous_kernel();
    admit_next_kernel();

    if (warp >= WARPS) {
      if constexpr (MOVE_REGISTERS) give_up_registers<40>();
      if (warp == WARPS) fetch_weights(args, shared_address(shared), cursor);
      else fetch_inputs(args, shared, cursor, threadIdx.x - 32 * (WARPS + 1));
    } else {
      if constexpr (MOVE_REGISTERS) take_registers<232>();
      for_each_item(args, [&](Batch batch, int tile) {
        multiply(args, batch, tile, shared, cursor, warp, lane);
      });
    }
  }
};

// E is an Encoding, B a GroupedBlock and F an Epilogue. Without CONSTANTS the layer's are not read.
template <typename T, typename E, typename B, typename F, bool CONSTANTS>
__global__ void __launch_bounds__(B::THREADS, 1)
quantdock_grouped(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 shared[];
  Grouped<T, E, B, F, CONSTANTS>::run(args, shared);
}
