// What the kernels of a low-bit KV cache are given. launches.py fills it in the same order.
#pragma once
#include "parts/softmax.cuh"

constexpr int TILE = 16;  // tokens

enum { KEYS, VALUES };                                 // a row's two sides
enum { QUERIES = 2, KEYS_BACK, VALUES_BACK, MATRICES };  // a head's matrices, after those two

// The rest of a head's maps. A matrix is stored over its gain.
template <int WIDTH>
struct Offsets {
  float means[2][WIDTH], anchors[2][WIDTH], gains[8];
};

// A score, in powers of two, is a key's scale times its codes' product with the stored query,
// centred, plus the product with the point that the key was measured from.
struct alignas(16) QueryNote {
  float gain, sum, from_mean, from_anchor;
};

// Where the partial results of a query lie, `item_rows` apart.
struct alignas(8) Parts {
  int first, count;
};

struct Arguments {
  const u16 *queries, *keys, *values;  // [tokens, heads, head size]
  u16* output;
  u8* pages;
  const long long* slots;  // of each token; negative for padding
  const int* starts;       // each request's first token, and one more
  const int* lengths;      // cached positions, this step's included
  const int* table;
  const int* ends;  // optional: each token also sees up to this position, as in an image
  const u16* matrices;
  const void* offsets;
  u8* copies;    // [cached heads, capacity] rows of 8 bits, used in turn
  u32* tickets;  // [cached heads]: how many were given out
  const float* slopes;  // optional, one for each head
  const void* sinks;    // likewise, in the model's dtype unless `wide_sinks`

  // Scratch, for the first `read_tokens` tokens.
  u8* fresh;  // optional: their rows in 8 bits
  u16* mapped_queries;
  QueryNote* notes;
  Parts* parts;
  u16* partials;
  float* log_totals;

  // For expand.cu.
  const int* expanded_starts;
  u16* expanded;

  int tokens, requests;            // to write
  int read_tokens, read_requests;  // the first of those, to attend for
  int heads, group, head_size;     // cached heads, and query heads for each
  int query_stride, key_stride, value_stride, output_stride;
  int block_tiles, block_stride, head_stride;  // the strides count in 16 bytes
  int table_width, table_stride;
  int capacity, recent, kept;  // copies: how many exist, are read, and a request writes
  int window, causal, wide_sinks;
  int writers, item_rows;
  float scale, soft_cap;
};
