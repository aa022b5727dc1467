"""The quantizers, which `driver.quantize` runs. Nothing is imported until it is asked for."""
