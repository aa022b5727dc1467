// A token's row in the cache, as quantdock/cache/rows.py describes it, and its copy in 8 bits.
#pragma once
#include "attention/arguments.cuh"
#include "ptx/numbers.cuh"
#include "ptx/warp.cuh"

template <int BITS, int WIDTH>
struct Row {
  static constexpr int SIDE_BYTES = WIDTH * BITS / 8, TRAILER = 2 * SIDE_BYTES;
  static constexpr int TAG = TRAILER + 8;  // only in a copy: the trailer of the row that it copies
  static constexpr int BYTES = BITS == 8 ? TAG + 8 : TAG, TILE_BYTES = TILE * BYTES;
  static constexpr float CENTER = ((1 << BITS) - 1) / 2.f;
};

template <int BITS, int WIDTH>
INLINE u8* tile_in_block(const Arguments& args, long long block, int head, int tile) {
  return args.pages + 16 * (block * args.block_stride + (long long)head * args.head_stride) +
         tile * Row<BITS, WIDTH>::TILE_BYTES;
}

template <int BITS, int WIDTH>
INLINE const u8* tile_of(const Arguments& args, int request, int head, int tile) {
  const int block = args.table[(long long)request * args.table_stride + tile / args.block_tiles];
  return tile_in_block<BITS, WIDTH>(args, block, head, tile % args.block_tiles);
}

template <int BITS, int WIDTH>
INLINE const u8* row_of(const Arguments& args, int request, int head, int position) {
  return tile_of<BITS, WIDTH>(args, request, head, position / TILE) +
         position % TILE * Row<BITS, WIDTH>::BYTES;
}

// Tickets are odd, so that 0 can stand for none. They start again only after a whole round.
INLINE u32 take_ticket(const Arguments& args, int head) {
  return 2 * atomicInc(args.tickets + head, (1u << 31) / args.capacity * args.capacity - 1) + 1;
}

template <int WIDTH>
INLINE u8* copy_for(const Arguments& args, int head, u32 ticket) {
  return args.copies +
         ((long long)head * args.capacity + ticket / 2 % args.capacity) * Row<8, WIDTH>::BYTES;
}

template <int WIDTH>
INLINE uint2 tag_of(const u8* copy) { return *(const uint2*)(copy + Row<8, WIDTH>::TAG); }

INLINE bool tags(uint2 tag, uint2 trailer) {
  return trailer.y % 2 & tag.x == trailer.x & tag.y == trailer.y;
}

template <int WIDTH>
INLINE u8* fresh_row(const Arguments& args, int token, int head) {
  return args.fresh + ((long long)token * args.heads + head) * Row<8, WIDTH>::BYTES;
}

// Code j of an octet starts at this bit of a byte.
template <int BITS>
INLINE constexpr int shift_of(int j) { return j * BITS % 8; }

// Some octets of codes in a lane's registers.
template <int BITS, int OCTETS>
struct Span {
  static constexpr int BYTES = OCTETS * BITS, WORDS = (BYTES + 3) / 4;
  u32 words[WORDS + 1] = {};

  INLINE void read(const u8* side, int index) {
    const int at = index * BYTES;
    if constexpr (BYTES % 8 == 0) {
      UNROLL for (int i = 0; i < WORDS; i += 2) {
        const uint2 two = *(const uint2*)(side + at + 4 * i);
        words[i] = two.x, words[i + 1] = two.y;
      }
    } else {
      constexpr int OVERHANG = BYTES % 4 == 0 ? 0 : BYTES % 2 ? 3 : 2;
      UNROLL for (int i = 0; i < (BYTES + OVERHANG + 3) / 4; ++i)
        words[i] = ((const u32*)side)[at / 4 + i];
      if constexpr (OVERHANG > 0) {
        UNROLL for (int i = 0; i < WORDS; ++i)
          words[i] = __funnelshift_r(words[i], words[i + 1], at % 4 * 8);
      }
    }
  }

  // A word that holds all of the code, and the two of its bytes that do, as __byte_perm names them.
  INLINE uint2 window(int octet, int j) const {
    const int byte = octet * BITS + j * BITS / 8;
    if (byte % 4 == 3 && BITS == 3 && j < 6)
      return make_uint2(__funnelshift_r(words[byte / 4], words[byte / 4 + 1], 24), 0x10);
    return make_uint2(words[byte / 4], byte % 4 | (byte + 1) % 4 << 4);
  }

  // Code j of two octets as subnormal float16 numbers, which tensor cores take at full speed:
  // each is the code times 2^(shift_of(j) - 24). So no arithmetic is spent on decoding.
  INLINE u32 pair(int octet, const Span& other, int other_octet, int j) const {
    const uint2 low = window(octet, j), high = other.window(other_octet, j);
    const u32 mask = ((1 << BITS) - 1) << shift_of<BITS>(j);
    return __byte_perm(low.x, high.x, low.y | (high.y + 0x44) << 8) & mask * 0x10001u;
  }
};

constexpr float SUBNORMAL_GAIN = 1 << 24;
