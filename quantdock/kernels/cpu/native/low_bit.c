/* Checks and schedules a step on a low-bit cache; low_bit_rows.h and low_bit_attention.h run it. */
#include "low_bit.h"

#include "isa.h"

/* For the last tokens of each request. They are odd, so that 0 can stand for none. */
static void give_tickets(const CacheWrite *write, const Batch *batch, uint32_t *tickets) {
    const LowBit *cache = write->pages.low_bit;
    int64_t heads = write->pages.heads, round = (1ll << 31) / cache->capacity * cache->capacity;
    int64_t kept = MIN(RECENT, cache->capacity / MAX(batch->requests, 1));
    for (int64_t request = 0; request < batch->requests; request++) {
        int64_t stop = batch->starts[request + 1];
        for (int64_t token = MAX(batch->starts[request], stop - kept); token < stop; token++)
            for (int64_t head = 0; write->slots.data[token] >= 0 && head < heads; head++) {
                tickets[token * heads + head] = 2 * cache->tickets[head] + 1;
                cache->tickets[head] = (cache->tickets[head] + 1) % round;
            }
    }
}

static Error run_step(LowBitStep *step, const Attention *call) {
    const CacheWrite *write = step->write;
    const Pages *pages = &call->pages;
    int64_t tokens = write->keys.count, width = pages->low_bit->width;
    if (tokens) {
        REQUIRE(tokens == call->queries.count, "every query needs a key and a value");
        TRY(check_write(write));
        step->tickets = calloc(tokens * pages->heads, sizeof(uint32_t));
        step->fresh = malloc(tokens * pages->heads * copy_bytes(pages->low_bit));
        REQUIRE(step->tickets && step->fresh, "out of memory");
        give_tickets(write, &call->batch, step->tickets);
        parallel_for(isa->write_low_bit, step, tokens * pages->heads, width * width / 8);
    }
    parallel_for(isa->attend_low_bit_items, step, step->items.count,
                 step->items.cost / 2 + width * width);
    return NULL;
}

Error attend_low_bit(const CacheWrite *write, const Attention *call) {
    const LowBit *cache = call->pages.low_bit;
    REQUIRE(cache && cache->bits >= 2 && cache->bits <= 4 && is_size(cache->capacity) &&
                cache->width % 64 == 0 && cache->width <= MAX_WIDTH &&
                call->pages.head_size <= cache->width,
            "this is no low-bit cache");
    REQUIRE(call->pages.block_size % RUN == 0, "the cache's block size must be a multiple of 32");
    LowBitStep step = {.write = write};
    TRY(list_items(call, &step.items));
    Error error = run_step(&step, call);
    free(step.items.first_items), free(step.tickets), free(step.fresh);
    return error;
}

typedef struct {
    Attention attention;
    Slots slots;
    Rows keys, values;
} LowBitCall;

EXPORT Error qd_attend_low_bit(const LowBitCall *call) {
    CacheWrite write = {call->attention.pages, call->slots, call->keys, call->values};
    return attend_low_bit(&write, &call->attention);
}
