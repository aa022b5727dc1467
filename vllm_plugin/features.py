"""What the plugin adds to vLLM, each part of which is turned off alone when its patch fails."""

import contextlib
import logging
from collections.abc import Iterator

from quantdock.errors import QuantdockError
from quantdock.hosting.patching import Features

PACKED = "serving packed weights"
ROUTING = "telling from a model's files whether vLLM can serve it alone"
STREAMER = "loading packed weights with the Run:ai streamer"
LOW_BIT_CACHE = "the low-bit KV cache"
UNTIDY_CONFIGS = "reading untidy config files"
FLOAT16 = "the safe choice of float16"
ATTENTION = "the choice of attention that keeps a soft cap"
LARGE_HEADS = "attention with large heads before Ampere"
OVERLAP = "overlapping torch.compile's kernels with ours"
FUSED_GATES = "fusing an MLP's activation into its first product"
QUICK_STEPS = "decoding with fewer launches"
OLDER_CALLS = "GPTQModel's older generate call"
CPU_DELTA_RULE = "linear attention on the CPU"
CPU_CACHED_STATES = "prefix caching for recurrent layers on the CPU"
CPU_UNGATED_EXPERTS = "experts without a gate on the CPU"
CPU_DENSE_EXPERTS = "unquantized experts on the CPU"
CPU_SAMPLING = "fast sampling on the CPU"
CPU_QUICK_CACHE = "a KV cache on the CPU that takes memory only as it fills"

FEATURES = Features("vLLM", "0.35 and 0.36")
require = FEATURES.require

logger = logging.getLogger("vllm.quantdock")


def has(feature: str) -> bool:
    return feature not in FEATURES.lost


def warn_of(feature: str) -> None:
    logger.warning("quantdock: %s", FEATURES.refusal(feature))


@contextlib.contextmanager
def failing_safe(feature: str) -> Iterator[None]:
    """Around our code in a dense model's path: a surprise costs the feature, not the model."""
    try:
        yield
    except QuantdockError:
        raise
    except Exception as error:
        FEATURES.lose([feature], f"made it fail with {type(error).__name__}: {error}")
        warn_of(feature)
