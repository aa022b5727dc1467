// Before attention: some blocks map, round and store keys and values, and the others map queries.
#include "attention/mapper.cuh"
#include "ptx/barriers.cuh"

constexpr float LARGEST_SCALE = 4000;  // times a weight of up to 16, it must fit float16

// An octet's codes as one number, and its side's scale.
struct Rounded {
  u64 codes;
  float scale;
};

template <int BITS>
INLINE void round_to_levels(Octet& levels, const Octet& x, float step) {
  constexpr float TOP = (1 << BITS) - 1, WHOLE = 1 << 23;
  const float stretch = reciprocal(step * TOP);
  UNROLL for (int j = 0; j < 8; ++j)
    levels[j] =
        __fadd_rn(__fmaf_rn(__saturatef(x[j] * stretch + .5f), TOP, WHOLE), -WHOLE) - TOP / 2;
}

template <int BITS>
INLINE u64 codes_of(const Octet& levels) {
  constexpr float CENTER = ((1 << BITS) - 1) / 2.f, WHOLE = 1 << 23;
  u64 codes = 0;
  UNROLL for (int j = 0; j < 8; ++j)
    codes |= u64(__float_as_uint(__fadd_rn(levels[j] + CENTER, WHOLE)) & 255) << j * BITS;
  return codes;
}

// As round_vectors in quantdock/cache/rows.py.
template <int BITS, int WIDTH>
INLINE Rounded round_vector(const Octet& x) {
  using Map = Mapper<WIDTH>;
  constexpr float STEP = BITS == 2 ? .9957f : BITS == 3 ? .586f : .3352f;
  const float energy = Map::dot(x, x) + 1e-30f, usual = STEP * sqrtf(energy / WIDTH);
  Octet levels;
  float best = -1, best_step = usual, best_product = 0;
  UNROLL for (int i = 0; i < 4; ++i) {
    const float step = usual * (.85f + .1f * i);
    round_to_levels<BITS>(levels, x, step);
    const float product = Map::dot(levels, x);
    const float explained = product * product * reciprocal(Map::dot(levels, levels));
    if (explained > best) best = explained, best_step = step, best_product = product;
  }
  round_to_levels<BITS>(levels, x, best_step);
  return {codes_of<BITS>(levels), energy * reciprocal(best_product + 1e-15f)};
}

template <int WIDTH>
INLINE Rounded round_copy(const Octet& x) {
  const float step = Mapper<WIDTH>::peak(x) / 127.5f;
  Octet levels;
  round_to_levels<8>(levels, x, step);
  return {codes_of<8>(levels), step};
}

INLINE u16 signed_scale(float scale, bool anchored) {
  return make_pair<F16>(fminf(fabsf(scale), LARGEST_SCALE), 0) | anchored << 15;
}

template <int BITS, int WIDTH>
INLINE void store_side(u8* row, int side, u64 codes, u16 scale) {
  using R = Row<BITS, WIDTH>;
  const int octet = Mapper<WIDTH>::column() / 8;
  u8* at = row + side * R::SIDE_BYTES + octet * BITS;
  if constexpr (BITS == 3) at[0] = codes, at[1] = codes >> 8, at[2] = codes >> 16;
  else *(Either<BITS == 8, u64, Either<BITS == 4, u32, u16>>*)at = codes;
  if (octet == 0) ((u16*)(row + R::TRAILER))[side] = scale;
}

// Whether a token is among the last `kept` of its request.
template <int WIDTH>
INLINE bool is_kept(const Arguments& args, int token) {
  constexpr int LANES = Mapper<WIDTH>::LANES;
  bool found = false;
  for (int request = threadIdx.x % LANES; request < args.requests; request += LANES)
    found |= u32(args.starts[request + 1] - 1 - token) < u32(args.kept);
  return max_over<1, LANES>(found);
}

