"""A setting of torch's that must be made before it touches a GPU."""

import os


def grow_gpu_memory_in_place() -> None:
    """A cache that grows by a token never fits a freed block, so freed ones would fill the GPU."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
