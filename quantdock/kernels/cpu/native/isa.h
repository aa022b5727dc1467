/* The loops that are compiled once for each instruction set. */
#pragma once

#include "common.h"

typedef struct {
    Work *prepare_tokens, *multiply_tiles, *multiply_exl3, *mix_outputs, *dense_rows, *look_up_rows;
    Work *search_streams, *write_tokens, *attend_items, *write_low_bit, *attend_low_bit;
    Work *enter_layer, *rotate_heads, *enter_mlp, *gate_rows, *leave_layer;
    Work *round_expert_inputs, *first_gpu_products, *second_gpu_products;
    int token_step; /* a chunk of a multiple of this many tokens wastes nothing */
} Isa;

extern const Isa *isa;
extern const Isa isa_portable, isa_avx2, isa_avx512, isa_neon, isa_amx;

#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_AMX_PATH
#endif

#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || \
                             (defined(__linux__) && (!__clang__ || __clang_major__ >= 16)))
#define HAS_NEON_PATH
#endif
