// Requests' keys and values in the model's dtype, end to end, for a kernel that attends to long
// prompts. This step's tokens are copied as they came, if they are given.
#include "attention/mapper.cuh"
#include "ptx/barriers.cuh"

template <int BITS, int WIDTH>
INLINE void decode_octet(Octet& x, const u8* row, int side, const Octet& anchor) {
  using R = Row<BITS, WIDTH>;
  Span<BITS, 1> span;
  span.read(row + side * R::SIDE_BYTES, Mapper<WIDTH>::column() / 8);
  const u64 codes = span.words[0] | u64(span.words[1]) << 32;
  const u16 scale = ((const u16*)(row + R::TRAILER))[side];
  UNROLL for (int j = 0; j < 8; ++j) {
    const float level = u32(codes >> j * BITS & ((1 << BITS) - 1)) - R::CENTER;
    x[j] = level * widen<F16>(scale & 0x7fff) + (scale >> 15 ? anchor[j] : 0);
  }
}

// Here `tokens` counts those to expand, and `read_tokens` those that one side of `expanded` holds.
template <typename T, int BITS, int WIDTH>
__global__ void __launch_bounds__(2 * WIDTH, 256 / WIDTH)
    quantdock_attention_expand(const Arguments args) {
  using Map = Mapper<WIDTH>;
  const int head = blockIdx.y, side = Map::vector() / 8, column = Map::column();
  const Offsets<WIDTH>& offsets = ((const Offsets<WIDTH>*)args.offsets)[head];
  const Matrix<WIDTH> key_matrix(args, head, KEYS_BACK), value_matrix(args, head, VALUES_BACK);
  Octet mean, anchor;
  read_floats(mean, offsets.means[side] + column);
  read_floats(anchor, offsets.anchors[side] + column);
  await_previous_kernel();

  int request = 0;
  for (int first = blockIdx.x * 8; first < args.tokens; first += gridDim.x * 8) {
    const int index = min(first + Map::vector() % 8, args.tokens - 1);
    while (args.expanded_starts[request + 1] <= index) ++request;
    const int behind = args.expanded_starts[request + 1] - index;  // 1 for a request's last
    const int given = args.keys ? args.starts[request + 1] - args.starts[request] : 0;
    const int position = args.lengths[request] - behind;
    Octet x = {};
    if (behind > given && position >= 0) {
      const u8* row = row_of<BITS, WIDTH>(args, request, head, position);
      const uint2 trailer = *(const uint2*)(row + Row<BITS, WIDTH>::TRAILER);
      const u8* copy = copy_for<WIDTH>(args, head, trailer.y);
      if (behind <= given + args.recent && tags(tag_of<WIDTH>(copy), trailer))
        decode_octet<8, WIDTH>(x, copy, side, anchor);
      else decode_octet<BITS, WIDTH>(x, row, side, anchor);
    }
    Map::apply(x, key_matrix, value_matrix, offsets.gains[KEYS_BACK + side]);
    if (index != first + Map::vector() % 8 || column >= args.head_size) continue;
    UNROLL for (int j = 0; j < 8; ++j) x[j] += mean[j];
    uint4 pairs = make_pairs<T>(x);
    const int at = head * args.head_size + column;
    if (behind <= given) {
      const long long token = args.starts[request + 1] - behind;
      pairs = *(const uint4*)(at + (side ? args.values + token * args.value_stride
                                         : args.keys + token * args.key_stride));
    }
    const long long row = (long long)side * args.read_tokens + index;
    *(uint4*)(args.expanded + row * args.heads * args.head_size + at) = pairs;
  }
}
