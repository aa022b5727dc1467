/* Checking a packed layer, and moving codes into and out of its blocks. */
#include "isa.h"
#include "layer.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

static bool fits(int64_t offset, int64_t size, int64_t bytes) {
    return offset >= (int64_t)sizeof(Layer) && offset % 4 == 0 && offset <= bytes &&
           size <= bytes - offset;
}

static bool has_decoder(const Layer *layer) {
    int64_t bits = layer->bits, decoding = layer->decoding;
    if (is_exl3(layer))
        return bits >= 1 && bits <= 8;
    if (decoding == AFFINE || decoding == OFFSETS)
        return bits >= 2 && bits <= 8 && bits != 7;
    if (decoding == INTEGER_LEVELS || decoding == TRELLIS)
        return bits >= 2 && bits <= 4;
    return bits == (decoding == FP8 ? 8 : 4);
}

static Error check_scales(const Layer *layer) {
    int64_t last = layer->decoding == OFFSETS ? NIBBLE_MULTIPLES : MULTIPLES;
    REQUIRE(layer->scale_type >= 0 && layer->scale_type <= (is_exl3(layer) ? BFLOAT16 : last),
            "unsupported type of scales");
    REQUIRE(layer->has_zeros == 0 || (layer->has_zeros == 1 && layer->decoding == AFFINE),
            "only affine codes have zero points");
    REQUIRE(layer->super_shift >= 0 && layer->super_shift < 16 && layer->super_start >= 0 &&
                layer->super_start < 1 << layer->super_shift,
            "the super-blocks are out of range");
    return NULL;
}

Error check_layer(const Layer *layer, int64_t bytes) {
    REQUIRE(layer && (uintptr_t)layer % 8 == 0 && bytes >= (int64_t)sizeof(Layer),
            "the packed layer has no header");
    int64_t bits = layer->bits, size = layer->group_size, columns = layer->columns;
    REQUIRE((layer->decoding >= AFFINE && layer->decoding <= EXL3_AND_A_HALF) ||
                layer->decoding == WIDE_LEVELS,
            "unknown decoding");
    REQUIRE(has_decoder(layer), "unsupported bits");
    REQUIRE(is_size(size) && is_size(columns) && is_size(layer->outputs) && is_size(layer->inputs),
            "a size of the layer is out of range");
    REQUIRE(layer->scale_span == (layer->decoding == TRELLIS ? columns : size),
            "the scales do not follow the groups");
    REQUIRE(layer->has_gather || layer->inputs == columns, "inputs and columns differ");
    TRY(check_scales(layer));
    REQUIRE(layer->rotation >= NO_ROTATION && layer->rotation <= SMALL_BLOCKS, "unknown rotation");
    REQUIRE(layer->rotation != BUTTERFLY ||
                (size >= BLOCK && (size & (size - 1)) == 0 && columns % size == 0),
            "the butterfly needs whole groups of a power of two, 32 or more");

    int64_t rows = ceil_div(layer->outputs, TILE) * TILE;
    int64_t groups = ceil_div(columns, layer->scale_span), scales = rows * groups;
    int64_t supers = (layer->scale_type >= MULTIPLES) * rows * (super_block(layer, groups - 1) + 1);
    int64_t levels = layer->has_zeros * scales * zero_width(bits);
    if (layer->decoding == INTEGER_LEVELS || layer->decoding == WIDE_LEVELS)
        levels = 1 << bits;
    if (layer->decoding == TRELLIS) {
        levels = 2 * 16;
        REQUIRE(columns % STREAM == 0, "a trellis needs whole streams of 64 columns");
    }
    if (is_exl3(layer)) {
        rows = layer->rows, scales = layer->outputs, levels = 4 * layer->outputs;
        REQUIRE(is_size(rows) && rows % MIXED == 0 && layer->rotation == BUTTERFLY && size == MIXED,
                "EXL3 needs whole Hadamard transforms on both sides");
    }
    int64_t factors = layer->rotation == SMALL_BLOCKS ? BANDS : layer->rotation == BUTTERFLY;
    int64_t codes = rows * ceil_div(columns, BLOCK) * half_bits(layer) * 2;
    int64_t overread = is_exl3(layer) ? 7 * 4 : 0; /* by lanes that wrap round */
    REQUIRE(fits(layer->codes, codes + overread, bytes) &&
                fits(layer->scales, scales * scale_bytes(layer), bytes) &&
                fits(layer->supers, supers * terms_of(layer) * 2, bytes) &&
                fits(layer->levels, levels, bytes) &&
                fits(layer->gather, layer->has_gather ? columns * 4 : 0, bytes) &&
                fits(layer->factors, factors * columns * 4, bytes),
            "the packed layer is shorter than its shape needs");
    return NULL;
}

