// y = x @ decode(codes).T + bias, and any activation, for TOKENS tokens and ROWS rows in a block.
//
// A block has TEAMS teams, which take its columns in turn, 128 at a time. A team has WARPS warps,
// which share the inputs and own TILES tiles of 16 outputs each. Each team streams through its own
// ring of STAGES slots. On Hopper the blocks of a cluster (the grid's x axis) split the columns
// further. Partial sums meet in shared memory in a fixed order: there is no workspace and no
// atomic, so streams cannot collide and every run gives the same bits.
#include "linear/ring.cuh"
#include "parts/activation.cuh"
#include "parts/butterfly.cuh"

INLINE void add(float4& sum, float4 v) { sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w; }

// From the partial sums in shared memory to y.
template <typename T, typename E, typename B, typename F>
struct Outputs {
  using S = Slots<T, E, B, F>;
  using Arguments = typename S::Arguments;
  static constexpr int TOKENS = B::TOKENS, TEAMS = B::TEAMS, THREADS = B::THREADS;
  static constexpr int ROWS = S::ROWS, PITCH = S::PITCH;
  static constexpr bool GATED = F::GATED, ROUTED = F::ROUTED, GATE_APART = S::GATE_APART;

  // Four outputs of one token, added over the teams of every block in the cluster.
  static INLINE float4 total(const float* partial, int split) {
    float4 sum = {};
    if (CAPABILITY >= HOPPER && split > 1) {
      constexpr int AT_ONCE = TEAMS == 1 ? 4 : 8;
      UNROLL_BY(1) for (int first = 0; first < split * TEAMS; first += AT_ONCE) {
        float4 parts[AT_ONCE] = {};
        UNROLL for (u32 i = 0; i < AT_ONCE; ++i) {
          const u32 rank = (first + i) / TEAMS, team = (first + i) % TEAMS;
          if (rank < split) parts[i] = read_from_block(partial + team * TOKENS * PITCH, rank);
        }
        UNROLL for (int i = 0; i < AT_ONCE; ++i) add(sum, parts[i]);
      }
      return sum;
    }
    UNROLL for (int team = 0; team < TEAMS; ++team)
      add(sum, *(const float4*)(partial + team * TOKENS * PITCH));
    return sum;
  }

  // What four neighbouring rows' sums are still to be multiplied by.
  static INLINE float4 row_gains(const Arguments& args, int expert, int output, float gain) {
    if constexpr (!E::ROW_FACTORS) return {gain, gain, gain, gain};
    const int rows = tiles_down(args.outputs) * TILE_ROWS;
    const float4 d = __ldg((const float4*)(args.divisors + u64(expert) * rows + output));
    return {E::row_gain(d.x, gain), E::row_gain(d.y, gain), E::row_gain(d.z, gain),
            E::row_gain(d.w, gain)};
  }

