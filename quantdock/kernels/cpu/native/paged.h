/* Attention over a paged cache. A page holds one head of one block: its values [positions, head],
 * then its keys [positions / 16, head, 16], so that both products run down columns of 16. */
#pragma once

#include "layer.h"

enum { QUERY_ROWS = 32, KEY_CHUNK = 64, MAX_HEAD = 1024 };

typedef struct LowBit LowBit;

typedef struct {
    char *data;
    int64_t type, blocks, heads, block_size, head_size;
    int64_t block_stride, head_stride; /* in elements */
    const LowBit *low_bit;             /* if given, the pages hold bytes, as low_bit.h says */
} Pages;

typedef struct {
    const int32_t *starts; /* each request's first token, and one more */
    int64_t start_count;
    const int32_t *lengths; /* cached positions, this step's included */
    int64_t requests;
    const int32_t *table;
    int64_t table_rows, table_width;
    int64_t causal;
    const int32_t *causal_by_request;
    int64_t causal_count;
    const int32_t *ends; /* optional: a token also sees the positions before its entry here */
    int64_t end_count;
} Batch;

typedef struct {
    double scale, soft_cap; /* 0 for no cap */
    int64_t window;         /* 0 or less for none */
    Vector slopes, sinks;   /* optional, one a head */
} Scoring;

typedef struct {
    const int64_t *data; /* block * block_size + position; negative for a token that is not kept */
    int64_t length;
} Slots;

typedef struct {
    Pages pages;
    Slots slots;
    Rows keys, values;
} CacheWrite;

typedef struct {
    Pages pages;
    Batch batch;
    Scoring scoring;
    Rows queries, output;
} Attention;

/* An item is up to QUERY_ROWS pairs of a token and a head that read the same cached head. */
typedef struct {
    const Attention *call;
    int64_t group;        /* query heads for each cached head */
    int64_t *first_items; /* of each request, and one more; the caller frees it */
    int64_t count, cost;
} AttentionItems;

Error check_pages(const Pages *pages);
Error check_write(const CacheWrite *call);
Error list_items(const Attention *call, AttentionItems *items);
Error qd_write_cache(CacheWrite *call);
Error qd_attend(const Attention *call);

static inline char *page_of(const Pages *pages, int64_t block, int64_t head) {
    int64_t offset = block * pages->block_stride + head * pages->head_stride;
    return pages->data + offset * width_of(pages->type);
}
