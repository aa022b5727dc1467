/* A thread that computes the experts which a GPU leaves to it. share.cu is the other side. */
#include "gpu_experts.h"

#include <stdatomic.h>
#include <time.h>

#include "isa.h"
#include "layer.h"

enum { POSTED = 1, ANSWERED };
#define SPIN_NS 3000000 /* longer than the gaps within a step, and between two */
#define LONGEST_NAP_NS 1000000

typedef struct {
    _Atomic int64_t state;
    int64_t layer, tokens, top_k;
    int64_t computed; /* experts, since the start */
    _Atomic int64_t stops;
} Header;

typedef struct {
    const GpuLayer *layers;
    int64_t layer_count, threads;
    Header *header;
    const int32_t *experts; /* negative where the GPU computes the choice itself */
    int64_t most_choices;
    Vector weights, result;
    Rows x;
} CpuWorker;

static Error check_product(const GpuLayer *layer, const GpuProduct *product) {
    bool is_fp4 = product->decoding == NVFP4 || product->decoding == MXFP4;
    int64_t group = product->group;
    REQUIRE(is_fp4 ? (group == 16 || group == 32) && !product->has_zeros
                   : product->decoding == AFFINE && (group == 32 || group == 64 || group == 128),
            "it cannot read this format from the GPU's tiles");
    REQUIRE(is_size(product->outputs) && is_size(product->inputs) &&
                is_float_type(product->scale_type) && (uint64_t)product->has_zeros <= 1,
            "a product has an impossible shape");
    int64_t rows = gpu_tile_rows(product) * GPU_ROWS, columns = gpu_halves(product) * HALF_COLUMNS;
    int64_t each = is_fp4 ? 1 : width_of(product->scale_type) + product->has_zeros;
    REQUIRE(product->codes_at >= 0 && product->groups_at >= 0 &&
                product->codes_at + rows * columns / 2 <= layer->record_bytes &&
                product->groups_at + rows * columns / group * each <= layer->record_bytes,
            "a product does not fit in its record");
    REQUIRE(is_optional(product->bias, layer->count * rows) &&
                (!is_fp4 || product->divisors.length == layer->count * rows),
            "the biases or divisors do not match the experts");
    return NULL;
}

static Error check_gpu_layer(const GpuLayer *layer, const Rows *x) {
    const GpuProduct *first = &layer->first, *second = &layer->second;
    TRY(check_product(layer, first));
    TRY(check_product(layer, second));
    bool is_gated = first->outputs == 2 * second->inputs && second->inputs % 8 == 0;
    REQUIRE((is_gated || first->outputs == second->inputs) && first->inputs == x->width &&
                second->outputs == x->width,
            "an expert's products do not fit together");
    return NULL;
}

static int by_expert(const void *a, const void *b) {
    const Choice *one = a, *other = b;
    return one->expert != other->expert ? one->expert - other->expert : one->token - other->token;
}

static Error answer(const CpuWorker *worker, Choice *choices, int32_t *runs, HalfInputs *inputs,
                    HalfInputs *hidden) {
    Header *header = worker->header;
    REQUIRE((uint64_t)header->layer < (uint64_t)worker->layer_count && is_size(header->top_k) &&
                is_size(header->tokens) && header->tokens <= worker->x.count &&
                header->tokens * header->top_k <= worker->most_choices,
            "the GPU's request does not fit");
    const GpuLayer *layer = worker->layers + header->layer;
    GpuJob job = {layer, worker->x, (float *)worker->result.data, choices, runs, 0, inputs, hidden};
    job.x.count = header->tokens;
    int32_t count = 0;
    for (int32_t pair = 0; pair < header->tokens * header->top_k; pair++)
        if ((uint64_t)worker->experts[pair] < (uint64_t)layer->count)
            choices[count++] =
                (Choice){worker->experts[pair], pair / header->top_k, worker->weights.data[pair]};
    qsort(choices, count, sizeof *choices, by_expert);
    for (int32_t i = 0; i < count; i++)
        if (i == 0 || choices[i].expert != choices[i - 1].expert)
            runs[job.run_count++] = i;
    runs[job.run_count] = count;
    int64_t width = job.x.width, inner = layer->second.inputs;
    parallel_for(isa->round_expert_inputs, &job, job.x.count * gpu_halves(&layer->first), 100);
    int64_t items = job.run_count * gpu_halves(&layer->second);
    parallel_for(isa->first_gpu_products, &job, items, 6 * width);
    parallel_for(isa->second_gpu_products, &job, gpu_tile_rows(&layer->second), count * inner);
    header->computed += job.run_count;
    return NULL;
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Returns whether there is a request, and otherwise that the thread is to stop. */
static bool await_request(Header *header) {
    for (int64_t start = now(); atomic_load(&header->state) != POSTED;) {
        if (atomic_load(&header->stops))
            return false;
        int64_t waited = now() - start;
        if (waited > SPIN_NS)
            nanosleep(&(struct timespec){0, MIN(waited / 64, LONGEST_NAP_NS)}, NULL);
    }
    return true;
}

/* Answers until it is told to stop. */
EXPORT Error qd_serve_gpu(const CpuWorker *worker) {
    const Rows *x = &worker->x;
    REQUIRE(has_shape(x, x->count, x->width) && worker->result.length == x->count * x->width &&
                is_size(worker->most_choices) && worker->weights.length == worker->most_choices,
            "the parts of the mailbox do not match");
    int64_t widest = x->width;
    for (int64_t i = 0; i < worker->layer_count; i++) {
        TRY(check_gpu_layer(worker->layers + i, x));
        widest = MAX(widest, worker->layers[i].second.inputs);
    }
    int64_t most = worker->most_choices, halves = 2 * ceil_div(widest, GPU_COLUMNS);
    HalfInputs *inputs = aligned_alloc(64, (x->count + most) * halves * sizeof *inputs);
    Choice *choices = malloc(most * sizeof *choices);
    int32_t *runs = malloc((most + 1) * sizeof *runs);
    Error error = inputs && choices && runs ? NULL : "out of memory";
    use_team_of(worker->threads);
    while (!error && await_request(worker->header))
        if (!(error = answer(worker, choices, runs, inputs, inputs + x->count * halves)))
            atomic_store(&worker->header->state, ANSWERED);
    use_team_of(0);
    free(inputs), free(choices), free(runs);
    return error;
}