template <typename T, int BITS, int WIDTH>
INLINE void write_rows(const Arguments& args, int head, const Offsets<WIDTH>& offsets) {
  using Map = Mapper<WIDTH>;
  __shared__ u32 tickets[8];
  const int side = Map::vector() / 8, place = Map::vector() % 8, column = Map::column();
  const Matrix<WIDTH> key_matrix(args, head, KEYS), value_matrix(args, head, VALUES);
  const float gain = offsets.gains[side];
  Octet mean, anchor;
  read_floats(mean, offsets.means[side] + column);
  read_floats(anchor, offsets.anchors[side] + column);
  const float halfway = Map::dot(anchor, anchor) / 2;
  await_previous_kernel();
  admit_next_kernel();  // no sooner: attend.cu reads the batch before it waits

  for (int first = blockIdx.x * 8; first < args.tokens; first += args.writers * 8) {
    const int token = min(first + place, args.tokens - 1);
    const bool exists = token == first + place;
    const long long slot = exists ? args.slots[token] : -1;
    const u16* from = side ? args.values + (long long)token * args.value_stride
                           : args.keys + (long long)token * args.key_stride;
    Octet x;
    read_octet<T>(x, from + head * args.head_size + column, column < args.head_size);
    const bool kept = is_kept<WIDTH>(args, token) && slot >= 0, leads = side == 0 && column == 0;
    u32 ticket = kept && leads ? take_ticket(args, head) : 0;

    UNROLL for (int j = 0; j < 8; ++j) x[j] -= mean[j];
    Map::apply(x, key_matrix, value_matrix, gain);
    const bool anchored = Map::dot(x, anchor) > halfway;
    UNROLL for (int j = 0; j < 8; ++j) x[j] -= anchored ? anchor[j] : 0;
    const Rounded packed = round_vector<BITS, WIDTH>(x);
    const u16 scale = signed_scale(packed.scale, anchored);
    if (leads) tickets[place] = ticket;
    __syncthreads();
    ticket = tickets[place];

    if (slot >= 0) {
      const u32 tile = slot / TILE, tiles = args.block_tiles;
      u8* row = tile_in_block<BITS, WIDTH>(args, tile / tiles, head, tile % tiles) +
                slot % TILE * Row<BITS, WIDTH>::BYTES;
      store_side<BITS, WIDTH>(row, side, packed.codes, scale);
      if (leads) ((u32*)(row + Row<BITS, WIDTH>::TRAILER))[1] = ticket;
    }
    const bool is_read = args.fresh && exists && token < args.read_tokens;
    if (!__any_sync(ALL_LANES, kept || is_read)) continue;
    const Rounded fine = round_copy<WIDTH>(x);
    const u16 fine_scale = signed_scale(fine.scale, anchored);
    if (is_read)
      store_side<8, WIDTH>(fresh_row<WIDTH>(args, token, head), side, fine.codes, fine_scale);
    if (kept) {
      u8* copy = copy_for<WIDTH>(args, head, ticket);
      store_side<8, WIDTH>(copy, side, fine.codes, fine_scale);
      if (column == 0) ((u16*)(copy + Row<8, WIDTH>::TAG))[side] = scale;
      if (leads) ((u32*)(copy + Row<8, WIDTH>::TAG))[1] = ticket;
    }
  }
}

template <typename T, int WIDTH>
INLINE void map_queries(const Arguments& args, int head, const Offsets<WIDTH>& offsets) {
  using Map = Mapper<WIDTH>;
  constexpr float PEAK = 1024;  // leaves room below, since attend.cu divides by up to 2^7
  const int column = Map::column(), rows = args.read_tokens * args.group;
  const Matrix<WIDTH> matrix(args, head, QUERIES);
  const float gain = offsets.gains[QUERIES], scale = args.scale * LOG2_E;
  Octet mean, anchor;
  read_floats(mean, offsets.means[KEYS] + column);
  read_floats(anchor, offsets.anchors[KEYS] + column);
  await_previous_kernel();
  admit_next_kernel();

  const int blocks = gridDim.x - args.writers;
  for (int first = (blockIdx.x - args.writers) * 16; first < rows; first += blocks * 16) {
    const int row = min(first + Map::vector(), rows - 1), token = row / args.group;
    const int query_head = head * args.group + row % args.group;
    const u16* from =
        args.queries + (long long)token * args.query_stride + query_head * args.head_size;
    Octet x;
    read_octet<T>(x, from + column, column < args.head_size);
    const float from_mean = Map::dot(x, mean) * scale;
    Map::apply(x, matrix, matrix, gain);
    const float from_anchor = from_mean + Map::dot(x, anchor) * scale;
    const float unit = Map::peak(x) / PEAK, stretch = reciprocal(unit);
    UNROLL for (int j = 0; j < 8; ++j) x[j] *= stretch;
    const uint4 pairs = make_pairs<F16>(x);
    const u32 words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
    float sum = 0;  // of the rounded numbers, so that it centres the codes exactly
    UNROLL for (int j = 0; j < 8; ++j) sum += widen<F16>(words[j / 2] >> j % 2 * 16);
    sum = sum_over<1, Map::LANES>(sum);
    if (row != first + Map::vector()) continue;
    const long long index = (long long)token * args.heads * args.group + query_head;
    *(uint4*)(args.mapped_queries + index * WIDTH + column) = pairs;
    if (column) continue;
    args.notes[index] = {unit * scale * SUBNORMAL_GAIN, unit * scale * sum, from_mean, from_anchor};
    args.parts[index] = {0, 0};  // as it stays for padding
  }
}

template <typename T, int BITS, int WIDTH>
__global__ void __launch_bounds__(2 * WIDTH, 256 / WIDTH)
    quantdock_attention_prepare(const Arguments args) {
  const int head = blockIdx.y;
  const Offsets<WIDTH>& offsets = ((const Offsets<WIDTH>*)args.offsets)[head];
  if (blockIdx.x < args.writers) write_rows<T, BITS, WIDTH>(args, head, offsets);
  else map_queries<T, WIDTH>(args, head, offsets);
}
