/* The loops that are compiled once for each instruction set. */
#pragma once

#include "common.h"

#define EACH_LOOP(F)                                                                               \
    F(prepare_tokens) F(multiply_tiles) F(multiply_exl3) F(mix_outputs) F(dense_rows)              \
    F(look_up_rows) F(unpack_tiles) F(search_streams) F(write_tokens) F(attend_items)              \
    F(write_low_bit) F(attend_low_bit_items) F(enter_layer) F(rotate_heads) F(enter_mlp)           \
    F(gate_rows) F(leave_layer) F(round_expert_inputs) F(first_gpu_products) F(second_gpu_products)
#define DECLARED(loop) Work *loop;

typedef struct {
    EACH_LOOP(DECLARED)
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
