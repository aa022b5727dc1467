/* x @ weight.T: one pass over the activations, then one over the tiles. */
#include "isa.h"
#include "layer.h"

typedef struct {
    Multiply call; /* its layer is the first of `expert_count`; y has `top_k` rows a token */
    int64_t expert_count;
    const int32_t *experts;
    int64_t expert_rows, top_k;
} Routed;

typedef struct {
    const Layer *layer;
    int64_t layer_bytes;
    const int64_t *rows;
    int64_t count;
    Rows y;
} LookUp;

static Error read_codebook(Matmul *matmul) {
    const Layer *layer = matmul->layer;
    const int8_t *levels = (const int8_t *)section(layer, layer->levels);
    int count = 1 << layer->bits, top = levels[count - 1];
    for (int code = 0; code < count; code++)
        REQUIRE(levels[code] & 1 && abs(levels[code]) <= top && top <= MAX_LEVEL,
                "codebook levels must be odd, ascending and within 63");
    matmul->center = (top + 1) / 2, matmul->zero = -0.5f, matmul->unit = 2;
    for (int nibble = 0; nibble < 16; nibble++) {
        matmul->tables[0][nibble] = (levels[nibble & (count - 1)] + top) / 2;
        matmul->tables[1][nibble] = (levels[nibble >> 2] + top) / 2;
    }
    return NULL;
}

static Error read_trellis_tables(Matmul *matmul) {
    const Layer *layer = matmul->layer;
    const int8_t *levels = (const int8_t *)section(layer, layer->levels);
    int top = 0;
    for (int table = 0; table < 2; table++, levels += 16) {
        int count = table == 0 && layer->bits == 4 ? 16 : 8, peak = 0;
        for (int at = 0; at < count; at++) {
            REQUIRE((levels[at] & 1) != table, "a trellis has a table of odd levels, then of even");
            peak = MAX(peak, abs(levels[at]));
        }
        for (int nibble = 0; nibble < 16; nibble++) {
            int at = table && layer->bits == 4 ? nibble ^ nibble >> 1 : nibble; /* see trellis.h */
            matmul->tables[table][nibble] = (levels[at % count] + peak) / 2;
        }
        top += peak;
    }
    REQUIRE(top <= MAX_LEVEL, "a trellis's levels must be within 63");
    matmul->center = (top + 1) / 2, matmul->zero = -0.5f, matmul->unit = 2;
    return NULL;
}

static void use_four_bit_floats(Matmul *matmul) {
    static const uint8_t halves[8] = {0, 1, 2, 3, 4, 6, 8, 12};
    matmul->center = halves[7], matmul->unit = 0.5f;
    for (int code = 0; code < 16; code++)
        matmul->tables[0][code] = matmul->center + (code < 8 ? 1 : -1) * halves[code % 8];
}

/* The exact mode looks up whole bytes, and the fast one a nibble of them in each table. */
static void read_wide_levels(Matmul *matmul) {
    const int8_t *levels = (const int8_t *)section(matmul->layer, matmul->layer->levels);
    matmul->zero = 128;
    for (int code = 0; code < 16; code++) {
        int level = levels[code] + 128;
        matmul->tables[0][code] = matmul->exact ? level : level & 15;
        matmul->tables[1][code] = level >> 4;
    }
}

static Error read_levels(Matmul *matmul) {
    int bits = matmul->layer->bits, decoding = matmul->layer->decoding;
    matmul->unit = 1, matmul->has_table = true;
    if (decoding == INTEGER_LEVELS)
        return read_codebook(matmul);
    if (decoding == TRELLIS)
        return read_trellis_tables(matmul);
    if (decoding == NVFP4 || decoding == MXFP4)
        use_four_bit_floats(matmul);
    else if (decoding == WIDE_LEVELS)
        read_wide_levels(matmul);
    else
        matmul->has_table = false;
    if (decoding == AFFINE || decoding == OFFSETS) {
        matmul->center = center_of_codes(bits);
        matmul->zero = (decoding == AFFINE ? 1 << (bits - 1) : 0) - matmul->center;
    }
    return NULL;
}

static Error read_layer(Matmul *matmul, const Layer *layer, int64_t bytes, bool exact) {
    TRY(check_layer(layer, bytes));
    matmul->layer = layer;
    matmul->tiles = is_exl3(layer) ? layer->rows / (2 * TILE) : ceil_div(layer->outputs, TILE);
    matmul->segments = matmul->blocks = ceil_div(layer->columns, BLOCK);
    matmul->groups = ceil_div(layer->columns, layer->scale_span);
    matmul->super_blocks = super_block(layer, matmul->groups - 1) + 1;
    matmul->group_bytes = TILE * scale_bytes(layer);
    matmul->super_bytes = TILE * terms_of(layer) * width_of(FLOAT16);
    if (layer->scale_span % BLOCK)
        for (int64_t group = 1; group < matmul->groups; group++)
            matmul->segments += stop_block(layer, group - 1) - first_block(layer, group);
    matmul->exact = exact || layer->decoding == FP8; /* no byte holds its levels */
    return read_levels(matmul);
}

static Error describe(Matmul *matmul, const Multiply *call, const Layer *layer) {
    TRY(read_layer(matmul, layer, call->linear.layer_bytes, call->linear.exact));
    REQUIRE(is_float_type(call->x.type), "x must be float32, float16 or bfloat16");
    REQUIRE(has_shape(&call->x, call->x.count, layer->inputs),
            "x does not have the layer's number of inputs");
    REQUIRE(has_shape(&call->y, call->x.count * matmul->fan_out, layer->outputs),
            "y does not have the layer's number of outputs");
    REQUIRE(!call->linear.bias.count || has_shape(&call->linear.bias, 1, layer->outputs),
            "the bias must hold one float for each output");
    matmul->x = call->x;
    matmul->y = call->y;
    matmul->bias = call->linear.bias;
    return NULL;
}

