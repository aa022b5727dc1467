/* Work runs on the OpenMP runtime that torch loaded, so there is one pool and one thread count. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>

#include "common.h"

#define MIN_SHARE_NS 2000 /* waking a spinning thread takes about half of this */
#define TURN_NS 20000     /* to wake a thread that must take turns with others on a core */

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
static _Thread_local int own_team;

void use_team_of(int threads) { own_team = threads; }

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

#ifdef __linux__
static void add_own_cores(void *data) {
    _Atomic bool *allowed = data;
    cpu_set_t own;
    bool is_known = sched_getaffinity(0, sizeof own, &own) == 0;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (!is_known || CPU_ISSET(core, &own))
            allowed[core] = true;
}

/* Every thread of the team is asked, as each may be bound to a core of its own. */
static int cores_for(int threads) {
    static _Thread_local int asked, cores;
    if (threads != asked) {
        _Atomic bool allowed[CPU_SETSIZE] = {0};
        runtime.parallel(add_own_cores, (void *)allowed, threads, 0);
        asked = threads, cores = 0;
        for (int core = 0; core < CPU_SETSIZE; core++)
            cores += allowed[core];
    }
    return cores;
}
#else
static int cores_for(int threads) { return threads; }
#endif

/* With more threads than cores, waking them all can take longer than they save. */
static bool is_worth_waking(int threads, int64_t nanoseconds) {
    int cores = cores_for(threads);
    return threads <= cores || nanoseconds / TURN_NS * (cores - 1) >= threads;
}

void parallel_for(Work *work, void *context, int64_t count, int64_t cost) {
    int64_t least = ceil_div(MIN_SHARE_NS, MAX(cost, 1));
    bool is_shared = runtime.parallel && count >= 2 * least;
    int threads = !is_shared ? 1 : own_team ? own_team : runtime.thread_count();
    if (threads > 1 && is_worth_waking(threads, count * cost)) {
        /* Always the whole team: libgomp ends the threads that a smaller one leaves out. */
        Queue queue = {work, context, count, threads, least, 0};
        runtime.parallel(drain, &queue, threads, 0);
    } else if (count > 0) {
        work(context, 0, count);
    }
}
