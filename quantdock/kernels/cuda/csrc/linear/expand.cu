// Decode tiles into a dense matrix, for cuBLAS. One warp takes one tile.
#include "decoders/decoder.cuh"

struct Arguments {
  const u8* codes;
  const u8* groups;
  const Constants* constants;
  const float* divisors;  // ROW_FACTORS: one for each row of the tiles
  u32* dense;  // [16 * tiles / units, 128 * units], in pairs
  int tiles, units;
};

template <typename T, typename E>
__global__ void quantdock_expand(const Arguments args) {
  using D = Decoder<T, E>;
  const int lane = threadIdx.x % 32, tile = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (tile >= args.tiles) return;
  const Constants constants = *args.constants;
  const u64 pitch = args.units * (TILE_COLUMNS / 2);
  u32* const corner = args.dense + (tile / args.units * TILE_ROWS + lane / 4) * pitch +
                      tile % args.units * (TILE_COLUMNS / 2) + lane % 4;
  const float* divisors = args.divisors + tile / args.units * TILE_ROWS + lane / 4;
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
      corner[i % 2 * 8 * pitch + step * 8 + i / 2 * 4] =
          make_pair<T>(weight(a[i]), weight(a[i] >> 16));
    }
  }
}
