/* A packed layer is one buffer: this header, then the sections that it points to.
 *
 * Outputs come in tiles of 16 and columns in blocks of 32. A block is uint32[bits][16], a word
 * an output, and decodes to 8 steps of 4 columns, a byte each. A vector lane is thus always one
 * output: sums never cross lanes, and every instruction set reads the same bytes. */
#pragma once

#include "common.h"

enum { TILE = 16, BLOCK = 32, STEPS = 8, BANDS = 7, MAX_LEVEL = 63 };
enum { NO_ROTATION, BUTTERFLY, SMALL_BLOCKS };
enum { AFFINE, INTEGER_LEVELS, FP8, NVFP4, MXFP4, EXL3_3INST, EXL3_MCG, EXL3_MUL1, TRELLIS };
enum { OFFSETS = 9, EXL3_AND_A_HALF, WIDE_LEVELS = 12 };
/* Types of scales beyond the floats, in a byte each. A power of two is its biased exponent. The
 * others multiply a super-scale: an int8 plus 128, or a nibble with the offset's above it. */
enum { POWERS_OF_TWO = BFLOAT16 + 1, MULTIPLES, NIBBLE_MULTIPLES };
enum { STREAM = 64 };      /* codes in one circle of RotorQuant's trellis */
enum { MIXED = 128 };      /* EXL3's rows, or columns, in one Hadamard transform */
enum { CHUNK = 32 };     /* tokens that share one decoding of the weights */
enum { BATCH = 256 };    /* tokens prepared at once, which bounds the scratch memory */
enum { DENSE_ROWS = 4 }; /* dense outputs that share one load of the tokens */

typedef struct {
    int64_t bits, group_size, outputs, inputs, columns, decoding, has_gather, rotation;
    int64_t scale_type;
    /* Offsets from the start of the header. */
    int64_t codes;  /* uint32 [tiles, blocks, bits, 16] */
    int64_t scales; /* scale_type [tiles, groups, terms, 16]: the scale, then any offset */
    int64_t levels; /* zero points [tiles, groups, 16], uint8 or at 8 bits uint16; or int8 levels */
    int64_t supers; /* float16 [tiles, super-blocks, terms, 16], where the scales are multiples */
    int64_t gather;  /* int32 [columns] */
    int64_t factors; /* float [columns] for the butterfly, [BANDS, columns] for small blocks */
    /* Of codes. EXL3 has its own order of them (exl3.h), and for each output one scale and,
     * as `levels`, the int32 row that it reads. */
    int64_t rows;
    int64_t scale_span; /* columns under one scale: a group, or the whole row of a trellis */
    int64_t has_zeros;  /* AFFINE without them is symmetric */
    /* A group lies in super-block (group + super_start) >> super_shift: shards may cut one. */
    int64_t super_start, super_shift;
} Layer;

static inline int64_t terms_of(const Layer *layer) { return 1 + (layer->decoding == OFFSETS); }

/* Of one output's scale and offset in one group. */
static inline int64_t scale_bytes(const Layer *layer) {
    int64_t type = layer->scale_type;
    return type == NIBBLE_MULTIPLES ? 1 : terms_of(layer) * (type > BFLOAT16 ? 1 : width_of(type));
}

static inline int64_t super_block(const Layer *layer, int64_t group) {
    return (group + layer->super_start) >> layer->super_shift;
}

/* Blocks of 5 and 6 bits are summed around their middle code, so that 16 bits hold the sums. */
static inline int center_of_codes(int bits) { return bits == 5 || bits == 6 ? 1 << (bits - 1) : 0; }

static inline bool is_exl3(const Layer *layer) {
    return (layer->decoding >= EXL3_3INST && layer->decoding <= EXL3_MUL1) ||
           layer->decoding == EXL3_AND_A_HALF;
}

static inline int64_t half_bits(const Layer *layer) {
    return 2 * layer->bits + (layer->decoding == EXL3_AND_A_HALF);
}

/* An EXL3 weight is level * unit + zero. */
typedef struct {
    uint32_t multiplier, addend;
    float unit, zero, largest_level;
} Hash;

static inline Hash hash_of(int64_t decoding) {
    const float step = 0.00676727294921875f;
    if (decoding == EXL3_3INST)
        return (Hash){89226354, 64248484, 0x1p-13f, 0, 32752};
    if (decoding == EXL3_MCG)
        return (Hash){0xcbac1fed, 0, 0x1p-13f, 0, 32752};
    return (Hash){0x83dcd12d, 0, step, 1024 * step - 10.3828125f, 1020};
}

