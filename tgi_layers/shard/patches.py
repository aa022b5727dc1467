"""Everything in TGI that we replace or rely on: its target, the reason, and what a probe expects.

Two patches stay for the life of the process. The rest hold only while a packed model loads, so a
dense model never meets them.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

from quantdock.hosting.patching import Patch, locate, probe
from tgi_layers import features
from tgi_layers.features import FEATURES
from tgi_layers.loading.replacements import Loading, NativeLoading
from tgi_layers.server import PACKAGE, named_arguments
from tgi_layers.shard import command_line


@dataclass(frozen=True)
class Reliance:
    """Something that we call or read, and leave as it is."""

    target: str
    features: tuple[str, ...]
    reason: str
    parameters: tuple[str, ...] = ()


Rows = tuple[Patch | Reliance, ...]


def _get_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from tgi_layers.shard import startup

    return startup.load(original, named_arguments(original, args, kwargs), _patched_for)


WITH_COMMAND_LINE: Rows = (
    Patch(
        f"{PACKAGE}.cli:serve",
        command_line.serve,
        (features.COMMAND_LINE, features.ATTENTION_CHOICE),
        "It has a closed list of methods and refuses --dtype beside most of them. It is also the "
        "last place to choose the attention, which the next import freezes.",
        ("model_id", "revision", "quantize", "dtype"),
    ),
    *(
        Reliance(
            f"{PACKAGE}.cli:{name}",
            (features.COMMAND_LINE, features.ATTENTION_CHOICE),
            "The command is registered again, with a longer list of methods.",
        )
        for name in ("Quantization", "app.registered_commands")
    ),
)

WITH_MODELS: Rows = (
    Patch(
        f"{PACKAGE}.models:get_model",
        _get_model,
        (features.LOADING, features.PLAN),
        "It picks the method and the dtype from closed lists.",
        ("model_id", "lora_adapter_ids", "revision", "quantize", "dtype"),
    ),
    Reliance(
        f"{PACKAGE}.models:FLASH_ATTENTION",
        (features.LOADING, features.PLAN),
        "It says whether TGI's own models run here. We clear it for those that misread packed "
        "layers.",
    ),
)

WHILE_TGI_LOADS: Rows = (
    Patch(
        f"{PACKAGE}.utils.weights:Weights.get_filename",
        NativeLoading.note_read,
        (features.ACCOUNTING,),
        "Every read passes here, and TGI does not notice a tensor that it never reads.",
    ),
)

WHILE_WE_LOAD: Rows = (
    Patch(
        f"{PACKAGE}.utils.quantization:get_loader",
        Loading.get_loader,
        (features.LOADING,),
        "It refuses our methods.",
    ),
    Patch(
        f"{PACKAGE}.utils.weights:Weights.__init__",
        Loading.open_weights,
        (features.LOADING,),
        "It opens every file in the folder, whatever the index says, and notes no reads.",
        ("filenames",),
    ),
    *(
        Reliance(
            f"{PACKAGE}.utils.weights:{name}",
            (features.LOADING,),
            "Our loader implements TGI's four cuts, and reads tensors through its Weights.",
            tuple(parameters),
        )
        for name, *parameters in (
            ("Weight.get_linear", "bias"),
            ("WeightsLoader.get_weights", "weights", "prefix"),
            ("WeightsLoader.get_weights_col_packed", "weights", "prefix", "block_sizes"),
            ("WeightsLoader.get_multi_weights_col", "weights", "prefixes", "dim"),
            ("WeightsLoader.get_weights_row", "weights", "prefix"),
            ("DefaultWeightsLoader",),
            ("UnquantizedWeight",),
            ("Weights._get_handle", "filename"),
            ("Weights.get_filename",),
            ("Weights.has_tensor",),
            ("Weights.get_shape",),
            ("Weights.get_tensor",),
            ("Weights.get_sharded",),
        )
    ),
    Patch(
        "transformers:PretrainedConfig._dict_from_json_file",
        Loading.read_config,
        (features.LENIENT_CONFIG,),
        "Transformers 4.51 fails on a byte-order mark, and on a null quantization_config.",
    ),
    Patch(
        f"{PACKAGE}.layers.tensor_parallel:TensorParallelHead.load",
        Loading.load_head,
        (features.PACKED_HEADS,),
        "It reads the head's .weight without asking the loader.",
        ("config", "prefix", "weights"),
    ),
    Patch(
        f"{PACKAGE}.layers.tensor_parallel:TensorParallelEmbedding.__init__",
        Loading.build_embedding,
        (features.PACKED_EMBEDDINGS,),
        "It holds a dense table. Without this patch, a packed one is expanded for it.",
        ("prefix", "weights", "reduce"),
    ),
    Patch(
        f"{PACKAGE}.layers.linear:FastLinear.load",
        Loading.load_linear,
        (features.PACKED_ROUTERS,),
        "It reads a router's or a projection's .weight without asking the loader.",
        ("config", "prefix", "weights", "bias"),
    ),
    *(
        Reliance(
            f"{PACKAGE}.layers.{name}",
            (features.MIXED_LAYERS,),
            "The dense parts of a fused layer stay TGI's, and stand beside ours.",
        )
        for name in ("linear:get_linear", "tensor_parallel:LayerConcat")
    ),
    Patch(
        f"{PACKAGE}.layers.moe:SparseMoELayer.is_supported",
        Loading.supports_experts,
        (features.PACKED_EXPERTS,),
        "An unknown loader gets the dense layer, which runs every expert for every token.",
        ("weights",),
    ),
    Patch(
        f"{PACKAGE}.layers.moe:SparseMoELayer.__init__",
        Loading.build_experts,
        (features.PACKED_EXPERTS,),
        "It refuses an unknown loader.",
        ("prefix", "weights", "n_experts", "topk", "renormalize", "n_expert_group", "topk_group"),
    ),
    *(
        Reliance(
            f"{PACKAGE}.layers.moe:{name}",
            (features.PACKED_EXPERTS,),
            "TGI chooses the experts, and runs a layer in which some are dense.",
        )
        for name in ("fused_topk", "grouped_topk", "DenseMoELayer")
    ),
    Patch(
        "transformers:AutoModelForCausalLM.from_pretrained",
        Loading.from_pretrained,
        (features.TRANSFORMERS_MODELS,),
        "It would skip the packed tensors and leave random weights, with only a warning.",
    ),
    Patch(
        f"{PACKAGE}.models.causal_lm:CausalLM.fallback",
        Loading.fall_back,
        (features.TRANSFORMERS_MODELS,),
        "It refuses any method on a CPU.",
        ("quantize",),
    ),
    Reliance(
        f"{PACKAGE}.models.transformers_flash_causal_lm:tgi_flash_attention_forward",
        (features.TRANSFORMERS_ATTENTION,),
        "It drops the attention's scale, which Transformers calls scaling, so we pass it on.",
        ("softmax_scale",),
    ),
    *(
        Patch(
            f"{PACKAGE}.models.{name}.fallback",
            Loading.refuse,
            (features.EARLY_REFUSAL,),
            "It would fill the model with random weights before we could refuse it.",
        )
        for name in ("seq2seq_lm:Seq2SeqLM", "transformers_flash_vlm:TransformersFlashVlmCausalLM")
    ),
)


def patch_command_line(cli: Any) -> None:
    if _install_for_good(WITH_COMMAND_LINE):
        command_line.register(cli)


def patch_models(models: Any) -> None:
    if not _install_for_good(WITH_MODELS):
        from tgi_layers.shard import startup

        startup.refuse_what_tgi_cannot_serve()


def _install_for_good(rows: Rows) -> bool:
    known = set(FEATURES.lost)
    patches = _probe(rows)
    for feature in sorted(set(FEATURES.lost) - known):
        print(f"quantdock: {FEATURES.refusal(feature)}", file=sys.stderr)
    for patch in patches:
        patch.apply()
    return bool(patches)


def _probe(rows: Rows) -> list[Patch]:
    """The patches of the features that pass all their probes: half a feature could be wrong."""
    for row in rows:
        if difference := probe(row.target, row.parameters):
            FEATURES.lose(row.features, difference)
    patches = (row for row in rows if isinstance(row, Patch))
    return [patch for patch in patches if FEATURES.lost.keys().isdisjoint(patch.features)]


@contextmanager
def _patched_for(loading: Loading | NativeLoading) -> Iterator[None]:
    with ExitStack() as undo:
        for patch in _probe(WHILE_WE_LOAD if isinstance(loading, Loading) else WHILE_TGI_LOADS):
            _apply_until(undo, replace(patch, replacement=partial(patch.replacement, loading)))
        yield


def _apply_until(undo: ExitStack, patch: Patch) -> None:
    owner, name = locate(patch.target)
    original = inspect.getattr_static(owner, name)
    undo.enter_context(mock.patch.object(owner, name, original))  # only to have it put back
    patch.apply()
    if not inspect.ismodule(owner):
        return
    for module_name, module in list(sys.modules.items()):  # they import functions by name
        if module_name.startswith(f"{PACKAGE}.") and vars(module).get(name) is original:
            undo.enter_context(mock.patch.object(module, name, getattr(owner, name)))
