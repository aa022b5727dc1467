/* A whole decoder layer of the Llama and Gemma families in one call. */
#pragma once

#include "paged.h"

enum { SILU, TANH_GELU };

typedef struct {
    Vector gains; /* absent where the model has no such norm */
    double epsilon;
} Norm;

enum { MAX_PARTS = 3 };

/* Layers whose outputs lie side by side, as a fused layer's do if their formats differ. */
typedef struct {
    int64_t count;
    Linear parts[MAX_PARTS];
} Projection;

static inline int64_t inputs_of(const Projection *projection) {
    return projection->parts[0].layer->inputs;
}

static inline int64_t outputs_of(const Projection *projection) {
    int64_t outputs = 0;
    for (int64_t i = 0; i < projection->count; i++)
        outputs += projection->parts[i].layer->outputs;
    return outputs;
}

typedef struct {
    Projection qkv, out, gate_up, down;
    Norm before_attention, query, key, after_attention, before_mlp, after_mlp;
    Scoring scoring;
    int64_t activation;
} Decoder;

typedef struct {
    const Decoder *decoder;
    Pages pages;
    Slots slots;
    Batch batch;
    Rows cos, sin;        /* half of a head's rotated width */
    Rows stream, pending; /* the residual stream, and optionally a term not yet added to it */
    Rows new_stream, new_pending; /* the MLP's output is added unless new_pending takes it */
} DecoderStep;

/* The loops between the products. `stream`, `branch` and `wide` are float32 scratch. */
typedef struct {
    const DecoderStep *step;
    Rows stream, branch, wide;
} Stage;
