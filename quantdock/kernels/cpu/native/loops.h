/* Every loop, compiled for the instruction set of the file that includes this one. */
#pragma once

#include "activations.h"
#include "attention.h"
#include "dense.h"
#include "exl3.h"
#include "gpu_tiles.h"
#include "low_bit_attention.h"
#include "search.h"
#include "stages.h"
#include "tiles.h"

const Isa ISA = {
    .prepare_tokens = prepare_tokens,
    .multiply_tiles = multiply_tiles,
    .multiply_exl3 = multiply_exl3,
    .mix_outputs = mix_outputs,
    .search_streams = search_streams,
    .dense_rows = dense_rows,
    .look_up_rows = look_up_rows,
    .write_tokens = write_tokens,
    .attend_items = attend_items,
    .write_low_bit = write_low_bit,
    .attend_low_bit = attend_low_bit_items,
    .enter_layer = enter_layer,
    .rotate_heads = rotate_heads,
    .enter_mlp = enter_mlp,
    .gate_rows = gate_rows,
    .leave_layer = leave_layer,
    .round_expert_inputs = round_expert_inputs,
    .first_gpu_products = first_gpu_products,
    .second_gpu_products = second_gpu_products,
#ifdef USES_AMX
    .token_step = AMX_TOKENS,
#else
    .token_step = TOKENS_AT_ONCE,
#endif
};