  static INLINE void write_outputs(const Arguments& args, Batch batch, const float* partials,
                                   float gain) {
    constexpr u32 WIDTH = GATED ? ROWS / 2 : ROWS;  // of this block's part of y
    // So many rows of the gate and `up` take turns.
    constexpr u32 RUN = GATED && ROUTED ? 8 : WIDTH;
    const int split = gridDim.x, quads = batch.count * (WIDTH / 4), width = args.outputs >> GATED;
    const u16* bias = args.bias + u64(batch.expert) * args.outputs;
    UNROLL_BY(2) for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < quads; i += split * THREADS) {
      const u32 token = i / (WIDTH / 4), place = i % (WIDTH / 4) * 4;
      const u32 row = place + place / RUN * RUN;
      const int column = blockIdx.y * WIDTH + place;
      if (column >= width) continue;
      const auto read = [&](float (&v)[4], int row, int output) {
        const float4 g = row_gains(args, batch.expert, output, gain);
        const float4 sum = total(partials + token * PITCH + row, split);
        v[0] = sum.x * g.x, v[1] = sum.y * g.y, v[2] = sum.z * g.z, v[3] = sum.w * g.w;
        if (args.bias) {
          UNROLL for (int j = 0; j < 4; ++j)
            v[j] += widen<T>(bias[min(output + j, args.outputs - 1)]);
        }
      };
      const int output = GATE_APART ? column : blockIdx.y * ROWS + row;
      float v[4], up[4];
      read(v, row, output);
      if constexpr (GATED) read(up, row + RUN, output + (GATE_APART ? width : RUN));
      UNROLL for (int j = 0; j < 4; ++j) v[j] = GATED ? F::apply(v[j], up[j]) : F::apply(v[j]);
      u16* y = args.y + u64(batch.first + token) * width + column;
      if (width % 4 == 0) {
        *(uint2*)y = make_uint2(make_pair<T>(v[0], v[1]), make_pair<T>(v[2], v[3]));
      } else {
        UNROLL for (int j = 0; j < 4; ++j)
          if (column + j < width) y[j] = make_pair<T>(v[j], 0);
      }
    }
  }

  // EXL3's outputs, where this block holds whole transforms of them. Otherwise mix.cu follows.
  static constexpr bool MIXES = E::EXL3 && !ROUTED && ROWS % 128 == 0;
  static constexpr int SPAN = 128;

  // Eight threads share a transform, and take its fours in turn.
  static INLINE void write_mixed(const Arguments& args, Batch batch, const float* partials,
                                 float gain) {
    constexpr u32 SHARERS = 8, PER_TOKEN = (ROWS + SPAN - 1) / SPAN * SHARERS;
    const u32 split = gridDim.x, count = batch.count * PER_TOKEN;
    const u32 whole_warps = (count + 31) / 32 * 32;
    UNROLL_BY(1)
    for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < whole_warps; i += split * THREADS) {
      const int token = min(i, count - 1) / PER_TOKEN;
      const int row = i % PER_TOKEN / SHARERS * SPAN + i % SHARERS * 4;
      const int first = blockIdx.y * ROWS + row;
      alignas(16) float v[SPAN / SHARERS];
      UNROLL for (int j = 0; j < 4; ++j)
        ((float4*)v)[j] = total(partials + token * PITCH + row + 32 * j, split);
      butterfly<SPAN, THREADS>(v);
      if (i >= count || first >= args.outputs) continue;
      UNROLL for (int j = 0; j < 4; ++j) {
        const int output = first + 32 * j;
        const float4 s = __ldg((const float4*)(args.divisors + output));
        float y[4] = {s.x, s.y, s.z, s.w};
        UNROLL for (int k = 0; k < 4; ++k)
          y[k] = y[k] * gain * v[4 * j + k] + (args.bias ? widen<T>(args.bias[output + k]) : 0);
        *(uint2*)(args.y + u64(batch.first + token) * args.outputs + output) =
            make_uint2(make_pair<T>(y[0], y[1]), make_pair<T>(y[2], y[3]));
      }
    }
  }
};

