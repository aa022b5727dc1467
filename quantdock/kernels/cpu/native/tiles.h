/* One tile of outputs times one chunk of tokens. Each block is decoded once, and
 * meets every token of the chunk. The arithmetic of a token does not depend on its batch. */

enum { PREFETCH_BYTES = 2048, TOKENS_AT_ONCE = 4 };

/* The inverse of join_steps, for 2, 3 or 4 bits. */
INLINE void decode(const char *from, int bits, bool codebook, const words tables[2], words *steps) {
    words packed[4];
    UNROLL for (int i = 0; i < bits; i++) packed[i] = load_words(from + i * TILE * 4);
    if (bits == 2) {
        UNROLL for (int step = 0; step < STEPS; step++) {
            words word = packed[step / 4];
            steps[step] = codebook ? look_up(tables[step % 2], word >> (step & 2) * 2 & 0x0f0f0f0f)
                                   : word >> step % 4 * 2 & 0x03030303;
        }
        return;
    }
    if (bits == 3)
        packed[3] = (packed[0] >> 3 & 0x11111111) | (packed[1] >> 2 & 0x22222222) |
                    (packed[2] >> 1 & 0x44444444);
    UNROLL for (int step = 0; step < STEPS; step++) {
        words codes = packed[step / 2] >> step % 2 * 4 & (bits == 3 ? 0x07070707 : 0x0f0f0f0f);
        steps[step] = codebook ? look_up(tables[0], codes) : codes;
    }
}

INLINE void prefetch_block(const char *block, int bits) {
    UNROLL for (int line = 0; line < bits; line++) prefetch(block, PREFETCH_BYTES + line * TILE * 4);
}

/* A weight is (decoded - zero) * scale, where a codebook's center is already taken off. */
INLINE void load_group(const Product *product, int64_t index, int bits, bool codebook,
                       floats *scales, floats *zeros) {
    const Layer *layer = product->layer;
    prefetch(section(layer, layer->scales), (index + 16) * TILE * width_of(layer->scale_type));
    if (!codebook)
        prefetch(section(layer, layer->levels), (index + 16) * TILE * zero_width(bits));
    UNROLL for (int part = 0; part < PER_TILE; part++) {
        int64_t at = index * TILE + part * LANES;
        scales[part] = load(section(layer, layer->scales), at, layer->scale_type);
        if (codebook) {
            scales[part] *= 2;
            zeros[part] = splat(-0.5f);
        } else {
            const char *from = section(layer, layer->levels) + at * zero_width(bits);
            zeros[part] = to_floats((ints)(bits == 8 ? widen_shorts(from) : widen_bytes(from)));
        }
    }
}

typedef struct {
    floats scales[PER_TILE], offsets[PER_TILE]; /* an offset is the scale times the zero point */
} Group;

/* Parts `first` to `stop` of the tile. The counts are constants, so the sums stay in registers. */
INLINE void add_tokens(const words steps[PER_TILE][STEPS], int first, int stop, bool codebook,
                       const Group *group, bool ends_group, const Segment *segments, int tokens,
                       Sums *sums) {
    ints partial[TOKENS_AT_ONCE][PER_TILE];
    UNROLL for (int token = 0; token < tokens; token++) {
        UNROLL for (int part = first; part < stop; part++)
            partial[token][part] = (ints){0} + (codebook ? segments[token].start : 0);
    }
    UNROLL for (int step = 0; step < STEPS; step++) {
        UNROLL for (int token = 0; token < tokens; token++) {
            ints values = (ints){0} + four_bytes(segments[token].values + 4 * step);
            UNROLL for (int part = first; part < stop; part++)
                partial[token][part] = add_products(partial[token][part], steps[part][step], values);
        }
    }
    UNROLL for (int token = 0; token < tokens; token++) {
        float scale = segments[token].scale, group_sum = segments[token].group_sum;
        UNROLL for (int part = first; part < stop; part++) {
            floats products = to_floats(total(partial[token][part]));
            floats sum = sums[token][part] + products * (group->scales[part] * scale);
            sums[token][part] = ends_group ? sum - group->offsets[part] * group_sum : sum;
        }
    }
}