/* A byte of the first word, and the same byte of the next ones, hold the steps end to end. But at 3
 * bits each has a nibble, and the spare top bits hold steps 6 and 7. 8 bits are two planes of 4. */
static inline void join_steps(const uint32_t *steps, uint32_t *words, int bits) {
    for (int i = 0; i < bits; i++) {
        uint32_t word = 0;
        if (bits == 3 || bits == 8) {
            int pair = 2 * (i % 4), plane = 4 * (i / 4);
            word = (steps[pair] >> plane & 0x0f0f0f0f) | (steps[pair + 1] >> plane & 0x0f0f0f0f)
                                                             << 4;
            if (bits == 3)
                word |= ((steps[6] | steps[7] << 4) >> i & 0x11111111) << 3;
        } else {
            for (int step = 8 * i / bits; step * bits < 8 * (i + 1); step++) {
                int shift = step * bits - 8 * i;
                word |= (shift < 0 ? steps[step] >> -shift : steps[step] << shift) &
                        in_each_byte(MAX(shift, 0), MIN(shift + bits, 8));
            }
        }
        words[i * TILE] = word;
    }
}

static inline void pack_row(const Codes *call, int64_t row, int bits) {
    uint32_t *words = words_of(call, row), steps[STEPS];
    const uint8_t *codes = call->codes + row * call->columns, *end = codes + call->columns;
    for (; codes < end; codes += BLOCK, words += bits * TILE) {
        memcpy(steps, codes, BLOCK);
        join_steps(steps, words, bits);
    }
}

static void pack_tiles(void *context, int64_t first, int64_t stop) {
    const Codes *call = context;
    for (int64_t row = first * TILE; row < stop * TILE; row++) {
        switch (call->layer->bits) {
        case 2: pack_row(call, row, 2); break;
        case 3: pack_row(call, row, 3); break;
        case 4: pack_row(call, row, 4); break;
        case 5: pack_row(call, row, 5); break;
        case 6: pack_row(call, row, 6); break;
        default: pack_row(call, row, 8);
        }
    }
}

static Error move_codes(Codes *call, Work *work) {
    TRY(check_layer(call->layer, call->layer_bytes));
    REQUIRE(!is_exl3(call->layer), "EXL3 has no code for each weight");
    REQUIRE(call->codes && call->rows == ceil_div(call->layer->outputs, TILE) * TILE &&
                call->columns == ceil_div(call->layer->columns, BLOCK) * BLOCK,
            "the codes do not have the layer's shape");
    parallel_for(work, call, call->rows / TILE, call->columns * 4);
    return NULL;
}

EXPORT Error qd_pack(Codes *call) { return move_codes(call, pack_tiles); }
EXPORT Error qd_unpack(Codes *call) { return move_codes(call, isa->unpack_tiles); }

typedef struct {
    uintptr_t start, bytes;
} Memory;

/* Weights are streamed on every token, and hardware prefetch stops at each small page's end. */
EXPORT Error qd_prefer_huge_pages(const Memory *call) {
#ifdef MADV_HUGEPAGE
    const uintptr_t page = 1 << 21;
    uintptr_t first = (call->start + page - 1) & -page, stop = (call->start + call->bytes) & -page;
    if (first < stop)
        madvise((void *)first, stop - first, MADV_HUGEPAGE);
#endif
    return NULL;
}
