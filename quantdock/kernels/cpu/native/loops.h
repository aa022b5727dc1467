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

#define DEFINED(loop) .loop = loop,

const Isa ISA = {
    EACH_LOOP(DEFINED)
#ifdef USES_AMX
    .token_step = AMX_TOKENS,
#else
    .token_step = TOKENS_AT_ONCE,
#endif
};
