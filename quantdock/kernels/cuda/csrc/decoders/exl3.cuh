// EXL3's trellis, as weight/exl3.py defines it.
//
// A step is one circular stream, of which each lane has a run of eight weights, the last of them
// lowest. With the runs of the lanes before it above it, it makes a number that holds its windows.
#pragma once
#include "decoders/group.cuh"
#include "decoders/words.cuh"

// Two windows' values as float16, with ExLlamaV3's own rounding.
template <int DECODING>
INLINE u32 hashed_pair(u32 first, u32 second) {
  u32 pair;
  if constexpr (DECODING == EXL3_MUL1 || DECODING == EXL3_AND_A_HALF) {
    const auto sum = [](u32 window) {  // 0x6400 makes it 1024 plus the sum of the bytes
      window *= 0x83dcd12du;
      asm("dp4a.u32.u32 %0, %0, 0x01010101, 0x6400;" : "+r"(window));
      return window;
    };
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair)
        : "r"(permute(sum(first), sum(second), 0x5410)), "r"(0x1eee1eee), "r"(0xc931c931));
  } else {
    const auto halves = [](u32 window) {
      window = DECODING == EXL3_MCG ? window * 0xcbac1fedu : window * 89226354u + 64248484u;
      asm("lop3.b32 %0, %0, 0x8fff8fff, %1, 0x6a;" : "+r"(window) : "r"(0x3b603b60));
      return window;
    };
    asm("{.reg .f16 a, b, c, d; mov.b32 {a, b}, %1; mov.b32 {c, d}, %2;"
        "add.rn.f16 a, a, b; add.rn.f16 c, c, d; mov.b32 %0, {a, c};}"
        : "=r"(pair) : "r"(halves(first)), "r"(halves(second)));
  }
  return pair;
}

// A run is BITS bytes, and a lane's runs lie together.
template <int BITS>
struct WholeBitWindows {
  static constexpr int WORDS = 2 * BITS, NUMBER_BYTES = (7 * BITS + 16 + 7) / 8;
  static constexpr int SOURCES = (NUMBER_BYTES + BITS - 1) / BITS;
  Words<BITS> lanes[SOURCES];

  INLINE void read(const u8* tile, u32 lane) {
    UNROLL for (int back = 0; back < SOURCES; ++back) lanes[back].read(tile, (lane - back) % 32);
  }

  // Four bytes of a step's number. All but the permutes fold away, one for each word after the
  // first.
  INLINE u32 word(int step, int index) const {
    u32 gathered = 0, joining = 0, selectors = 0;
    int sources = 0, last = -1;
    UNROLL for (int i = 0; i < 4; ++i) {
      const int byte = 4 * index + i;
      if (byte >= NUMBER_BYTES) break;
      const int back = byte / BITS, at = step * BITS + byte % BITS, source = back * WORDS + at / 4;
      if (source != last) {
        if (++sources > 2)
          gathered = permute(gathered, joining, selectors), selectors = 0x3210 & (1 << 4 * i) - 1;
        (sources == 1 ? gathered : joining) = lanes[back].words[at / 4];
        last = source;
      }
      selectors |= (at % 4 + (sources > 1 ? 4 : 0)) << 4 * i;
    }
    const u32 used = (1 << 4 * min(4, NUMBER_BYTES - 4 * index)) - 1;
    return selectors == (0x3210 & used) ? gathered : permute(gathered, joining, selectors);
  }

  // Windows that lie whole bytes apart share a shift.
  INLINE u32 window(int step, int place) const {
    const int bit = (7 - place) * BITS, byte = bit % 32 / 8;
    const int shift = bit % 8 + (byte == 3 ? 24 : 0);
    const u32 low = word(step, bit / 32);
    const bool crosses = shift > 0 && 4 * (bit / 32 + 1) < NUMBER_BYTES;
    const u32 near = crosses ? __funnelshift_r(low, word(step, bit / 32 + 1), shift) : low >> shift;
    return permute(near, 0, 0x4410 + byte % 3 * 0x11);
  }
};

// A run is no whole number of bytes, so the streams keep their words, with four steps' side by
// side. A lane reads the words around its run and shifts them by an amount of its own.
template <int BITS>
struct HalfBitWindows {
  static constexpr int RUN = 8 * BITS + 4;  // bits of a lane, and so also words of a step
  static constexpr int TOP = RUN - BITS - 16;  // the bit at which the number's highest 32 start
  static constexpr int PAIRS = TOP > 3 ? 2 : 1;  // shifts of up to 28 leave room for 3 more
  u32 words[PAIRS][2][STEPS], shifts[PAIRS];

  INLINE void read(const u8* tile, u32 lane) {
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      const u32 end = (lane + 1) * RUN - pair * TOP;
      shifts[pair] = -end % 32;
      UNROLL for (int back = 0; back < 2; ++back) {
        const u32 at = end <= 32 * back ? RUN - 1 : (end - 1) / 32 - back;
        UNROLL for (int four = 0; four < STEPS / 4; ++four)
          *(uint4*)(words[pair][back] + 4 * four) = ((const uint4*)tile)[four * RUN + at];
      }
    }
  }

  INLINE u32 window(int step, int place) const {
    const int bit = RUN - (place + 1) * RUN / 8;
    const bool high = TOP > 0 && (bit > 16 || (bit >= TOP && (bit - TOP) % 8 == 0));
    const int pair = high * (PAIRS - 1), within = bit - high * TOP;
    const u32 near = __funnelshift_r(words[pair][0][step], words[pair][1][step],
                                     shifts[pair] + (high - pair) * TOP);
    return permute(near >> within % 8, 0, 0x4410 + within / 8 * 0x11);
  }
};

template <typename T, typename E>
struct Exl3Codes
    : Either<E::DECODING == EXL3_AND_A_HALF, HalfBitWindows<E::BITS>, WholeBitWindows<E::BITS>> {
  INLINE void decode(u32 (&a)[4], int step, const Group<T, E>&, const Constants&) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int place = i % 2 * 4 + i / 2 * 2;
      const u32 pair =
          hashed_pair<E::DECODING>(this->window(step, place), this->window(step, place + 1));
      a[i] = T::IS_BF16 ? make_pair<T>(widen<F16>(pair), widen<F16>(pair >> 16)) : pair;
    }
  }
};