// E is an Encoding, B a ThreadBlock and F an Epilogue. Without CONSTANTS the layer's are not read.
template <typename T, typename E, typename B, typename F, bool CONSTANTS>
__global__ void __launch_bounds__(B::THREADS, 1)
quantdock_multiply(const __grid_constant__ Arguments<B::TMA> args) {
  using S = Slots<T, E, B, F>;
  using A = typename S::A;
  using O = Outputs<T, E, B, F>;
  constexpr int TOKENS = B::TOKENS, TILES = B::TILES, TEAMS = B::TEAMS, STAGES = B::STAGES;
  extern __shared__ __align__(1024) u8 shared[];
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 team = TEAMS == 1 ? 0 : warp / B::WARPS, team_warp = warp % B::WARPS;

  Batch batch = {0, int(blockIdx.z) * TOKENS, min(TOKENS, args.tokens - int(blockIdx.z) * TOKENS)};
  if constexpr (F::ROUTED) {
    if (!args.routing_is_old) await_previous_kernel();
    if (args.batches) batch = read_batch(args.batches + blockIdx.z);
    else batch = {__ldcg(args.experts + blockIdx.z), int(blockIdx.z), 1};
    if (batch.count == 0 || u32(batch.expert) >= args.expert_count) return await_previous_kernel();
  }
  const int expert = batch.expert;
  const int units = tiles_across(args.columns), row_tiles = tiles_down(args.outputs);
  const int begin = blockIdx.x * args.share;
  const int count = max(0, min(units - begin, args.share));
  const int turns = (count + TEAMS - 1 - team) / TEAMS;
  const typename S::Work work = {
      int(blockIdx.y) * S::TILE_RUN,
      (row_tiles >> S::GATE_APART) - 1,
      begin + int(team),
      units,
      batch.first,
      batch.count,
      F::ROUTED ? slot_of(expert, args.slots) : 0};

  Either<B::TMA, EngineRing<S>, ThreadRing<S>> ring(
      opaque_shared(shared), team, team_warp, lane, args, work);
  if (turns > 0) ring.fill_weights(0);  // no more: the first inputs would queue behind them
  const bool early = F::ROUTED && args.routing_is_old;  // unless they are far off
  UNROLL for (int slot = 1; slot < STAGES - 1; ++slot)
    if (early && slot < turns) ring.fill_weights(slot);
  Constants constants = {{}, 1.0f};
  if constexpr (CONSTANTS) constants = args.constants[expert];
  if (E::ROW_FACTORS && threadIdx.x < S::TEAM_TILES)
    prefetch(args.divisors + u64(expert * row_tiles + work.tile(threadIdx.x)) * TILE_ROWS);
  await_previous_kernel();
  admit_next_kernel();
  UNROLL for (int slot = 0; slot < STAGES - 1; ++slot) {
    if (slot < turns) {
      if (slot > 0 && !early) ring.fill_weights(slot);
      ring.fill_inputs(slot);
    }
    ring.commit();
  }

  float sums[TILES][A::OCTETS][4] = {};
  A::start(sums);
  UNROLL_BY(1) for (int lap = 0; lap * STAGES < turns; ++lap) {
    UNROLL for (int slot = 0; slot < STAGES; ++slot) {  // unrolled, so addresses are constants
      const int turn = lap * STAGES + slot;
      if (turn >= turns) break;
      ring.await(slot, lap);
      const auto release = [&] {
        if (turn > 0) ring.release(S::slot_before(slot));
      };
      const auto refill = [&] {
        if (turn + STAGES - 1 < turns) ring.refill_behind(slot, lap);
        ring.commit();
      };
      A::add(sums, ring.stage(slot), constants, lane, release, refill);
    }
    ring.next_lap();
  }
  A::finish(sums);
  // compute-sanitizer's racecheck loses track of a block whose teams pass unequally many
  // barriers.
  if (B::WARPS > 1 && turns * TEAMS < count) ring.meet();

  __syncthreads();  // the rings are done with: partial sums take their place
  float* const partials = (float*)shared;
  float* const mine =
      partials + (team * TOKENS + lane % 4 * 2) * S::PITCH +
      team_warp * TILES * TILE_ROWS + lane / 4;
  if (TOKENS >= 8 || lane % 4 * 2 < TOKENS) {
    UNROLL for (int t = 0; t < TILES; ++t)
      UNROLL for (int o = 0; o < A::OCTETS; ++o)
        UNROLL for (int i = 0; i < 4; ++i)
          mine[(o * 8 + i % 2) * S::PITCH + t * TILE_ROWS + i / 2 * 8] = sums[t][o][i];
  }
  if (CAPABILITY >= HOPPER && gridDim.x > 1) sync_cluster();
  else __syncthreads();
  if constexpr (O::MIXES)
    O::write_mixed(args, batch, partials, constants.gain * constants.output_gain);
  else O::write_outputs(args, batch, partials, constants.gain);
  // A block's shared memory goes when it exits.
  if (CAPABILITY >= HOPPER && gridDim.x > 1) meet_cluster();
}
