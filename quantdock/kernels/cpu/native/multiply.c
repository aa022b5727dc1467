/* x @ weight.T: one pass over the activations, then one over the tiles. */
#include "isa.h"
#include "layer.h"

enum { BATCH = 16 * CHUNK }; /* tokens prepared at once, which bounds the scratch memory */

typedef struct {
    const Layer *layer;
    int64_t layer_bytes;
    const char *x;
    int64_t tokens, inputs, type;
    char *y;
    int64_t outputs, exact;
} Operands;

typedef struct {
    Operands operands;
    const char *bias;
    int64_t bias_length, bias_type;
} Multiply;

typedef struct {
    Operands operands; /* `layer` is the first of `expert_count` layers of `layer_bytes` each */
    int64_t expert_count;
    const int32_t *experts;
    int64_t expert_rows, top_k;
} Routed;

static Error read_codebook(Product *product) {
    const Layer *layer = product->layer;
    const int8_t *levels = (const int8_t *)section(layer, layer->levels);
    int count = 1 << layer->bits, top = levels[count - 1];
    for (int code = 0; code < count; code++)
        REQUIRE(levels[code] & 1 && abs(levels[code]) <= top && top <= MAX_LEVEL,
                "codebook levels must be odd, ascending and within 63");
    product->center = (top + 1) / 2;
    for (int nibble = 0; nibble < 16; nibble++) {
        product->tables[0][nibble] = (levels[nibble & (count - 1)] + top) / 2;
        product->tables[1][nibble] = (levels[nibble >> 2] + top) / 2;
    }
    return NULL;
}

static Error describe(Product *product, const Operands *call, const Layer *layer) {
    Error error = check_layer(layer, call->layer_bytes);
    REQUIRE(!error, error);
    REQUIRE(call->inputs == layer->inputs, "x does not have the layer's number of inputs");
    REQUIRE(call->outputs == layer->outputs, "y does not have the layer's number of outputs");
    REQUIRE(is_float_type(call->type), "x must be float32, float16 or bfloat16");
    REQUIRE(!call->tokens || (is_size(call->tokens) && call->x && call->y), "x or y is missing");
    product->layer = layer;
    product->tiles = ceil_div(layer->outputs, TILE);
    product->segments = product->blocks = ceil_div(layer->columns, BLOCK);
    product->groups = ceil_div(layer->columns, layer->group_size);
    if (layer->group_size % BLOCK)
        for (int64_t group = 1; group < product->groups; group++)
            product->segments += stop_block(layer, group - 1) - first_block(layer, group);
    product->exact = call->exact;
    product->x = call->x;
    product->y = call->y;
    product->type = call->type;
    return layer->has_codebook ? read_codebook(product) : NULL;
}

static Error run(Product *product, int64_t tokens) {
    const Layer *layer = product->layer;
    if (!tokens)
        return NULL;
    product->activations = malloc(MIN(tokens, BATCH) * product->segments * segment_bytes(product));
    REQUIRE(product->activations, "out of memory");
    for (;; tokens -= BATCH) {
        product->tokens = MIN(tokens, BATCH);
        int64_t chunks = ceil_div(product->tokens, CHUNK);
        product->chunk = ceil_div(product->tokens, chunks);
        parallel_for(isa->prepare_tokens, product, product->tokens, product->segments * 8);
        if (product->out_of_memory)
            break;
        int64_t tile_cost = product->segments * (8 + product->chunk * (product->exact ? 12 : 4));
        parallel_for(isa->multiply_tiles, product, chunks * product->tiles, tile_cost);
        if (tokens <= BATCH)
            break;
        if (product->rows) {
            product->rows += BATCH;
        } else {
            product->x += BATCH * layer->inputs * width_of(product->type);
            product->y += BATCH * layer->outputs * width_of(product->type);
        }
    }
    free(product->activations);
    return product->out_of_memory ? "out of memory" : NULL;
}

EXPORT Error qd_multiply(const Multiply *call) {
    Product product = {.bias = call->bias, .bias_type = call->bias_type};
    Error error = describe(&product, &call->operands, call->operands.layer);
    REQUIRE(!error, error);
    REQUIRE(call->bias ? call->bias_length == call->operands.outputs && is_float_type(call->bias_type)
                       : call->bias_length == 0,
            "the bias must hold one float for each output");
    return run(&product, call->operands.tokens);
}

static Error run_expert(const Routed *call, int64_t expert, int64_t *rows) {
    const Operands *operands = &call->operands;
    int64_t count = 0;
    for (int64_t row = 0; row < operands->tokens * call->top_k; row++)
        if (call->experts[row] == expert)
            rows[count++] = row;
    if (!count)
        return NULL;
    Product product = {.rows = rows, .fan_out = call->top_k};
    const Layer *layer = (const Layer *)section(operands->layer, expert * operands->layer_bytes);
    Error error = describe(&product, operands, layer);
    return error ? error : run(&product, count);
}

/* Rows of y whose expert is negative are left as they are. */
EXPORT Error qd_multiply_routed(const Routed *call) {
    int64_t tokens = call->operands.tokens;
    REQUIRE(call->expert_rows == tokens, "the routing must have one row for each token");
    if (!tokens || !call->top_k)
        return NULL;
    REQUIRE(is_size(tokens) && is_size(call->top_k) && call->experts, "the routing is missing");
    for (int64_t row = 0; row < tokens * call->top_k; row++)
        REQUIRE(call->experts[row] < call->expert_count, "a token is routed to a missing expert");
    int64_t *rows = malloc(tokens * call->top_k * sizeof *rows);
    REQUIRE(rows, "out of memory");
    Error error = NULL;
    for (int64_t expert = 0; expert < call->expert_count && !error; expert++)
        error = run_expert(call, expert, rows);
    free(rows);
    return error;
}