static Error run(Matmul *matmul, int64_t tokens) {
    if (!tokens)
        return NULL;
    int64_t segments = MIN(tokens, BATCH) * matmul->segments;
    int64_t slack = TILE * sizeof(Segment); /* AMX reads 16 tokens, however few there are */
    int64_t bytes = segments * (segment_bytes(matmul) + sizeof(Refinement)) + slack;
    int64_t unmixed_rows = is_exl3(matmul->layer) ? matmul->layer->rows : 0;
    matmul->activations = malloc(bytes + MIN(tokens, BATCH) * unmixed_rows * sizeof(float));
    REQUIRE(matmul->activations, "out of memory");
    matmul->refinements = (Refinement *)(matmul->activations + segments * segment_bytes(matmul));
    matmul->unmixed = (float *)(matmul->activations + bytes);
    for (matmul->first = 0; matmul->first < tokens; matmul->first += BATCH) {
        matmul->tokens = MIN(tokens - matmul->first, BATCH);
        int64_t chunks = ceil_div(matmul->tokens, CHUNK), step = isa->token_step;
        matmul->chunk = MIN(matmul->tokens, ceil_div(matmul->tokens, step * chunks) * step);
        parallel_for(isa->prepare_tokens, matmul, matmul->tokens, matmul->segments * 8);
        if (matmul->out_of_memory)
            break;
        int64_t tile_cost = matmul->segments * (8 + matmul->chunk * (matmul->exact ? 12 : 4));
        if (unmixed_rows) {
            parallel_for(isa->multiply_exl3, matmul, chunks * matmul->tiles, 4 * tile_cost);
            parallel_for(isa->mix_outputs, matmul, matmul->tokens, unmixed_rows);
        } else {
            parallel_for(isa->multiply_tiles, matmul, chunks * matmul->tiles, tile_cost);
        }
    }
    free(matmul->activations);
    return matmul->out_of_memory ? "out of memory" : NULL;
}

EXPORT Error qd_multiply(const Multiply *call) {
    Matmul matmul = {.fan_out = 1};
    TRY(describe(&matmul, call, call->linear.layer));
    return run(&matmul, call->x.count);
}

static Error run_expert(const Routed *routed, int64_t expert, int64_t *rows) {
    const Linear *first = &routed->call.linear;
    int64_t count = 0;
    for (int64_t row = 0; row < routed->expert_rows * routed->top_k; row++)
        if (routed->experts[row] == expert)
            rows[count++] = row;
    if (!count)
        return NULL;
    Matmul matmul = {.rows = rows, .fan_out = routed->top_k};
    const char *layer = section(first->layer, expert * first->layer_bytes);
    TRY(describe(&matmul, &routed->call, (const Layer *)layer));
    return run(&matmul, count);
}

/* Rows of y whose expert is negative are left as they are. */
EXPORT Error qd_multiply_routed(const Routed *routed) {
    int64_t tokens = routed->call.x.count, top_k = routed->top_k;
    REQUIRE(routed->expert_rows == tokens, "the routing must have one row for each token");
    if (!tokens || !top_k)
        return NULL;
    REQUIRE(is_size(tokens) && is_size(top_k) && routed->experts, "the routing is missing");
    for (int64_t row = 0; row < tokens * top_k; row++)
        REQUIRE(routed->experts[row] < routed->expert_count,
                "a token is routed to a missing expert");
    int64_t *rows = malloc(tokens * top_k * sizeof *rows);
    REQUIRE(rows, "out of memory");
    Error error = NULL;
    for (int64_t expert = 0; expert < routed->expert_count && !error; expert++)
        error = run_expert(routed, expert, rows);
    free(rows);
    return error;
}

EXPORT Error qd_look_up(const LookUp *call) {
    const Layer *layer = call->layer;
    Matmul matmul = {.rows = call->rows, .y = call->y};
    TRY(read_layer(&matmul, layer, call->layer_bytes, true));
    REQUIRE(!layer->has_gather && layer->rotation == NO_ROTATION && layer->decoding != TRELLIS,
            "only the rows of a layer that reads its inputs as they are can be looked up");
    REQUIRE(call->y.type == FLOAT32 && has_shape(&call->y, call->count, layer->inputs),
            "y does not have a float32 row for each token");
    for (int64_t i = 0; i < call->count; i++)
        REQUIRE(call->rows[i] >= 0 && call->rows[i] < layer->outputs,
                "a token is outside the vocabulary");
    parallel_for(isa->look_up_rows, &matmul, call->count, matmul.segments * 100);
    return NULL;
}

EXPORT Error qd_multiply_dense(Dense *call) {
    int64_t tokens = call->x.count, inputs = call->weight.width, outputs = call->weight.count;
    REQUIRE(call->weight.type != FLOAT32 && call->x.type == FLOAT32 && call->y.type == FLOAT32,
            "the dense product takes a 16-bit weight and float32 tokens");
    REQUIRE(has_shape(&call->weight, outputs, inputs) && has_shape(&call->x, tokens, inputs) &&
                has_shape(&call->y, tokens, outputs) && inputs % TILE == 0,
            "the dense product needs matching shapes, with inputs in multiples of 16");
    parallel_for(isa->dense_rows, call, ceil_div(outputs, DENSE_ROWS), (tokens + 2) * inputs / 8);
    return NULL;
}
