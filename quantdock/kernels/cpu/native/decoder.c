/* Python and the dispatcher cost more than a small layer's weights do, so the layer runs here. */
#include "decoder.h"

#include "isa.h"
#include "low_bit.h"

static Error check_projection(const Projection *projection) {
    REQUIRE(projection->count >= 1 && projection->count <= MAX_PARTS,
            "a projection has from one to three parts");
    for (int64_t i = 0; i < projection->count; i++)
        TRY(check_layer(projection->parts[i].layer, projection->parts[i].layer_bytes));
    return NULL;
}

static Error check_step(const DecoderStep *step) {
    const Decoder *decoder = step->decoder;
    REQUIRE(decoder, "the decoder layer is missing");
    const Projection *all[] = {&decoder->qkv, &decoder->out, &decoder->gate_up, &decoder->down};
    for (int i = 0; i < 4; i++)
        TRY(check_projection(all[i]));
    TRY(check_pages(&step->pages));
    int64_t tokens = step->stream.count, hidden = inputs_of(&decoder->qkv);
    int64_t size = step->pages.head_size, queries = inputs_of(&decoder->out);
    REQUIRE(queries % size == 0 &&
                outputs_of(&decoder->qkv) == queries + 2 * step->pages.heads * size &&
                outputs_of(&decoder->gate_up) == 2 * inputs_of(&decoder->down) &&
                outputs_of(&decoder->out) == hidden && outputs_of(&decoder->down) == hidden,
            "the projections do not fit each other or the cache");
    REQUIRE(has_shape(&step->stream, tokens, hidden) &&
                has_shape(&step->new_stream, tokens, hidden) &&
                (!step->pending.data || has_shape(&step->pending, tokens, hidden)) &&
                (!step->new_pending.data || has_shape(&step->new_pending, tokens, hidden)),
            "the hidden states do not have the layer's width");
    REQUIRE(has_shape(&step->cos, tokens, step->cos.width) && 2 * step->cos.width <= size &&
                has_shape(&step->sin, tokens, step->cos.width),
            "the rotary tables do not fit the tokens and heads");
    REQUIRE(is_optional(decoder->before_attention.gains, hidden) &&
                is_optional(decoder->after_attention.gains, hidden) &&
                is_optional(decoder->before_mlp.gains, hidden) &&
                is_optional(decoder->after_mlp.gains, hidden) &&
                is_optional(decoder->query.gains, size) && is_optional(decoder->key.gains, size),
            "a norm does not have its input's width");
    const Batch *batch = &step->batch;
    REQUIRE(batch->requests >= 0 && batch->start_count > batch->requests && batch->starts[0] == 0 &&
                batch->starts[batch->requests] == tokens,
            "every token must belong to a request");
    return NULL;
}

static Rows floats_at(float *data, int64_t count, int64_t width) {
    return (Rows){(char *)data, FLOAT32, count, width, width};
}

static Rows columns_of(Rows rows, int64_t first, int64_t width) {
    return (Rows){element(&rows, 0, first), rows.type, rows.count, width, rows.stride};
}

static Error project(const Projection *projection, Rows x, Rows y) {
    for (int64_t i = 0, first = 0; i < projection->count; i++) {
        const Linear *part = projection->parts + i;
        TRY(qd_multiply(&(Multiply){*part, x, columns_of(y, first, part->layer->outputs)}));
        first += part->layer->outputs;
    }
    return NULL;
}

static Error run_layer(const DecoderStep *step, float *scratch) {
    const Decoder *decoder = step->decoder;
    int64_t tokens = step->stream.count, hidden = step->stream.width;
    int64_t queries = inputs_of(&decoder->out), keys = step->pages.heads * step->pages.head_size;
    int64_t inner = inputs_of(&decoder->down);
    float *wide = scratch + 2 * tokens * hidden;
    Rows qkv = floats_at(wide, tokens, queries + 2 * keys);
    Rows mixed = floats_at(wide + tokens * qkv.width, tokens, queries);
    Stage stage = {step, floats_at(scratch, tokens, hidden),
                   floats_at(scratch + tokens * hidden, tokens, hidden), qkv};

    parallel_for(isa->enter_layer, &stage, tokens, hidden / 2);
    TRY(project(&decoder->qkv, stage.branch, qkv));
    parallel_for(isa->rotate_heads, &stage, tokens, qkv.width / 4);
    CacheWrite write = {step->pages, step->slots, columns_of(qkv, queries, keys),
                        columns_of(qkv, queries + keys, keys)};
    Attention read = {step->pages, step->batch, decoder->scoring, columns_of(qkv, 0, queries),
                      mixed};
    if (step->pages.low_bit) {
        TRY(attend_low_bit(&write, &read));
    } else {
        TRY(qd_write_cache(&write));
        TRY(qd_attend(&read));
    }
    TRY(project(&decoder->out, mixed, stage.branch));

    stage.wide = floats_at(wide, tokens, 2 * inner);
    parallel_for(isa->enter_mlp, &stage, tokens, hidden / 2);
    TRY(project(&decoder->gate_up, stage.branch, stage.wide));
    parallel_for(isa->gate_rows, &stage, tokens, inner);
    TRY(project(&decoder->down, columns_of(stage.wide, 0, inner), stage.branch));
    parallel_for(isa->leave_layer, &stage, tokens, hidden / 2);
    return NULL;
}

EXPORT Error qd_decoder_step(const DecoderStep *step) {
    TRY(check_step(step));
    const Decoder *decoder = step->decoder;
    int64_t wide = MAX(outputs_of(&decoder->qkv) + inputs_of(&decoder->out),
                       outputs_of(&decoder->gate_up));
    if (!step->stream.count)
        return NULL;
    float *scratch = malloc(step->stream.count * (2 * step->stream.width + wide) * sizeof(float));
    REQUIRE(scratch, "out of memory");
    Error error = run_layer(step, scratch);
    free(scratch);
    return error;
}
