"""A checkpoint's quantization settings, with one reader for each dialect."""
