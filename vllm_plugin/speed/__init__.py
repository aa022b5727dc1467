"""Less time between the kernels of a step."""

ATTENTION_VARIABLE = "QUANTDOCK_QUICK_ATTENTION"  # here, since importing attention.py may fail
