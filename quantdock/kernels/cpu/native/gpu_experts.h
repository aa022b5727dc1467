/* Experts in the GPU's layout, computed where they lie in host memory. */
#pragma once

#include "common.h"

enum { GPU_ROWS = 16, GPU_COLUMNS = 128, GPU_CODE_BYTES = GPU_ROWS * GPU_COLUMNS / 2 };
enum { HALF_COLUMNS = GPU_COLUMNS / 2, HALF_WORDS = 16 }; /* of two rows in half a tile */
enum { EXPERT_SILU, EXPERT_TANH_GELU, EXPERT_RELU2 };

/* Of 4-bit codes. cuda/linear/tiles.py describes them. */
typedef struct {
    int64_t codes_at, groups_at; /* in a record */
    int64_t outputs, inputs, decoding, group, scale_type, has_zeros;
    Vector divisors, bias; /* for each expert, one for each row of its tiles */
} GpuProduct;

typedef struct {
    const uint8_t *records;
    int64_t count, record_bytes;
    GpuProduct first, second;
    int64_t activation;
    double limit, alpha, beta;
} GpuLayer;

/* Half a tile's inputs. Each word of codes meets four of them, as int16 with one step. */
typedef struct {
    int16_t near[2 * HALF_WORDS], far[2 * HALF_WORDS];
    float steps[HALF_WORDS];
} HalfInputs;

typedef struct {
    int32_t expert, token;
    float weight;
} Choice;

typedef struct {
    const GpuLayer *layer;
    Rows x;
    float *result;
    const Choice *choices; /* sorted by expert */
    const int32_t *runs;   /* where each expert's choices start, and the last one's end */
    int64_t run_count;
    HalfInputs *inputs, *hidden; /* of each token, and of each choice */
} GpuJob;

static inline int64_t gpu_tile_rows(const GpuProduct *product) {
    return ceil_div(product->outputs, GPU_ROWS);
}

static inline int64_t gpu_halves(const GpuProduct *product) {
    return 2 * ceil_div(product->inputs, GPU_COLUMNS);
}
