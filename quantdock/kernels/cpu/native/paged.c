/* Checks and schedules attention; attention.h has the arithmetic. */
#include "paged.h"

#include "isa.h"

Error check_pages(const Pages *pages) {
    REQUIRE(pages->data && (pages->low_bit || is_float_type(pages->type)),
            "the cache must hold 16 or 32-bit floats");
    REQUIRE(is_size(pages->blocks) && is_size(pages->heads), "the cache is empty");
    REQUIRE(is_size(pages->head_size) && pages->head_size <= MAX_HEAD, "heads are limited to 1024");
    REQUIRE(is_size(pages->block_size) && pages->block_size % TILE == 0,
            "the cache's block size must be a multiple of 16");
    return NULL;
}

Error check_write(const CacheWrite *call) {
    const Pages *pages = &call->pages;
    TRY(check_pages(pages));
    int64_t tokens = call->keys.count, width = pages->heads * pages->head_size;
    REQUIRE(has_shape(&call->keys, tokens, width) && has_shape(&call->values, tokens, width),
            "keys and values do not have the cache's heads");
    REQUIRE(call->slots.length >= tokens, "every token needs a cache slot");
    for (int64_t token = 0; token < tokens; token++)
        REQUIRE(call->slots.data[token] < pages->blocks * pages->block_size,
                "a slot lies outside the cache");
    return NULL;
}

EXPORT Error qd_write_cache(CacheWrite *call) {
    TRY(check_write(call));
    parallel_for(isa->write_tokens, call, call->keys.count, call->keys.width);
    return NULL;
}

static Error check_batch(const Attention *call) {
    const Batch *batch = &call->batch;
    REQUIRE(batch->requests >= 0 && batch->start_count > batch->requests &&
                batch->table_rows >= batch->requests &&
                (!batch->causal_by_request || batch->causal_count >= batch->requests),
            "the batch's arrays disagree on the number of requests");
    REQUIRE(!batch->ends || batch->end_count >= call->queries.count, "every token needs an end");
    for (int64_t request = 0; request < batch->requests; request++) {
        int64_t start = batch->starts[request], stop = batch->starts[request + 1];
        REQUIRE(0 <= start && start <= stop && stop <= call->queries.count,
                "a request's tokens lie outside the batch");
        int64_t blocks = ceil_div(batch->lengths[request], call->pages.block_size);
        REQUIRE(batch->lengths[request] >= 0 && blocks <= batch->table_width,
                "a request is longer than its block table");
        const int32_t *table = batch->table + request * batch->table_width;
        for (int64_t i = 0; i < blocks; i++)
            REQUIRE(table[i] >= 0 && table[i] < call->pages.blocks,
                    "a block lies outside the cache");
    }
    return NULL;
}

Error list_items(const Attention *call, AttentionItems *items) {
    const Pages *pages = &call->pages;
    const Batch *batch = &call->batch;
    TRY(check_pages(pages));
    int64_t width = call->queries.width, heads = width / pages->head_size;
    REQUIRE(has_shape(&call->queries, call->queries.count, width) &&
                has_shape(&call->output, call->queries.count, width) &&
                width % (pages->heads * pages->head_size) == 0,
            "queries and output must have the same whole number of heads for each cached head");
    REQUIRE(is_optional(call->scoring.slopes, heads) && is_optional(call->scoring.sinks, heads),
            "slopes and sinks must hold one float for each head");
    TRY(check_batch(call));

    *items =
        (AttentionItems){call, heads / pages->heads, calloc(batch->requests + 1, sizeof(int64_t))};
    REQUIRE(items->first_items, "out of memory");
    double scores = 0;
    for (int64_t request = 0; request < batch->requests; request++) {
        int64_t rows = (batch->starts[request + 1] - batch->starts[request]) * items->group;
        items->first_items[request + 1] = items->count += ceil_div(rows, QUERY_ROWS) * pages->heads;
        scores += (double)MAX(rows, 4) * pages->heads * batch->lengths[request];
    }
    items->cost = MIN(scores / MAX(items->count, 1), 1e6) * pages->head_size / 8;
    return NULL;
}

EXPORT Error qd_attend(const Attention *call) {
    AttentionItems items;
    TRY(list_items(call, &items));
    parallel_for(isa->attend_items, &items, items.count, items.cost);
    free(items.first_items);
    return NULL;
}
