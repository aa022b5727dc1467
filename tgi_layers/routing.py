"""Which checkpoints we load: those named by our methods, and those that TGI refuses or misreads."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from quantdock.checkpoint.config.names import has_token_rows, is_embedding, is_expert, is_head
from quantdock.checkpoint.config.scheme import WHOLE
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.read.layouts.rearranged import Rearranged
from quantdock.checkpoint.read.ownership import holds_packed_layers
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError
from quantdock.weight.packing import unpack_bits
from tgi_layers import defaults, models
from tgi_layers.defaults import stated_settings
from tgi_layers.methods import ANY_FORMAT, OUR_METHODS, TGI_METHODS

_FORMAT_OF_TGI_METHOD = {"gptq": "gptq", "awq": "awq_gemm", "marlin": "marlin"}


@dataclass(frozen=True)
class Launch:
    """What TGI was asked for, and what it has to do it with. The defaults are its CUDA image's."""

    quantize: str | None = None  # one of our methods or of TGI's
    dtype: str | None = None
    shards: int = 1
    has_marlin: bool = True  # an NVIDIA GPU of capability 8.0 or later
    has_flash: bool = True  # without it, TGI's own models do not run


def open_packed(folder: Path, quantize: str | None) -> Checkpoint | None:
    """None for a dense model or someone else's format. Raises for one of ours that is damaged."""
    if quantize in OUR_METHODS:
        return _open_as(folder, quantize)
    if not holds_packed_layers(folder):
        return None
    checkpoint = Checkpoint(folder)
    own = stated_settings(checkpoint.config).get("quant_method") if checkpoint.spec else None
    if quantize not in (None, own, *_FORMAT_OF_TGI_METHOD):
        raise QuantdockError(
            f"{folder} is already quantized ({checkpoint.describe()}): drop --quantize {quantize}"
        )
    return checkpoint


def reason_to_load(checkpoint: Checkpoint, launch: Launch) -> str | None:
    """Why we load a packed checkpoint. None leaves it to TGI."""
    if launch.quantize in OUR_METHODS:
        return f"--quantize {launch.quantize}"
    return checkpoint_refusal(checkpoint, launch)


def checkpoint_refusal(checkpoint: Checkpoint, launch: Launch | None = None) -> str | None:
    """Why stock TGI would refuse or misread a checkpoint. None if it serves it correctly."""
    if checkpoint.spec is None:
        return None
    if launch is None:  # TGI's launcher takes --quantize from config.json
        label = stated_settings(checkpoint.config).get("quant_method")
        launch = Launch(label if label in TGI_METHODS else None)
    return next((f"TGI {each}" for each in _refusals(checkpoint, checkpoint.spec, launch)), None)


def _is_read_dense(layer: str) -> bool:
    is_table = is_head(layer) or is_embedding(layer) or has_token_rows(layer)
    return is_table or models.is_read_directly(layer)


def _open_as(folder: Path, method: str) -> Checkpoint:
    checkpoint = Checkpoint(folder)
    if checkpoint.spec is None:
        option = "" if method == ANY_FORMAT else f" --method {method.removesuffix('-ipex')}"
        raise QuantdockError(
            f"{folder} is not quantized: run `quantdock quantize{option}` on it first"
        )
    if method not in (ANY_FORMAT, fitting := checkpoint.spec.method):
        raise QuantdockError(
            f"{folder} is {checkpoint.describe()}, not {method}: pass --quantize {fitting}"
        )
    return checkpoint


def _refusals(checkpoint: Checkpoint, spec: Spec, launch: Launch) -> Iterator[str]:
    """Cheapest first: the last ones read tensors."""
    config, label = checkpoint.config, stated_settings(checkpoint.config).get("quant_method")
    if label not in TGI_METHODS and (label or launch.quantize is None):
        yield f"does not know the method {label!r}" if label else "finds no method in config.json"
    if isinstance(checkpoint, Rearranged):
        yield "expects its layers to be fused or split as the class has them"
    yield from (_scheme_refusals if spec.schemes else _layout_refusals)(checkpoint, spec, launch)
    model_type = config.get("model_type")
    has_own_model = launch.has_flash and model_type in models.OWN_MODEL_TYPES
    if not has_own_model or model_type in models.MISREAD_MODEL_TYPES:
        yield f"cannot load a quantized {model_type}"
    if not defaults.is_plain(config, checkpoint.folder / "config.json"):
        yield "cannot read this config.json"
    for irregularity in checkpoint.irregularities:
        yield f"would miss that {irregularity}"
    files = {header.path for header in checkpoint.files.headers.values()}
    if files != set(checkpoint.folder.glob("*.safetensors")):
        yield "would also read a stray weights file"
    for name in filter(_is_read_dense, checkpoint.layers):
        yield f"expects {name} to be dense"
    if not spec.schemes:
        yield from _layer_refusals(checkpoint, spec, launch)
        yield from _tensor_refusals(checkpoint, spec)


