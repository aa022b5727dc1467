# A first try in under four minutes on two cores: 4-bit OmniQuant on a little text.
method: omniquant
bits: 4
group_size: 64
samples: 30
sequence_length: 128
held_out: 2
