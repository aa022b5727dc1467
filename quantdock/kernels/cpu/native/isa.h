/* The loops that are compiled once for each instruction set. */
#pragma once

#include "common.h"

typedef struct {
    Work *prepare_tokens, *multiply_tiles, *dense_rows;
    Work *write_tokens, *attend_items;
    Work *enter_layer, *rotate_heads, *enter_mlp, *gate_rows, *leave_layer;
} Isa;

extern const Isa *isa;
extern const Isa isa_portable, isa_avx2, isa_avx512, isa_neon;

#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || \
                             (defined(__linux__) && (!__clang__ || __clang_major__ >= 16)))
#define HAS_NEON_PATH
#endif