INLINE void add_block(const char *block, int bits, bool codebook, const words tables[2],
                      const Group *group, bool ends_group, const Segment *segments, int64_t tokens,
                      Sums *sums) {
    if (tokens >= TOKENS_AT_ONCE) {
        words steps[PER_TILE][STEPS];
        UNROLL for (int part = 0; part < PER_TILE; part++)
            decode(block + part * sizeof(words), bits, codebook, tables, steps[part]);
        for (; tokens >= TOKENS_AT_ONCE; tokens -= TOKENS_AT_ONCE) {
            __asm__("" : "+m"(steps)); /* keeps the codes in memory and the sums in registers */
            add_tokens(steps, 0, PER_TILE, codebook, group, ends_group, segments, TOKENS_AT_ONCE, sums);
            segments += TOKENS_AT_ONCE;
            sums += TOKENS_AT_ONCE;
        }
        if (!tokens)
            return;
        __asm__("" : "+r"(block)); /* decoding again beats keeping a second copy */
    }
    UNROLL for (int part = 0; part < PER_TILE; part++) {
        words steps[PER_TILE][STEPS];
        decode(block + part * sizeof(words), bits, codebook, tables, steps[part]);
        _Pragma("GCC unroll 1") for (int64_t token = 0; token < tokens; token++)
            add_tokens(steps, part, part + 1, codebook, group, ends_group, segments + token, 1, sums + token);
    }
}

INLINE void integer_tile(const Product *product, int64_t tile, const Segment *segments,
                         int64_t tokens, Sums *sums, int bits, bool codebook) {
    const Layer *layer = product->layer;
    const int block_bytes = bits * TILE * 4, low_bits = MIN(bits, 4);
    const char *codes = section(layer, layer->codes) + tile * product->blocks * block_bytes;
    const words tables[2] = {repeat_table(product->tables[0]), repeat_table(product->tables[1])};
    for (int64_t index = 0; index < product->groups; index++) {
        Group group, high;
        load_group(product, tile * product->groups + index, bits, codebook, group.scales, group.offsets);
        UNROLL for (int part = 0; part < PER_TILE; part++) {
            group.offsets[part] *= group.scales[part];
            high.scales[part] = group.scales[part] * 16;
        }
        const char *block = codes + first_block(layer, index) * block_bytes;
        const char *last = codes + (stop_block(layer, index) - 1) * block_bytes;
        for (;; block += block_bytes, segments += tokens) {
            prefetch_block(block, bits);
            if (bits == 8)
                add_block(block + block_bytes / 2, 4, false, tables, &high, false, segments, tokens, sums);
            if (block == last)
                break;
            add_block(block, low_bits, codebook, tables, &group, false, segments, tokens, sums);
        }
        add_block(block, low_bits, codebook, tables, &group, true, segments, tokens, sums);
        segments += tokens;
    }
}

/* Separate functions for one token and for many give each its own register allocation. */
#define INTEGER_TILES(name, bits, codebook)                                                     \
    OUTLINE void name##_one(                                    \
        const Product *product, int64_t tile, const void *segments, int64_t tokens, Sums *sums) { \
        Sums in_registers[1] = {0};                                                             \
        integer_tile(product, tile, segments, 1, in_registers, bits, codebook);                 \
        memcpy(sums, in_registers, tokens * sizeof(Sums));                                     \
    }                                                                                           \
    OUTLINE void name##_many(                                   \
        const Product *product, int64_t tile, const void *segments, int64_t tokens, Sums *sums) { \
        integer_tile(product, tile, segments, tokens, sums, bits, codebook);                    \
    }

INTEGER_TILES(affine2, 2, false)
INTEGER_TILES(affine3, 3, false)
INTEGER_TILES(affine4, 4, false)
INTEGER_TILES(affine8, 8, false)
INTEGER_TILES(codebook2, 2, true)
INTEGER_TILES(codebook3, 3, true)
INTEGER_TILES(codebook4, 4, true)

INLINE void expand_block(const Product *product, const char *block, const floats *scales,
                         const floats *zeros, Sums weights[BLOCK]) {
    const words tables[2] = {repeat_table(product->tables[0]), repeat_table(product->tables[1])};
    int bits = product->layer->bits;
    bool codebook = product->center;
    for (int part = 0; part < PER_TILE; part++, block += sizeof(words)) {
        words steps[STEPS], high[STEPS];
        if (bits == 2)
            decode(block, 2, codebook, tables, steps);
        else if (bits == 3)
            decode(block, 3, codebook, tables, steps);
        else
            decode(block, 4, codebook, tables, steps);
        if (bits == 8) {
            decode(block + 4 * TILE * 4, 4, false, tables, high);
            UNROLL for (int step = 0; step < STEPS; step++) steps[step] |= high[step] << 4;
        }
        floats zero = zeros[part] + (float)product->center, scale = scales[part];
        UNROLL for (int step = 0; step < STEPS; step++) {
            UNROLL for (int byte = 0; byte < 4; byte++)
                weights[4 * step + byte][part] =
                    (to_floats((ints)(steps[step] >> 8 * byte & 0xff)) - zero) * scale;
        }
    }
}

