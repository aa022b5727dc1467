"""A streamed model run from end to end, many times over."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from quantdock.memory import free_bytes
from quantdock.quantize.model.streamed_model import StreamedModel

_BLOCKS_SHARE = {"cpu": 0.5, "cuda": 0.75}  # of the free memory
_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}
# cuDNN's is left out, as it builds a plan for each new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def quick_dtype(device: torch.device) -> torch.dtype:
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 else torch.float32


def quick_products(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, quick_dtype(device) == torch.bfloat16)


@contextmanager
def differentiating() -> Iterator[None]:
    with torch.enable_grad(), warnings.catch_warnings():
        # Torch says so when autograd's thread begins with a product, and then mends it.
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS")
        yield


def room_on(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return free_bytes(device)


def batches(model: StreamedModel, windows: Tensor) -> tuple[Tensor, ...]:
    return windows.split(max(1, _BATCH_TOKENS[model.device.type] // windows.shape[1]))


def loaded_block_bytes(model: StreamedModel) -> int:
    """Of the largest, as `whole_model` holds it."""
    return model.block_bytes // 4 * quick_dtype(model.device).itemsize


def fits_whole(model: StreamedModel) -> bool:
    """If not, writing text reads some of its blocks again for every token."""
    size = len(model.blocks) * loaded_block_bytes(model)
    return size <= room_on(model.device) * _BLOCKS_SHARE[model.device.type]


@contextmanager
def whole_model(model: StreamedModel) -> Iterator[None]:
    """Blocks stay loaded while they fit; the others are read at every step."""
    dtype = quick_dtype(model.device)
    with ExitStack() as stack, quick_products(model.device), sdpa_kernel(_ATTENTION):
        stack.enter_context(model.loaded(None, dtype))
        spare = room_on(model.device) * _BLOCKS_SHARE[model.device.type]
        size, kept = loaded_block_bytes(model), list[str]()
        passing = stack.enter_context(ExitStack())

        def load(name: str, *_: object) -> None:
            if name not in kept:
                fits = (len(kept) + 1) * size <= spare
                kept.extend([name] * fits)
                (stack if fits else passing).enter_context(model.loaded(name, dtype))

        for name, block in model.blocks.items():  # only once it runs, as a tower never does
            stack.enter_context(block.register_forward_pre_hook(partial(load, name)))
            stack.enter_context(block.register_forward_hook(lambda *_: passing.close()))
        yield