typedef struct {
    const Layer *layer;
    int64_t layer_bytes, exact;
    Rows bias; /* one row, or none */
} Linear;

typedef struct {
    Linear linear;
    Rows x, y;
} Multiply;

typedef struct {
    Rows weight, x, y;
} Dense;

typedef struct {
    Layer *layer;
    int64_t layer_bytes;
    uint8_t *codes; /* [rows, columns], padded to whole tiles and blocks */
    int64_t rows, columns;
} Codes;

/* Each array is followed by its length. */
typedef struct {
    const float *weights; /* [streams][STREAM] */
    int64_t weight_count;
    const float *coupling; /* [STREAM][STREAM]: what a unit error adds to each later target */
    int64_t coupling_count;
    const float *emphasis; /* [STREAM]: multiplies an error before it is squared */
    int64_t emphasis_count;
    const float *levels; /* of each window */
    int64_t level_count;
    uint8_t *codes;
    int64_t code_count, bits;
    _Atomic bool *out_of_memory;
} Search;

/* A mask of the bits from `first` to `stop` in each byte. */
static inline uint32_t in_each_byte(int first, int stop) {
    return 0x01010101u * ((1 << stop) - (1 << first));
}

Error check_layer(const Layer *layer, int64_t bytes);
Error qd_multiply(const Multiply *call);

static inline const char *section(const Layer *layer, int64_t offset) {
    return (const char *)layer + offset;
}

static inline uint32_t *words_of(const Codes *call, int64_t row) {
    int64_t tile_words = call->columns / BLOCK * call->layer->bits * TILE;
    return (uint32_t *)section(call->layer, call->layer->codes) + row / TILE * tile_words +
           row % TILE;
}

static inline int64_t zero_width(int64_t bits) { return bits == 8 ? 2 : 1; }

/* A segment is the part of a block that lies in one group. A block that groups share is visited
 * once for each, with the other activations zeroed, so that any group size works. */
static inline int64_t first_block(const Layer *layer, int64_t group) {
    return (uint64_t)(group * layer->scale_span) / BLOCK;
}

static inline int64_t stop_block(const Layer *layer, int64_t group) {
    return (uint64_t)(MIN((group + 1) * layer->scale_span, layer->columns) + BLOCK - 1) / BLOCK;
}

/* One token's activations in one segment. The exact mode keeps float[BLOCK] instead. */
typedef struct {
    int8_t values[BLOCK];
    float scale;
    float group_sum; /* of the rounded activations, up to and including this segment */
    int32_t start;   /* what the dot product starts from: -center * sum(values) */
} Segment;

/* An outlier coarsens its whole segment, so what rounding lost there is rounded once more. */
typedef struct {
    Segment remainder;
    int32_t group, block;
} Refinement;

/* One token's activations in one of EXL3's groups, in 16 bits. It stands for four segments. */
typedef struct {
    int32_t pairs[TILE][MIXED / BLOCK]; /* a column of a block, and the one 16 after it */
    float scale, offset;                /* of the products with the levels */
} WideGroup;

/* One multiplication. Activations are [chunk][segment][token of the chunk]. */
typedef struct {
    const Layer *layer;
    int64_t tiles, blocks, groups, segments, super_blocks;
    int64_t group_bytes, super_bytes; /* of a tile's scales */
    bool exact, has_table;
    /* A level is (decoded - center - zero) * unit, where a codebook decodes by a table. At 2 bits
     * a nibble holds two codes, and the second table decodes the upper one. A trellis adds a pick
     * from each table, and wide levels have a nibble in each. FP8 needs none. */
    int center;
    float zero, unit;
    uint8_t tables[2][16];
    Rows x, y, bias;
    char *activations;
    float *unmixed;          /* EXL3's products, [token][rows] */
    Refinement *refinements; /* [token][segments], of which refinement_counts[token] are used */
    int32_t refinement_counts[BATCH];
    int64_t first, tokens, chunk;
    const int64_t *rows; /* of y, for routed tokens; row r reads row r / fan_out of x */
    int64_t fan_out;
    _Atomic bool out_of_memory;
} Matmul;

static inline int64_t output_row(const Matmul *matmul, int64_t token) {
    return matmul->rows ? matmul->rows[matmul->first + token] : matmul->first + token;
}

static inline int64_t segment_bytes(const Matmul *matmul) {
    if (matmul->exact)
        return BLOCK * sizeof(float);
    return is_exl3(matmul->layer) ? sizeof(WideGroup) / (MIXED / BLOCK) : sizeof(Segment);
}
