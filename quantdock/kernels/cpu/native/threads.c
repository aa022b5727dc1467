/* Work runs on the OpenMP runtime that torch loaded, so there is one pool and one thread count. */
#include <stdatomic.h>

#include "common.h"

#define MIN_SHARE_NS 2000 /* waking a spinning thread takes about half of this */

typedef struct {
    void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_count)(void);
} Runtime;

typedef struct {
    Work *work;
    void *context;
    int64_t count, threads, least;
    _Atomic int64_t next;
} Queue;

static Runtime runtime;

EXPORT Error qd_use_threads(const Runtime *call) {
    REQUIRE(call->parallel && call->thread_count, "the OpenMP runtime is incomplete");
    runtime = *call;
    return NULL;
}

/* Ranges shrink as the work runs out: long streams first, then an even finish. */
static void drain(void *data) {
    Queue *queue = data;
    int64_t first = atomic_load(&queue->next);
    while (first < queue->count) {
        int64_t left = queue->count - first;
        int64_t stop = first + MIN(left, MAX(queue->least, left / (queue->threads + 1)));
        if (atomic_compare_exchange_weak(&queue->next, &first, stop)) {
            queue->work(queue->context, first, stop);
            first = atomic_load(&queue->next);
        }
    }
}

void parallel_for(Work *work, void *context, int64_t count, int64_t cost) {
    int64_t least = ceil_div(MIN_SHARE_NS, MAX(cost, 1));
    int threads = runtime.parallel && count >= 2 * least ? runtime.thread_count() : 1;
    if (threads > 1) {
        /* Always the whole team: libgomp ends the threads that a smaller one leaves out. */
        Queue queue = {work, context, count, threads, least, 0};
        runtime.parallel(drain, &queue, threads, 0);
    } else if (count > 0) {
        work(context, 0, count);
    }
}