def _layout_refusals(checkpoint: Checkpoint, spec: Spec, launch: Launch) -> Iterator[str]:
    """For GPTQ, AWQ and Marlin."""
    stated, layers = stated_settings(checkpoint.config), checkpoint.layers
    label = stated.get("quant_method")
    method = launch.quantize or label
    converts_awq = method == "gptq" and label == "awq" and spec.format == "awq_gemm"
    if _FORMAT_OF_TGI_METHOD.get(str(method)) != spec.format and not converts_awq:
        yield f"would read the {spec.format} layout as {method}"
    if spec.format == "marlin" and not (launch.has_marlin and launch.quantize):
        yield "runs Marlin only with --quantize marlin, on capability 8.0 or later"
    widths = {layer.bits for layer in layers.values()}
    if widths != {4} and not (widths == {8} and launch.has_marlin and spec.sym):
        yield f"has no fast kernel for {'/'.join(map(str, sorted(widths)))}-bit weights"
    if (stated.get("bits"), stated.get("group_size")) != (spec.bits, spec.group_size):
        yield "finds no plain bits and group_size in config.json"
    if checkpoint.group_sizes != [spec.group_size]:
        yield "ignores per-layer settings"
    if launch.dtype:
        yield "refuses --dtype for a quantized model"


def _scheme_refusals(checkpoint: Checkpoint, spec: Spec, launch: Launch) -> Iterator[str]:
    """For compressed-tensors and FP8. Its kernels are Marlin's, FP8's and int8's."""
    if not launch.has_marlin:
        yield "runs this format only on capability 8.0 or later"
    for scheme in spec.schemes:
        has_fp8_kernel = scheme.group_size == WHOLE or spec.label == "fp8"
        if not (scheme.bits == 8 and has_fp8_kernel if scheme.is_float else scheme.bits in (4, 8)):
            yield f"has no kernel for {scheme}"
    if any(map(is_embedding, (name.removesuffix(".weight") for name in checkpoint.scaled))):
        yield "expects the embedding to be dense"


def _layer_refusals(checkpoint: Checkpoint, spec: Spec, launch: Launch) -> Iterator[str]:
    skipped = stated_settings(checkpoint.config).get("modules_to_not_convert")
    for name, layer in checkpoint.layers.items():
        if isinstance(skipped, list) and any(str(part) in name for part in skipped):
            yield f"would take {name} for one of modules_to_not_convert"
        size = layer.group_size
        if size < layer.in_features and layer.in_features % (size * launch.shards):
            yield f"cannot split the {layer.in_features} inputs of {name} into whole groups"
        if spec.format == "gptq" and f"{name}.g_idx" not in layer.tensor_names:
            yield f"needs a g_idx for {name}"
        if is_expert(name) and not (launch.has_marlin and (spec.sym or spec.label == "awq")):
            yield "would run every expert for every token"
    blocks = tuple({name.rsplit(".", 2)[0] + "." for name in checkpoint.layers})
    for name in checkpoint.dense_names:
        if name.endswith("proj.weight") and name.startswith(blocks):
            yield f"expects {name} to be packed"


def _tensor_refusals(checkpoint: Checkpoint, spec: Spec) -> Iterator[str]:
    zeros, config, headers = checkpoint.zero_points, checkpoint.config, checkpoint.files.headers
    stated = stated_settings(checkpoint.config)
    if zeros.convention == "v2" or zeros.all_ones:
        yield f"would misread these {zeros.convention} zero points"
    if checkpoint.has_act_order and stated.get("desc_act") is not True:
        yield "would miss the act-order that config.json does not state"
    reads_biases = config.get("model_type") not in models.BIAS_FREE_MODEL_TYPES or (
        config.get("attention_bias") and config.get("mlp_bias")
    )
    for name in checkpoint.layers:
        bias, scales = f"{name}.bias", f"{name}.scales"
        if not reads_biases and bias in headers and checkpoint.tensor(bias).any():
            yield f"may drop {bias}"
        if scales in headers and not checkpoint.tensor(scales).half().isfinite().all():
            yield f"cannot hold {scales} in float16"
    # Its Marlin kernel believes the config, and then never reads the zero points.
    if not stated["zero_point"] if "zero_point" in stated else stated.get("sym"):
        for name in checkpoint.layers:
            if not _is_symmetric(checkpoint, spec, name):
                yield f"would ignore the zero points of {name}, as config.json calls it symmetric"


def _is_symmetric(checkpoint: Checkpoint, spec: Spec, layer: str) -> bool:
    if (zeros := f"{layer}.qzeros") not in checkpoint.files.headers:
        return True
    bits = checkpoint.layers[layer].bits
    middle = (1 << bits - 1) - (spec.format == "gptq")  # GPTQ v1 stores one less
    return bool((unpack_bits(checkpoint.tensor(zeros), bits) == middle).all())
