// One warp's running attention for ROWS queries, a tile at a time.
// Codes are the A operand of both products, so that few queries waste little: the scores are
// keys x queries, and the sums are values.T x weights.
#pragma once
#include "attention/rows.cuh"
#include "ptx/mma.cuh"

// A weight may reach 2^SLACK before the sums are rescaled, which so becomes rare.
constexpr float SLACK = 4;

// The token in a row of the first product. This order spreads the reads over shared memory's banks.
INLINE int token_in(int row) { return row & 5 | (row & 2) << 2 | (row & 8) >> 2; }

// What a warp leaves for its block to merge.
template <int ROWS, int WIDTH>
struct Outcome {
  alignas(16) float sums[ROWS][WIDTH + 4];
  float peaks[ROWS], totals[ROWS], anchored[ROWS];
};

template <int ROWS, int WIDTH>
struct Running {
  static constexpr int N = ROWS / 8, STEPS = WIDTH / 16;
  // A lane has two tokens' scores for the queries 8 n + 2 (lane % 4) + c.
  typedef float Scores[N][4];

  u32 queries[N][STEPS][2];
  QueryNote notes[N][2];
  float sums[N][STEPS][4] = {};
  float centres[N][4] = {};  // what the codes' offset has added to every sum
  float peaks[N][2], totals[N][2] = {}, anchored[N][2] = {};

  static INLINE int row(int n, int c) { return 8 * n + threadIdx.x % 4 * 2 + c; }

  // A step of the first product takes codes 2 i and 2 i + 1 from two of a lane's octets.
  template <typename Index>
  INLINE Running(const Arguments& args, Index index_of) {
    UNROLL for (int n = 0; n < N; ++n) {
      const u16* query = args.mapped_queries + index_of(8 * n + threadIdx.x % 32 / 4) * WIDTH;
      const uint4* octets = (const uint4*)query + threadIdx.x % 4 * (WIDTH / 32);
      UNROLL for (int two = 0; two < WIDTH / 64; ++two) {
        const uint4 a = octets[2 * two], b = octets[2 * two + 1];
        const u32 low[] = {a.x, a.y, a.z, a.w}, high[] = {b.x, b.y, b.z, b.w};
        UNROLL for (int j = 0; j < 8; ++j)
          queries[n][4 * two + j / 2][j % 2] =
              __byte_perm(low[j / 2], high[j / 2], j % 2 ? 0x7632 : 0x5410);
      }
      UNROLL for (int c = 0; c < 2; ++c)
        notes[n][c] = args.notes[index_of(row(n, c))], peaks[n][c] = NOTHING;
    }
  }

  // From 8-bit codes to these, which come shifted.
  template <int BITS>
  INLINE void shift_for() {
    UNROLL for (int n = 0; n < N; ++n)
      UNROLL for (int j = 0; j < 2 * STEPS; ++j) {
        const int shift = shift_of<BITS>(j % 8);
        if (shift == 0) continue;
        u32& pair = queries[n][j / 2][j % 2];
        pair = multiply_pairs<F16>(pair, power_pair<F16>(-shift));
        UNROLL for (int c = 0; c < 2; ++c) sums[n][j / 2][j % 2 * 2 + c] *= 1 << shift;
      }
  }

  // `row_at` gives the row of a token of the tile. `adjust` may change or mask the scores, and must
  // make finite the values' scales where they may be garbage.
  template <int BITS, typename RowAt, typename Adjust>
  INLINE void absorb(RowAt row_at, Adjust adjust) {
    using R = Row<BITS, WIDTH>;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    Span<BITS, WIDTH / 32> keys[2];
    Span<BITS, WIDTH / 64> values[4];
    u32 scales[2];
    UNROLL for (int s = 0; s < 2; ++s) {
      const u8* row = row_at(token_in(g + 8 * s));
      keys[s].read(row, t);
      scales[s] = *(const u32*)(row + R::TRAILER);
    }
    UNROLL for (int i = 0; i < 4; ++i)
      values[i].read(row_at(token_in(2 * t + i % 2 + i / 2 * 8)) + R::SIDE_BYTES, g);

    Scores halves[2] = {}, scores;  // two chains of products, each half as long
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const int octet = step / 4 * 2, j = step % 4 * 2;
      u32 a[4];
      UNROLL for (int i = 0; i < 4; ++i)
        a[i] = keys[i % 2].pair(octet, keys[i % 2], octet + 1, j + i / 2);
      UNROLL for (int n = 0; n < N; ++n)
        mma<F16>(halves[N == 1 ? step % 2 : 0][n], a, queries[n][step]);
    }
    float value_scales[2];
    UNROLL for (int s = 0; s < 2; ++s) {
      const float key_scale = fabsf(widen<F16>(scales[s]));
      value_scales[s] = fabsf(widen<F16>(scales[s] >> 16));
      UNROLL for (int n = 0; n < N; ++n)
        UNROLL for (int c = 0; c < 2; ++c) {
          const QueryNote& note = notes[n][c];
          const float product =
              N == 1 ? halves[0][n][2 * s + c] + halves[1][n][2 * s + c] : halves[0][n][2 * s + c];
          scores[n][2 * s + c] = key_scale * (product * note.gain - R::CENTER * note.sum) +
                                 (scales[s] & 0x8000 ? note.from_anchor : note.from_mean);
        }
    }
    adjust(scores, value_scales);
    raise_peaks(scores);

