// Decode tiles in float16, mix them as round_inputs.cu mixes the inputs, and round them to int8
// under one step for each row. One warp takes one tile.
#include "decoders/decoder.cuh"
#include "eight_bit/mixing.cuh"
#include "ptx/barriers.cuh"
#include "ptx/mma.cuh"

using T = F16;

struct Arguments {
  const u8* codes;
  const u8* groups;
  const Constants* constants;
  const float* divisors;  // take each row of the tiles to units of its step
  uint4* bytes;           // [rows, 128 * units], each 32 rows in the order of integers.cu
  int tiles, units, columns;
};

// Four weights. Adding 1536 leaves the nearest integer in each low byte.
INLINE u32 to_bytes(u32 low, u32 high) {
  return __byte_perm(add_pairs<T>(low, 0x66006600), add_pairs<T>(high, 0x66006600), 0x6420);
}

// The signs and the rounds within an octet, for both of a lane's rows, as a product with an 8 x 8
// matrix. It is exact on levels. Padding decodes to anything, so its rows of the matrix are zero.
INLINE void mix_octet(u32& upper, u32& lower, int octet, u32 lane, int columns) {
  const u32 quarter = lane % 4, output = lane / 4;
  const u32 hadamard =
      __popc(2 * quarter & output) % 2 * 0x80008000 ^ output << 31 ^ power_pair<T>(0);
  const int left = columns - 2 * int(quarter);
  const u32 real = left > 8 * octet + 1 ? ~0u : left > 8 * octet ? 0xffff : 0;
  mma_in_place(upper, lower, (hadamard ^ signs(octet, quarter)) & real);
}

INLINE void mix_steps(u32 (&pairs)[2 * STEPS]) {
  UNROLL for (int distance = 2; distance < 2 * STEPS; distance *= 2)
    UNROLL for (int i = 0; i < 2 * STEPS; ++i)
      if (!(i & distance)) {
        const u32 low = pairs[i], high = pairs[i + distance];
        pairs[i] = add_pairs<T>(low, high), pairs[i + distance] = subtract_pairs<T>(low, high);
      }
}

template <typename E>
__global__ void __launch_bounds__(256) quantdock_round_weights(const Arguments args) {
  using D = Decoder<T, E>;
  const u32 lane = threadIdx.x % 32, tile = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (tile >= args.tiles) return;  // never a whole block
  const u32 first_row = tile / args.units * TILE_ROWS + lane / 4, unit = tile % args.units;
  const Constants constants = *args.constants;
  typename D::Codes codes;
  codes.read(args.codes + u64(tile) * D::CODE_BYTES, lane);
  typename D::Group group;
  u32 scales[2], pairs[2][2 * STEPS];  // of the lane's two rows, eight columns apart
  UNROLL for (int step = 0; step < STEPS; ++step) {
    if (step % D::GROUP_STEPS == 0) {
      group.read(args.groups + u64(tile) * D::GROUP_BYTES, step / D::GROUP_STEPS, lane);
      UNROLL for (int row = 0; row < 2; ++row) {
        const float exact = group.scale[row] * args.divisors[first_row + 8 * row];
        const float scale = fmaxf(-60000, fminf(60000, exact));  // a group of zeros may have any
        scales[row] = make_pair<T>(scale, scale);
      }
    }
    u32 a[4];
    codes.decode(a, step, group, constants);
    UNROLL for (int i = 0; i < 2; ++i)
      mix_octet(a[2 * i], a[2 * i + 1], 2 * step + i, lane, args.columns - TILE_COLUMNS * unit);
    UNROLL for (int row = 0; row < 2; ++row) {  // with the round between the step's two octets
      const u32 low = multiply_pairs<T>(a[row], scales[row]);
      pairs[row][2 * step] = fma_pairs<T>(a[row + 2], scales[row], low);
      pairs[row][2 * step + 1] = fma_pairs<T>(a[row + 2], scales[row] ^ 0x80008000, low);
    }
  }
  await_previous_kernel();
  admit_next_kernel();
  UNROLL for (int row = 0; row < 2; ++row) {
    mix_steps(pairs[row]);
    const u32 output = first_row + 8 * row;
    const u32 place = output & ~30u | (output & 6) << 2 | (output & 24) >> 2;
    store_unit(args.bytes + (u64(place) * args.units + unit) * 8, lane % 4,
               [&](int step) { return to_bytes(pairs[row][2 * step], pairs[row][2 * step + 1]); });
  }
}
