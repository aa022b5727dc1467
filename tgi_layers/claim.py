"""Which checkpoints we load: those named by our methods, and those that TGI refuses or misreads."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from quantdock.checkpoint.reader import Checkpoint, holds_packed_layers
from quantdock.checkpoint.spec import is_embedding, is_head
from quantdock.errors import QuantdockError
from tgi_layers.methods import OUR_VALUES, TGI_VALUES

logger = logging.getLogger("quantdock")

_FORMAT_OF_TGI_METHOD = {"gptq": "gptq", "awq": "awq_gemm", "marlin": "marlin"}

# TGI's code for these reads the weights in a way that suits only dense ones.
DENSE_ONLY_FAMILIES = ("gpt2", "gpt_bigcode")
_MISREAD_FAMILIES = (*DENSE_ONLY_FAMILIES, "gpt_neox")  # it orders NeoX's heads only when dense
_ALWAYS_DENSE = (".gate", ".project_in", ".project_out")
_BIAS_FREE_FAMILIES = ("gemma", "gemma2", "gemma3_text", "llama", "mistral", "mixtral", "phi3")


@dataclass(frozen=True)
class Request:
    """What TGI was asked for, and what it has to do it with."""

    quantize: str | None = None  # one of our methods or of TGI's
    dtype: str | None = None
    shards: int = 1
    has_marlin: bool = False  # an NVIDIA GPU of capability 8.0 or later
    has_own_model: bool = True  # False where it would fall back to Transformers


@dataclass(frozen=True)
class Claim:
    checkpoint: Checkpoint
    reason: str


def claim(folder: Path, request: Request) -> Claim | None:
    """None leaves the model to TGI. Raises for a damaged checkpoint in one of our formats."""
    if request.quantize in OUR_VALUES:
        return Claim(_open_as(folder, request.quantize), f"--quantize {request.quantize}")
    if not holds_packed_layers(folder):
        return None
    checkpoint = Checkpoint(folder)
    if request.quantize not in (None, *_FORMAT_OF_TGI_METHOD):
        raise QuantdockError(
            f"{folder} is already quantized ({checkpoint.describe()}): "
            f"drop --quantize {request.quantize}"
        )
    if reason := next(_faults_of_stock_tgi(checkpoint, request), None):
        return Claim(checkpoint, f"TGI {reason}")
    assert checkpoint.spec is not None
    method = checkpoint.spec.method
    logger.info("quantdock: TGI reads this model itself; --quantize %s uses our kernels", method)
    return None


def _open_as(folder: Path, method: str) -> Checkpoint:
    checkpoint = Checkpoint(folder)
    if checkpoint.spec is None:
        maker = "awq" if method == "awq-ipex" else method
        raise QuantdockError(
            f"{folder} is not quantized: run `quantdock quantize --method {maker}` on it first"
        )
    if (fitting := checkpoint.spec.method) != method:
        raise QuantdockError(
            f"{folder} is {checkpoint.describe()}, not {method}: pass --quantize {fitting}"
        )
    return checkpoint


def _faults_of_stock_tgi(checkpoint: Checkpoint, request: Request) -> Iterator[str]:
    """Cheapest first: the last ones read tensors."""
    spec, config, layers = checkpoint.spec, checkpoint.config, checkpoint.layers
    assert spec is not None
    stated = config.get("quantization_config")
    stated = stated if isinstance(stated, dict) else {}
    label, family = stated.get("quant_method"), config.get("model_type")
    if label not in TGI_VALUES and (label or request.quantize is None):
        yield f"does not know the method {label!r}" if label else "finds no method in config.json"
    method = request.quantize or label
    converts_awq = method == "gptq" and label == "awq" and spec.format == "awq_gemm"
    if _FORMAT_OF_TGI_METHOD.get(str(method)) != spec.format and not converts_awq:
        yield f"would read the {spec.format} layout as {method}"
    if spec.format == "marlin" and not (request.has_marlin and request.quantize):
        yield "runs Marlin only with --quantize marlin, on capability 8.0 or later"
    widths = {layer.bits for layer in layers.values()}
    if widths != {4} and not (widths == {8} and request.has_marlin and spec.sym):
        yield f"has no fast kernel for {'/'.join(map(str, sorted(widths)))}-bit weights"
    if (stated.get("bits"), stated.get("group_size")) != (spec.bits, spec.group_size):
        yield "finds no plain bits and group_size in config.json"
    if spec.dynamic:
        yield "ignores per-layer settings"
    if not request.has_own_model or family in _MISREAD_FAMILIES:
        yield f"cannot load a quantized {family}"
    if request.dtype:
        yield "refuses --dtype for a quantized model"
    yield from _layer_faults(checkpoint, request)
    yield from _tensor_faults(checkpoint, stated.get("desc_act") is True)


def _layer_faults(checkpoint: Checkpoint, request: Request) -> Iterator[str]:
    assert checkpoint.spec is not None
    spec = checkpoint.spec
    files = {header.path for header in checkpoint.files.headers.values()}
    if files != set(checkpoint.folder.glob("*.safetensors")):
        yield "would also read a stray weights file"
    for name, layer in checkpoint.layers.items():
        if is_head(name) or is_embedding(name) or name.endswith(_ALWAYS_DENSE):
            yield f"expects {name} to be dense"
        size = layer.group_size
        if size < layer.in_features and layer.in_features % (size * request.shards):
            yield f"cannot split the {layer.in_features} inputs of {name} into whole groups"
        if spec.format == "gptq" and f"{name}.g_idx" not in layer.tensor_names:
            yield f"needs a g_idx for {name}"
        if ".experts." in name and not (request.has_marlin and (spec.sym or spec.label == "awq")):
            yield "would run every expert for every token"
    blocks = tuple({name.rsplit(".", 2)[0] + "." for name in checkpoint.layers})
    for name in checkpoint.dense_names:
        if name.endswith("proj.weight") and name.startswith(blocks):
            yield f"expects {name} to be packed"


def _tensor_faults(checkpoint: Checkpoint, states_act_order: bool) -> Iterator[str]:
    zeros, config, headers = checkpoint.zero_points, checkpoint.config, checkpoint.files.headers
    if zeros.convention == "v2" or zeros.all_ones:
        yield f"would misread these {zeros.convention} zero points"
    if checkpoint.has_act_order and not states_act_order:
        yield "would miss the act-order that config.json does not state"
    reads_biases = config.get("model_type") not in _BIAS_FREE_FAMILIES or (
        config.get("attention_bias") and config.get("mlp_bias")
    )
    for name in checkpoint.layers:
        bias, scales = f"{name}.bias", f"{name}.scales"
        if not reads_biases and bias in headers and checkpoint.tensor(bias).any():
            yield f"may drop {bias}"
        if scales in headers and not checkpoint.tensor(scales).half().isfinite().all():
            yield f"cannot hold {scales} in float16"
