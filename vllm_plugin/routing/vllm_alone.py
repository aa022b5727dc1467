"""What vLLM does with a checkpoint when it has no plugin. Nothing here imports vLLM."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from quantdock.checkpoint.config.dialects import modelopt
from quantdock.checkpoint.config.names import is_expert
from quantdock.checkpoint.config.reading import parse_spec, quantization_configs
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.formats.compressed_tensors import word_count
from quantdock.checkpoint.read.inventory import LayerInfo
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import CheckpointWarning, QuantdockError
from quantdock.weight import AFFINE
from vllm_plugin.loading.row_order import as_vllm_expects

# Methods that a user can name for a GPTQ file, and how each reads its zero points.
NAMED_KERNELS = {"humming": "v2", "moe_wna16": "v1"}
_FORMATS = ("gptq", "awq_gemm")
_GROUP_SIZES = (-1, 32, 64, 128)
_KEYS: dict[str, list[tuple[tuple[str, ...], type]]] = {
    "gptq": [(("bits",), int), (("group_size",), int), (("desc_act",), bool), (("sym",), bool)],
    "awq": [
        (("w_bit", "bits"), int),
        (("q_group_size", "group_size"), int),
        (("zero_point",), bool),
    ],
}
_AUTO_ROUND = tuple(
    f"auto_round:{each}" for each in ("auto_gptq", "auto_awq", "fp8", "llm_compressor")
)
_INNER_SIZE = re.compile(r"(intermediate|ffn|moe|expert).*_(size|dim)")
_KEPT_DENSE = re.compile(r"(embed_tokens|block_sparse_moe\.gate|\.rows)$")
_FUSED = re.compile(r"\.([qkv]_proj)$|\.((?:gate|up)_proj|w[13])$")


def checkpoint_refusal(checkpoint: Checkpoint) -> str | None:
    """`refusal`, for the commands."""
    if not checkpoint.layers:
        return None
    text = checkpoint.config.get("text_config") or {}
    settings = checkpoint.config.get("quantization_config") or text.get("quantization_config")
    settings = settings or quantization_configs(checkpoint.folder).get(
        str(checkpoint.folder / modelopt.SIDE_FILE)
    )
    with warnings.catch_warnings(action="ignore", category=CheckpointWarning):  # already given
        return refusal(settings or {}, checkpoint)


def refusal(
    settings: Mapping[str, Any],
    checkpoint: Checkpoint | None,
    sharded_sizes: Iterable[int] = (),
    expert_ranks: int = 1,
) -> str | None:
    """Why vLLM would refuse or misread a model on a recent GPU; None if it would not.

    ``settings`` are the config's, and ``sharded_sizes`` the inputs of layers that ranks divide.
    Each expert is cut into ``expert_ranks`` parts.
    """
    if not settings:
        return "config.json does not say how it is quantized"
    try:
        spec = parse_spec(settings)
    except QuantdockError:
        return "its config is irregular"
    if reason := _config_refusal(spec, settings):
        return reason
    layers = checkpoint.layers if checkpoint else {}
    # Its expert kernels regroup.
    sizes = [layer.in_features for name, layer in layers.items() if not is_expert(name)]
    group_size = 1 if spec.schemes else max(spec.group_size or 1, 1)
    if any(size % group_size for size in (*sizes, *sharded_sizes)):
        return "vLLM needs whole groups in every layer and rank"
    if checkpoint is None:
        return None
    if any(_is_one_group(name, layer, expert_ranks) for name, layer in layers.items()):
        return "vLLM's Marlin misplaces the scales of experts whose inner size is one group"
    return _tensor_refusal(checkpoint) or _regrouping(checkpoint)


def _is_one_group(name: str, layer: LayerInfo, ranks: int) -> bool:
    """vLLM orders the scales of gate and up by the inner size, and its kernel by their inputs."""
    is_down = is_expert(name) and name.endswith(("down_proj", "w2")) and layer.decoding == AFFINE
    return is_down and layer.in_features // ranks == layer.group_size < layer.out_features


def may_have_one_group(config: Mapping[str, Any], ranks: int) -> bool:
    """`_is_one_group` for a mixture, by its config. Families name the inner size in many ways."""
    sizes = [size for key, size in config.items() if size and _INNER_SIZE.search(key)]
    return not sizes or any(not isinstance(n, int) or n // ranks in _GROUP_SIZES for n in sizes)


def misreading(checkpoint: Checkpoint, method: str | None = None) -> str | None:
    """Why a GPTQ or AWQ file would load and be wrong, with one of `NAMED_KERNELS` or by default."""
    spec, layers = checkpoint.spec, checkpoint.layers
    if spec is None or spec.schemes or not layers:
        return None
    if spec.format not in _FORMATS:
        return f"its layout is {spec.format}"
    if checkpoint.irregularities:
        return checkpoint.irregularities[0]
    if spec.format != "gptq":
        return None
    if checkpoint.has_act_order:
        return "vLLM drops g_idx, which is not in order"
    if spec.sym is False:
        found, expected = checkpoint.zero_points.convention, NAMED_KERNELS.get(method or "", "v1")
        return None if found == expected else f"its zero points are {found}, not {expected}"
    sample = checkpoint.weight(min(layers, key=lambda name: layers[name].nbytes))
    if sample.zeros is not None and (sample.zeros != 1 << (sample.bits - 1)).any():
        return "it is labelled symmetric, but its zero points are not"
    return None


def _config_refusal(spec: Spec, settings: Mapping[str, Any]) -> str | None:
    label = settings.get("quant_method")
    if spec.schemes:
        return _scheme_refusal(spec, settings)
    if label not in _KEYS or spec.format not in _FORMATS:
        return f"vLLM has no loader for {label!r} in the {spec.format} layout"
    for keys, kind in _KEYS[label]:
        if type(next((settings[key] for key in keys if key in settings), None)) is not kind:
            return f"vLLM needs {keys[-1]} as a plain {kind.__name__}"
    if label == "awq":
        return None if settings["zero_point"] else "vLLM needs AWQ with zero points"
    return _gptq_refusal(spec, settings)


def _scheme_refusal(spec: Spec, settings: Mapping[str, Any]) -> str | None:
    label = settings.get("quant_method")
    if spec.label == "modelopt":
        is_known = all(s.is_float and (s.bits == 8 or not s.has_exponents) for s in spec.schemes)
        return None if is_known else "vLLM has no loader for ModelOpt's MXFP4 and integers"
    if label not in ("compressed-tensors", "auto-round", "fp8", "mxfp4"):
        return f"vLLM has no loader for {label!r}"
    if any(scheme.act_order for scheme in spec.schemes):
        return "vLLM refuses actorder: group"
    if label != "auto-round":
        return _layout_refusal(settings)
    if (packing := settings.get("packing_format", _AUTO_ROUND[0])) not in _AUTO_ROUND:
        return f"vLLM has no loader for the packing {packing}"
    if (kind := settings.get("data_type", "int")) not in ("int", "mx_fp", "fp"):
        return f"vLLM has no loader for AutoRound's {kind}"
    return "vLLM runs only symmetric GPTQ" if spec.format == "gptq" and not spec.sym else None


def _layout_refusal(settings: Mapping[str, Any]) -> str | None:
    """Older releases of llm-compressor store odd widths as one byte for each weight."""
    for group in (settings.get("config_groups") or {}).values():
        is_integer = (group.get("weights") or {}).get("type") == "int"
        layout = group.get("format") or settings.get("format")
        if is_integer and not group.get("input_activations") and layout == "naive-quantized":
            return "vLLM has no loader for integer weights that are not packed"
    return None


def _old_packing_refusal(checkpoint: Checkpoint) -> str | None:
    for name, layer in checkpoint.layers.items():
        words = checkpoint.files.headers.get(f"{name}.weight_packed")
        current = word_count(layer.in_features, int(layer.stored_bits), straddles=True)
        if words and 32 % layer.stored_bits and words.shape[1] != current:
            return f"{name} is in an older packing than vLLM reads"
    return None


def _experts_refusal(checkpoint: Checkpoint) -> str | None:
    widths: dict[str, set[float]] = {}
    for name, layer in checkpoint.layers.items():
        if is_expert(name) and f"{name}.weight_packed" in layer.tensor_names:
            if layer.bits == 8 and f"{name}.weight_zero_point" in layer.tensor_names:
                return "vLLM has no kernel for 8-bit experts with zero points"
            widths.setdefault(name.partition("experts.")[0], set()).add(layer.stored_bits)
    is_mixed = any(len(each) > 1 for each in widths.values())
    return "vLLM needs one width in a block's experts" if is_mixed else None


def _gptq_refusal(spec: Spec, settings: Mapping[str, Any]) -> str | None:
    if spec.zero_points not in (None, "v1"):
        return f"vLLM ignores the {spec.zero_points} label"
    dynamic = settings.get("dynamic") or {}
    for override in {}, *(each for each in dynamic.values() if isinstance(each, dict)):
        layer = {**settings, **override}
        if layer["bits"] not in (4, 8) or not layer["sym"]:
            return "vLLM runs only symmetric 4-bit and 8-bit GPTQ"
        if layer["group_size"] not in _GROUP_SIZES:
            return f"vLLM has no kernel for groups of {layer['group_size']}"
        if layer["desc_act"] and layer["group_size"] != -1:
            return "vLLM refuses act-order"
    return None


def _tensor_refusal(checkpoint: Checkpoint) -> str | None:
    if checkpoint.spec and checkpoint.spec.schemes:
        return _old_packing_refusal(checkpoint) or _experts_refusal(checkpoint)
    if any(name.endswith("_smooth_scale") for name in checkpoint.files.headers):
        return "it holds OmniQuant's leftover tensors"
    if name := next(filter(_KEPT_DENSE.search, checkpoint.layers), None):
        return f"vLLM keeps {name} dense"
    if _fused_parts_differ(checkpoint):
        return "vLLM cannot fuse layers that are packed differently"
    return misreading(checkpoint)


def _regrouping(checkpoint: Checkpoint) -> str | None:
    """vLLM cuts stacks of experts itself."""
    moved = checkpoint.layers.keys() - as_vllm_expects(checkpoint).layers.keys()
    name = min((name for name in moved if not is_expert(name)), default=None)
    return name and f"{name} is fused or split otherwise than in the model"


def _fused_parts_differ(checkpoint: Checkpoint) -> bool:
    kinds: dict[str, set[Any]] = {}
    dense = (name.removesuffix(".weight") for name in checkpoint.dense_names)
    for name in *checkpoint.layers, *dense:
        if match := _FUSED.search(name):
            layer = checkpoint.layers.get(name)
            fused = f"{name[: match.start()]}.{match.lastindex}"
            kinds.setdefault(fused, set()).add(layer and (layer.bits, layer.group_size))
    return any(len(each) > 1 for each in kinds.values())
