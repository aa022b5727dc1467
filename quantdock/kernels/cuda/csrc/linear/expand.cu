// Decode tiles into a dense matrix, for cuBLAS or as an embedding. One warp takes one tile.
#include "decoders/decoder.cuh"

struct Arguments {
  const u8* codes;
  const u8* groups;
  const Constants* constants;
  const float* divisors;  // ROW_FACTORS: one for each row of the tiles
  const long long* ids;   // if given, each has a row of tiles and keeps only its own row of them
  u32* dense;             // [16 * tiles / units or the ids, 2 * pairs], in pairs
  int tiles, units, pairs, last_id;
};

template <typename T, typename E>
__global__ void quantdock_expand(const Arguments args) {
  using D = Decoder<T, E>;
  const int lane = threadIdx.x % 32, task = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (task >= args.tiles) return;
  const int line = task / args.units, unit = task % args.units;
  const int id = args.ids ? min(max(args.ids[line], 0ll), args.last_id + 0ll) : line * TILE_ROWS;
  const int tile = id / TILE_ROWS * args.units + unit;
  const Constants constants = *args.constants;
  const float* divisors = args.divisors + id / TILE_ROWS * TILE_ROWS + lane / 4;
  const float gains[2] = {
      D::ROW_FACTORS ? D::row_gain(divisors[0], constants.gain) : constants.gain,
      D::ROW_FACTORS ? D::row_gain(divisors[8], constants.gain) : constants.gain};
  typename D::Codes codes;
  codes.read(args.codes + u64(tile) * D::CODE_BYTES, lane);
  UNROLL for (int step = 0; step < STEPS; ++step) {
    typename D::Group group;
    group.read(args.groups + u64(tile) * D::GROUP_BYTES, step / D::GROUP_STEPS, lane);
    u32 a[4];
    codes.decode(a, step, group, constants);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float scale = D::UNGROUPED ? 1 : group.scale[i % 2], gain = gains[i % 2];
      const auto weight = [&](u16 level) {
        if constexpr (D::DECODING != OFFSETS) return widen<T>(level) * scale * gain;
        else return (widen<T>(level) * scale + group.offset[i % 2]) * gain;
      };
      const int row = i % 2 * 8 + lane / 4, pair = (unit * STEPS + step) * 8 + i / 2 * 4 + lane % 4;
      if (pair < args.pairs && (!args.ids || row == id % TILE_ROWS))
        args.dense[u64(args.ids ? line : id + row) * args.pairs + pair] =
            make_pair<T>(weight(a[i]), weight(a[i] >> 16));
    }
  }
}