    u32 weights[N][2];
    const u32 centre = make_pair<F16>(R::CENTER, R::CENTER);
    const u32 all_centres[] = {centre, centre, centre, centre};
    UNROLL for (int n = 0; n < N; ++n) {
      UNROLL for (int s = 0; s < 2; ++s) {
        float scaled[2];
        UNROLL for (int c = 0; c < 2; ++c) {
          const float weight = power_of_two(scores[n][2 * s + c] - peaks[n][c]);
          totals[n][c] += weight;
          if (scales[s] >> 31) anchored[n][c] += weight;
          scaled[c] = weight * value_scales[s];
        }
        weights[n][s] = transpose_fragment(make_pair<F16>(scaled[0], scaled[1]));
      }
      mma<F16>(centres[n], all_centres, weights[n]);
    }
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const int octet = step / 4, j = step % 4 * 2;
      u32 a[4];
      UNROLL for (int i = 0; i < 4; ++i)
        a[i] = values[i / 2 * 2].pair(octet, values[i / 2 * 2 + 1], octet, j + i % 2);
      UNROLL for (int n = 0; n < N; ++n) mma<F16>(sums[n][step], a, weights[n]);
    }
  }

  INLINE void raise_peaks(const Scores& scores) {
    bool too_high = false;
    UNROLL for (int i = 0; i < 2 * N; ++i)
      too_high |=
          fmaxf(scores[i / 2][i % 2], scores[i / 2][i % 2 + 2]) - peaks[i / 2][i % 2] > SLACK;
    if (!__any_sync(ALL_LANES, too_high)) return;
    UNROLL for (int n = 0; n < N; ++n)
      UNROLL for (int c = 0; c < 2; ++c) {
        const float peak =
            fmaxf(peaks[n][c], max_over<4, 32>(fmaxf(scores[n][c], scores[n][c + 2])));
        const float shrink = power_of_two(peaks[n][c] - peak);
        peaks[n][c] = peak;
        totals[n][c] *= shrink, anchored[n][c] *= shrink, centres[n][c] *= shrink;
        UNROLL for (int i = 0; i < 2 * STEPS; ++i) sums[n][i / 2][i % 2 * 2 + c] *= shrink;
      }
  }

  template <int BITS>
  INLINE void leave(Outcome<ROWS, WIDTH>& outcome) const {
    const int g = threadIdx.x % 32 / 4;
    UNROLL for (int n = 0; n < N; ++n)
      UNROLL for (int c = 0; c < 2; ++c) {
        const int r = row(n, c);
        const auto sum = [&](int j) {
          return sums[n][j / 2][j % 2 * 2 + c] * (SUBNORMAL_GAIN / (1 << shift_of<BITS>(j % 8))) -
                 centres[n][c];
        };
        UNROLL for (int j = 0; j < 2 * STEPS; j += 4)
          *(float4*)&outcome.sums[r][g * 2 * STEPS + j] =
              make_float4(sum(j), sum(j + 1), sum(j + 2), sum(j + 3));
        const float total = sum_over<4, 32>(totals[n][c]), share = sum_over<4, 32>(anchored[n][c]);
        if (g == 0)
          outcome.peaks[r] = peaks[n][c], outcome.totals[r] = total, outcome.anchored[r] = share;
      }
  }
};
