"""Random blocks of GGUF's types, with the matrix that the ``gguf`` package makes of them."""

import gguf
import numpy as np
import torch

from quantdock.weight.grids import from_any_blocks

# Where a block has its float16 numbers, and about how large a weight is for each unit of them.
_HALVES = {
    "Q4_0": ((0,), 5),
    "Q4_1": ((0, 2), 9),
    "Q5_0": ((0,), 9),
    "Q5_1": ((0, 2), 18),
    "Q8_0": ((0,), 74),
    "Q2_K": ((80, 82), 19),
    "Q3_K": ((108,), 43),
    "Q4_K": ((0, 2), 320),
    "Q5_K": ((0, 2), 660),
    "Q6_K": ((208,), 1400),
    "IQ4_NL": ((0,), 70),
    "IQ4_XS": ((0,), 1300),
    "MXFP4": ((), 3),
}
TYPES = list(_HALVES)
_HALVES |= {"IQ1_S": ((0,), 7), "IQ1_M": ((), 7), "IQ3_XXS": ((0,), 150), "IQ3_S": ((0,), 150)}
_HALVES |= dict.fromkeys(["IQ2_XXS", "IQ2_XS", "IQ2_S"], ((0,), 55))
GRID_TYPES = list(_HALVES)[len(TYPES) :]


def random_bytes(kind, rows, columns, seed=0):
    """uint8 [rows, bytes], of weights that keep activations near unit size.

    Scales have either sign, and those of the second block are zero.
    """
    (places, spread), rng = _HALVES[kind], np.random.default_rng(seed)
    length, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = rng.integers(256, size=(rows * columns // length, block_bytes), dtype=np.uint8)
    unit = 1 / spread / columns**0.5
    for place in places:
        half = (rng.normal(size=(len(data), 1)) * unit).astype(np.float16)
        half[1:2] = 0
        data[:, place : place + 2] = half.view(np.uint8)
    if kind == "IQ1_M":  # a nibble of its float16 tops each of the last four words
        half = (rng.normal(size=(len(data), 1)) * unit).astype(np.float16).view(np.uint16)
        data[:, 49::2] = data[:, 49::2] & 15 | (half >> np.arange(0, 16, 4) & 15) << 4
    if kind == "MXFP4":
        data[:, 0] = data[:, 0] % 3 + round(126 + np.log2(unit))
    return data.reshape(rows, -1)


def random_blocks(kind, rows=6, columns=768, seed=0):
    """A ``Weight``, and the float32 matrix. ``columns`` holds whole blocks."""
    data = random_bytes(kind, rows, columns, seed)
    dense = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    return from_any_blocks(kind, torch.from_numpy(data)), torch.from_numpy(dense)
