"""What the plugin adds to vLLM. Each part is turned off alone when its probe fails."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator

from quantdock.errors import QuantdockError
from quantdock.hosting.patching import Features, Original, Patch

FEATURES = Features("vLLM", "0.35 and 0.36")
require = FEATURES.require

logger = logging.getLogger("vllm.quantdock")

_costs: dict[str, str] = {}
_devices: dict[str, str | None] = {}


def _feature(name: str, cost: str, device: str | None = None) -> str:
    _costs[name], _devices[name] = cost, device
    return name


_gpu_feature = functools.partial(_feature, device="cuda")
_cpu_feature = functools.partial(_feature, device="cpu")


PACKED = _feature("serving packed weights", "models that need quantdock are refused")
ROUTING = _feature(
    "telling from a model's files whether vLLM can serve it alone",
    "quantdock takes every model whose config names a format that it reads",
)
STREAMER = _feature("loading packed weights with the Run:ai streamer", "object storage is refused")
OFFLINE_GGUF = _feature("finding ORG/REPO:QUANT offline", "such a model needs its file's path")
LOW_BIT_CACHE = _feature("the low-bit KV cache", "its values of --kv-cache-dtype are refused")
UNTIDY_CONFIGS = _feature("reading untidy config files", "a byte-order mark is an error")
FLOAT16 = _feature("the safe choice of float16", "Gemma needs bfloat16 or float32")
ATTENTION = _feature(
    "the choice of attention that keeps a soft cap",
    "packed models with a soft cap are refused, and vLLM chooses for dense ones",
)
LARGE_HEADS = _gpu_feature("attention with large heads before Ampere", "heads over 256 fail there")
OVERLAP = _gpu_feature("overlapping torch.compile's kernels with ours", "decoding is slower")
FUSION = _feature("fusing activations and norms into projections", "each layer is slower")
QUICK_STEPS = _gpu_feature("decoding with fewer launches", "a small model decodes a sixth slower")
QUICK_ATTENTION = _gpu_feature("attending for small batches in one launch", "decoding is slower")
REPLAYED_VERIFICATION = _gpu_feature(
    "verifying drafts in one launch", "speculation is slower where the host sets the pace"
)
MEASURED_EXPERT_MEMORY = _gpu_feature(
    "sizing the cache of experts by vLLM's measurement", "expert_memory's auto is an estimate"
)
DRAFT_HEADS = _gpu_feature("drafting from a 4-bit copy of a dense head", "each draft is slower")
PACKED_DRAFTS = _feature(
    "serving a draft as its target is served", "a packed draft may be slower or accepted less often"
)
METRICS = _feature("reporting in /metrics", "some of quantdock's figures are missing there")
OLDER_CALLS = _feature("GPTQModel's older generate call", "GPTQModel refuses max_length")
CPU_RUNNER = _cpu_feature("serving on the CPU", "every model is refused there")
CPU_FUSED_LAYERS = _cpu_feature(
    "running a decoder layer in one call on the CPU", "a small model decodes a third slower"
)
CPU_LATENT_ATTENTION = _cpu_feature("latent attention on the CPU", "such models are refused")
CPU_RECURRENT = _cpu_feature("running recurrent layers on the CPU", "such models are refused")
CPU_CACHED_STATES = _cpu_feature(
    "prefix caching for recurrent layers on the CPU", "such models need --no-enable-prefix-caching"
)
CPU_SPECULATION = _cpu_feature("speculative decoding on the CPU", "it is refused there")
CPU_UNGATED_EXPERTS = _cpu_feature("running experts without a gate on the CPU", "vLLM refuses them")
CPU_DENSE_EXPERTS = _cpu_feature("running unquantized experts on the CPU", "vLLM refuses them")
CPU_SAMPLING = _cpu_feature(
    "fast sampling on the CPU", "top-k and top-p take a third of a small model's step"
)
CPU_QUICK_CACHE = _cpu_feature(
    "a KV cache on the CPU that takes memory only as it fills", "the start takes all of it"
)


def on_device(device_type: str) -> list[str]:
    """The features that mean something there."""
    return [name for name, device in _devices.items() if device in (None, device_type)]


def has(feature: str) -> bool:
    return feature not in FEATURES.lost


def lose(feature: str, difference: str) -> None:
    """``difference`` completes "because this vLLM ..."."""
    if has(feature):
        FEATURES.lose([feature], difference)
        cost = _costs.get(feature, "what needs it is refused")
        logger.warning("quantdock: %s. Without it, %s", FEATURES.refusal(feature), cost)


def patch(
    target: str, *features: str, agrees: Callable[[Original], bool] | None = None
) -> Callable[[Original], Patch]:
    """Makes a function the `Patch` of ``target``, for the reason that its docstring gives.

    It takes the original first. ``target`` must have its other named parameters, but for those
    before a ``/``.
    """

    def of(function: Original) -> Patch:
        _, *own = inspect.signature(function).parameters.values()
        named = (p.name for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        return Patch(target, function, features, function.__doc__ or "", tuple(named), agrees)

    return of


@contextlib.contextmanager
def failing_safe(feature: str) -> Iterator[None]:
    """Around our code in a dense model's path: a surprise costs the feature, not the model."""
    try:
        yield
    except QuantdockError:
        raise
    except Exception as error:
        lose(feature, f"made it fail with {type(error).__name__}: {error}")
