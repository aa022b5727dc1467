"""What vLLM offers, as plain data.

Asking vLLM's FlashInfer backend would import FlashInfer, which starts CUDA, and `quantdock inspect`
has no vLLM to ask. Tests hold these tables to vLLM's own answers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantdock.hosting.plan import Plan, make_plan
from quantdock.hosting.plan.facts import (
    AMPERE,
    TURING,
    Backend,
    Capability,
    Device,
    Engine,
    Model,
    capability_text,
)

FLASHINFER, FLASH_ATTN, TRITON_ATTN = "FLASHINFER", "FLASH_ATTN", "TRITON_ATTN"

# Some of these raise on a soft cap, and some drop it without a word.
IGNORING_BACKENDS = (
    "B12X",
    "FLASHINFER_TS",
    "FLEX_ATTENTION",
    "HPC_ATTN",
    "NO_ATTENTION",
    "ROCM_ATTN",
    "ROCM_OCTAVE",
    "TORCH_SDPA",
    "TURBOQUANT",
    "ULTRAQUANT",
)
# These apply it, and are used only where a user names them.
NAMED_BACKENDS = (
    "FLASH_ATTN_DIFFKV",
    "ROCM_RDNA_ATTN",
    "TRITON_ATTN_DIFFKV",
    "TRITON_FLASH_ATTN",
    "TRITON_FLASHINFER",
)
_ROCM_BACKENDS = ("ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "ROCM_SEGMENTED_ATTN")

_HALF = ("bfloat16", "float16")
_PLAIN_CACHES = ("auto", *_HALF)
_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_PER_TOKEN_CACHES = ("int4_per_token_head", "int8_per_token_head", "fp8_per_token_head")
_NEWEST_FOR_FLASHINFER: Capability = (12, 1)
_PREBUILT_HEAD_SIZES = (64, 128, 256)


@dataclass(frozen=True)
class Setup:
    """What the installation and vLLM's other settings mean for attention."""

    has_flashinfer: bool = True
    has_prebuilt_kernels: bool = False
    has_compiler: bool = True
    kv_cache_dtype: str = "auto"
    prefix_lm: bool = False  # image tokens attend to each other
    encoder: bool = False
    batch_invariant: bool = False


def vllm_engine(
    model: Model,
    device: Device,
    setup: Setup,
    default_dtype: str | None = None,
    limits: tuple[str, ...] = (),
) -> Engine:
    return Engine(
        "vLLM",
        _backends(model, device, setup),
        default_dtype=default_dtype,
        has_guard=True,
        limits=limits,
    )


def plan_for_vllm(config: Mapping[str, Any], capability: str | float | Capability) -> Plan:
    """The plan on an NVIDIA card that is not here, with vLLM as pip installs it and nvcc."""
    model, device = Model.from_config(config), Device.nvidia(capability)
    limits: tuple[str, ...] = ()
    if device.oldest and device.oldest < TURING:
        limits = (
            f"vLLM's wheel and its torch start at capability {capability_text(TURING)}: "
            f"{device} needs both built for it with CUDA 12",
        )
    setup = Setup(prefix_lm=config.get("model_type") == "paligemma")
    engine = vllm_engine(model, device, setup, limits=limits)
    return make_plan(model, device, engine)


def _backends(model: Model, device: Device, setup: Setup) -> tuple[Backend, ...]:
    triton = Backend(
        TRITON_ATTN,
        applies_soft_cap=not setup.encoder,  # its kernel for encoders has no cap
        unavailable=_cache_refusal(setup, *_FP8_CACHES, *_PER_TOKEN_CACHES),
    )
    capping: tuple[Backend, ...]
    if device.platform == "cuda":
        capping = (_flashinfer(model, device, setup), _flash_attention(setup), triton)
    elif device.platform == "rocm":
        capping = (triton, *map(Backend, _ROCM_BACKENDS))
    else:
        return ()
    return *capping, *(Backend(name, applies_soft_cap=False) for name in IGNORING_BACKENDS)


def _flashinfer(model: Model, device: Device, setup: Setup) -> Backend:
    prebuilt = setup.has_prebuilt_kernels and model.head_size in _PREBUILT_HEAD_SIZES
    refusals = {
        "is not installed": not setup.has_flashinfer,
        "has neither prebuilt kernels nor nvcc and ninja": not (prebuilt or setup.has_compiler),
        "does not know this GPU": max(device.capabilities, default=AMPERE) > _NEWEST_FOR_FLASHINFER,
        "cannot cap bidirectional attention": setup.prefix_lm or setup.encoder,
        "is not batch-invariant": setup.batch_invariant,
    }
    refusal = next((why for why, holds in refusals.items() if holds), None)
    slow_start = (
        "FlashInfer has no prebuilt kernels for this model, so the first start compiles for "
        "several minutes: run `vllm download-kernels`, or pass --attention-backend TRITON_ATTN"
    )
    return Backend(
        FLASHINFER,
        min_capability=AMPERE,
        head_sizes=(*_PREBUILT_HEAD_SIZES, 512),
        dtypes=_HALF,
        unavailable=refusal or _cache_refusal(setup, *_FP8_CACHES, "nvfp4"),
        warning=None if prebuilt else slow_start,
    )


def _flash_attention(setup: Setup) -> Backend:
    # Only some of its versions take an fp8 cache or a bidirectional prefix; Triton always does.
    prefix = "may not take a bidirectional prefix" if setup.prefix_lm else None
    return Backend(
        FLASH_ATTN,
        min_capability=AMPERE,
        head_sizes=range(8, 257, 8),
        dtypes=_HALF,
        unavailable=prefix or _cache_refusal(setup),
    )


def _cache_refusal(setup: Setup, *quantized: str) -> str | None:
    if setup.kv_cache_dtype in (*_PLAIN_CACHES, *quantized):
        return None
    return f"does not take a {setup.kv_cache_dtype} KV cache"
