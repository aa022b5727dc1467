# Symmetric 4-bit in groups of 128: stock vLLM reads it, and it converts to Marlin without loss.
method: omniquant
bits: 4
group_size: 128
symmetric: true
