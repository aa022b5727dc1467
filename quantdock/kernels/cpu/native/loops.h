/* Every loop, compiled for the instruction set of the file that includes this one. */
#include "activations.h"
#include "tiles.h"

const Isa ISA = {prepare_tokens, multiply_tiles};
