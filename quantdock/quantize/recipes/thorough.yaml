# For a large model on a GPU: sixteen times the text of a small model's default, in long windows.
method: omniquant
bits: 4
samples: 128
sequence_length: 2048
held_out: 4
tuning_epochs: 2
