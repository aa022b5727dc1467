"""The quantizers. `driver.quantize` runs any of them; nothing is imported until it is asked for."""