/* `tokens` is a constant, so that the partial sums stay in registers. */
INLINE void add_floats(const Sums weights[BLOCK], const float *x, int tokens, Sums *sums) {
    Sums partial[4] = {0};
    _Pragma("GCC unroll 4") for (int column = 0; column < BLOCK; column++) {
        UNROLL for (int token = 0; token < tokens; token++) {
            UNROLL for (int part = 0; part < PER_TILE; part++)
                partial[token][part] += weights[column][part] * x[token * BLOCK + column];
        }
    }
    UNROLL for (int token = 0; token < tokens; token++) {
        UNROLL for (int part = 0; part < PER_TILE; part++) sums[token][part] += partial[token][part];
    }
}

TARGET static void exact_tile(const Product *product, int64_t tile, const void *segments,
                              int64_t tokens, Sums *sums) {
    const Layer *layer = product->layer;
    const float *x = segments;
    int bits = layer->bits, block_bytes = bits * TILE * 4;
    const char *codes = section(layer, layer->codes) + tile * product->blocks * block_bytes;
    for (int64_t group = 0; group < product->groups; group++) {
        Sums scales, zeros, weights[BLOCK];
        load_group(product, tile * product->groups + group, bits, product->center, scales, zeros);
        int64_t stop = stop_block(layer, group);
        for (int64_t block = first_block(layer, group); block < stop; block++) {
            prefetch_block(codes + block * block_bytes, 4);
            expand_block(product, codes + block * block_bytes, scales, zeros, weights);
            int64_t token = 0;
            for (; token + 4 <= tokens; token += 4, x += 4 * BLOCK)
                add_floats(weights, x, 4, sums + token);
            for (; token < tokens; token++, x += BLOCK)
                add_floats(weights, x, 1, sums + token);
        }
    }
}

typedef void TileLoop(const Product *, int64_t tile, const void *segments, int64_t tokens, Sums *);

INLINE TileLoop *choose_loop(const Product *product, int64_t tokens) {
    static TileLoop *const loops[2][9][2] = {
        {[2] = {affine2_one, affine2_many},
         [3] = {affine3_one, affine3_many},
         [4] = {affine4_one, affine4_many},
         [8] = {affine8_one, affine8_many}},
        {[2] = {codebook2_one, codebook2_many},
         [3] = {codebook3_one, codebook3_many},
         [4] = {codebook4_one, codebook4_many}},
    };
    return product->exact ? exact_tile : loops[product->center > 0][product->layer->bits][tokens > 1];
}

INLINE void write_tile(const Product *product, int64_t tile, int64_t start, int64_t tokens,
                       const Sums *sums) {
    int64_t outputs = product->layer->outputs;
    for (int64_t part = 0, at = tile * TILE; part < PER_TILE && at < outputs; part++, at += LANES) {
        floats bias = {0};
        if (product->bias.count)
            bias = load_within(product->bias.data, at, outputs, product->bias.type);
        for (int64_t token = 0; token < tokens; token++) {
            char *y = element(&product->y, output_row(product, start + token), 0);
            store_within(y, at, outputs, product->y.type, sums[token][part] + bias);
        }
    }
}

/* Items run through every tile of one chunk before the next, whose activations stay cached. */
TARGET static void multiply_tiles(void *context, int64_t first, int64_t stop) {
    const Product *product = context;
    for (int64_t item = first; item < stop; item++) {
        int64_t tile = item % product->tiles, start = item / product->tiles * product->chunk;
        int64_t tokens = MIN(product->chunk, product->tokens - start);
        const char *segments = product->activations + start * product->segments * segment_bytes(product);
        Sums sums[CHUNK];
        memset(sums, 0, tokens * sizeof(Sums));
        choose_loop(product, tokens)(product, tile, segments, tokens, sums);
        write_tile(product, tile, start, tokens, sums);
    }
}
