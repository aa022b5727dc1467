// Decode tiles into a dense matrix, for cuBLAS. One warp takes one tile.
#include "decode.cuh"

struct Arguments {
  const u8* codes;
  const u8* groups;
  const Constants* constants;
  const float* divisors;  // ROW_FACTORS: one for each row of the tiles
  u32* dense;  // [16 * tiles / units, 128 * units], in pairs
  int tiles, units;
};

extern "C" __global__ void quantdock_expand(const Arguments args) {
  const int lane = threadIdx.x % 32, tile = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (tile >= args.tiles) return;
  const Constants constants = *args.constants;
  const u64 pitch = args.units * (TILE_COLUMNS / 2);
  u32* const corner = args.dense + (tile / args.units * TILE_ROWS + lane / 4) * pitch +
                      tile % args.units * (TILE_COLUMNS / 2) + lane % 4;
  const float* divisors = args.divisors + tile / args.units * TILE_ROWS + lane / 4;
  const float gains[2] = {ROW_FACTORS ? row_gain(divisors[0], constants.gain) : constants.gain,
                          ROW_FACTORS ? row_gain(divisors[8], constants.gain) : constants.gain};
  Codes codes;
  codes.read(args.codes + u64(tile) * CODE_BYTES, lane);
  UNROLL for (int step = 0; step < STEPS; ++step) {
    Group group;
    group.read(args.groups + u64(tile) * GROUP_BYTES, step / GROUP_STEPS, lane);
    u32 a[4];
    decode(a, codes, step, group, constants);
    UNROLL for (int i = 0; i < 4; ++i) {
      const float scale = UNGROUPED ? 1 : group.scale[i % 2], gain = gains[i % 2];
      corner[i % 2 * 8 * pitch + step * 8 + i / 2 * 4] =
          make_pair(widen(a[i]) * scale * gain, widen(a[i] >> 16) * scale * gain);
    }
  }
}
