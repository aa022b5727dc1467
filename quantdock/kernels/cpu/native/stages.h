/* What a decoder layer does between its products: norms, rotary positions and the gate. */
#pragma once

#include "decoder.h"
#include "vector.h"

INLINE float *row_of(const Rows *rows, int64_t token) { return (float *)element(rows, token, 0); }

INLINE void add_row(float *to, const void *from, int type, int64_t length) {
    for (int64_t at = 0; at < length; at += LANES)
        store_within(to, at, length, FLOAT32,
                     load_within(to, at, length, FLOAT32) + load_within(from, at, length, type));
}

TARGET static void normalize(const Norm *norm, float *row, int64_t length) {
    if (!norm->gains.data)
        return;
    floats squares = {0};
    for (int64_t at = 0; at < length; at += LANES) {
        floats values = load_within(row, at, length, FLOAT32);
        squares += values * values;
    }
    float factor = 1 / sqrtf(sum_lanes(squares) / length + (float)norm->epsilon);
    for (int64_t at = 0; at < length; at++)
        row[at] = row[at] * factor * norm->gains.data[at];
}

TARGET static void enter_layer(void *context, int64_t first, int64_t stop) {
    const Stage *stage = context;
    const DecoderStep *step = stage->step;
    int64_t hidden = step->stream.width;
    for (int64_t token = first; token < stop; token++) {
        float *stream = row_of(&stage->stream, token), *branch = row_of(&stage->branch, token);
        convert(stream, FLOAT32, element(&step->stream, token, 0), step->stream.type, hidden);
        if (step->pending.data)
            add_row(stream, element(&step->pending, token, 0), step->pending.type, hidden);
        memcpy(branch, stream, hidden * sizeof(float));
        normalize(&step->decoder->before_attention, branch, hidden);
    }
}

TARGET static void rotate_heads(void *context, int64_t first, int64_t stop) {
    const Stage *stage = context;
    const DecoderStep *step = stage->step;
    int64_t size = step->pages.head_size, half = step->cos.width;
    int64_t query_heads = inputs_of(&step->decoder->out) / size;
    for (int64_t token = first; token < stop; token++) {
        float cos[MAX_HEAD / 2], sin[MAX_HEAD / 2];
        convert(cos, FLOAT32, element(&step->cos, token, 0), step->cos.type, half);
        convert(sin, FLOAT32, element(&step->sin, token, 0), step->sin.type, half);
        for (int64_t head = 0; head < query_heads + step->pages.heads; head++) {
            float *row = row_of(&stage->wide, token) + head * size;
            normalize(head < query_heads ? &step->decoder->query : &step->decoder->key, row, size);
            for (int64_t i = 0; i < half; i++) {
                float low = row[i], high = row[half + i];
                row[i] = low * cos[i] - high * sin[i];
                row[half + i] = high * cos[i] + low * sin[i];
            }
        }
    }
}

TARGET static void enter_mlp(void *context, int64_t first, int64_t stop) {
    const Stage *stage = context;
    int64_t hidden = stage->stream.width;
    for (int64_t token = first; token < stop; token++) {
        float *stream = row_of(&stage->stream, token), *branch = row_of(&stage->branch, token);
        normalize(&stage->step->decoder->after_attention, branch, hidden);
        add_row(stream, branch, FLOAT32, hidden);
        memcpy(branch, stream, hidden * sizeof(float));
        normalize(&stage->step->decoder->before_mlp, branch, hidden);
    }
}

/* Both activations are x * sigmoid(something). The result replaces the gate's half of the row. */
TARGET static void gate_rows(void *context, int64_t first, int64_t stop) {
    const Stage *stage = context;
    int64_t inner = stage->wide.width / 2;
    bool gelu = stage->step->decoder->activation == TANH_GELU;
    for (int64_t token = first; token < stop; token++) {
        float *row = row_of(&stage->wide, token);
        for (int64_t at = 0; at < inner; at += LANES) {
            floats x = load_within(row, at, inner, FLOAT32);
            floats logit = gelu ? 1.5957691216f * x * (1 + 0.044715f * x * x) : x;
            floats up = load_within(row + inner, at, inner, FLOAT32);
            store_within(row, at, inner, FLOAT32, x / (1 + exponential(-logit)) * up);
        }
    }
}

TARGET static void leave_layer(void *context, int64_t first, int64_t stop) {
    const Stage *stage = context;
    const DecoderStep *step = stage->step;
    int64_t hidden = stage->stream.width;
    for (int64_t token = first; token < stop; token++) {
        float *stream = row_of(&stage->stream, token), *branch = row_of(&stage->branch, token);
        normalize(&step->decoder->after_mlp, branch, hidden);
        if (step->new_pending.data)
            convert(element(&step->new_pending, token, 0), step->new_pending.type, branch, FLOAT32,
                    hidden);
        else
            add_row(stream, branch, FLOAT32, hidden);
        convert(element(&step->new_stream, token, 0), step->new_stream.type, stream, FLOAT32,
                hidden);
    }
}
