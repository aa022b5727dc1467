"""Every patch to TGI, each with its reason.

Two stay for the life of the process. The rest hold only while one of our checkpoints loads.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, Optional

from quantdock.errors import QuantdockError
from tgi_layers.methods import METHOD_VARIABLE, OUR_VALUES, required_method

if TYPE_CHECKING:
    from quantdock.checkpoint.reader import Checkpoint
    from quantdock.plan import Choices

PACKAGE = "text_generation_server"
LOADER_NAME = "quantdock"  # the ``quantize`` value that TGI's own code sees, and has no branch for

# What we replace or call, and the parameters that we rely on.
SEAMS = {
    "cli:serve": "model_id revision quantize dtype",
    "cli:Quantization": "",
    "models:get_model": "model_id lora_adapter_ids revision quantize dtype",
    "models:ATTENTION": "",
    "models:FLASH_ATTENTION": "",
    "models:ModelType": "",
    "models.causal_lm:CausalLM.fallback": "quantize",
    "models.causal_lm:AutoModelForCausalLM": "",
    "models.seq2seq_lm:Seq2SeqLM.fallback": "",
    "utils.quantization:get_loader": "quantize model_id revision",
    "utils.weights:Weights.__init__": "filenames weights_loader",
    "utils.weights:Weights._get_handle": "filename",
    "utils.weights:WeightsLoader.get_weights_col_packed": "weights prefix block_sizes",
    "utils.weights:WeightsLoader.get_multi_weights_col": "weights prefixes dim",
    "layers.linear:FastLinear.load": "config prefix weights bias",
    "layers.tensor_parallel:TensorParallelHead.load": "config prefix weights",
    "layers.tensor_parallel:LayerConcat": "layers",
}


def tgi_module(name: str) -> Any:
    return import_module(f"{PACKAGE}.{name}")


def check_seams(*seams: str) -> None:
    for seam in seams:
        module, _, path = seam.partition(":")
        try:
            target = attrgetter(path)(tgi_module(module))
        except (ModuleNotFoundError, AttributeError):
            _moved(f"{module}.{path}")
        for parameter in SEAMS[seam].split():
            if parameter not in inspect.signature(target).parameters:
                _moved(f"parameter {parameter} in {module}.{path}")


def _moved(what: str) -> NoReturn:
    raise QuantdockError(f"this TGI has no {what}: quantdock works with TGI 3.3")


def _can_patch(*seams: str) -> bool:
    """Another TGI still serves its own models, unless one of our methods was asked for."""
    try:
        check_seams(*seams)
    except QuantdockError as error:
        if os.environ.get(METHOD_VARIABLE):
            sys.exit(f"quantdock: {error}")
        print(f"quantdock is off: {error}", file=sys.stderr)
        return False
    return True


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


@dataclass
class _CommandLine:
    """What ``serve`` knows and ``get_model`` needs."""

    dtype: str | None = None
    attention: Choices | None = None


_command_line = _CommandLine()


def patch_command_line(cli: ModuleType) -> None:
    """``serve`` has a closed list of methods, and refuses --dtype beside most of them.

    It is also the last place to choose the attention, which the next import freezes.
    """
    if not _can_patch("cli:serve", "cli:Quantization"):
        return
    original = cli.serve
    values = [*(member.value for member in cli.Quantization), *OUR_VALUES]
    methods = Enum("Quantization", {value: value for value in values}, type=str)  # type: ignore[misc]

    @functools.wraps(original)
    def serve(*args: Any, **kwargs: Any) -> Any:
        from tgi_layers import startup

        arguments = _arguments(original, args, kwargs)
        try:
            if requested := os.environ.get(METHOD_VARIABLE):
                arguments["quantize"] = methods(required_method(requested))
            if arguments["dtype"] and arguments["quantize"] in (
                *OUR_VALUES,
                "awq",
                "gptq",
                "marlin",
            ):
                _command_line.dtype, arguments["dtype"] = arguments["dtype"].value, None
            model = arguments["model_id"], arguments["revision"]
            _command_line.attention = startup.settle_attention(*model)
            return original(**arguments)
        except QuantdockError as error:
            sys.exit(f"quantdock: {error}")

    serve.__annotations__["quantize"] = Optional[methods]  # noqa: UP045 - for older typers
    for command in cli.app.registered_commands:
        if command.callback is original:
            command.callback = serve


def patch_model_factory(models: Any) -> None:
    """``get_model`` picks the method and the dtype from closed lists."""
    if not _can_patch(*(seam for seam in SEAMS if seam.startswith("models:"))):
        return
    original = models.get_model

    @functools.wraps(original)
    def get_model(*args: Any, **kwargs: Any) -> Any:
        from tgi_layers import startup

        arguments = _arguments(original, args, kwargs)
        return startup.load(original, arguments, _command_line.dtype, _command_line.attention)

    models.get_model = get_model


@dataclass
class Loading:
    loader: Any
    used: bool = False  # whether the model's weights came through us


@contextmanager
def loading(checkpoint: Checkpoint, *, without_own_models: bool) -> Iterator[Loading]:
    """While this holds, TGI's model factory builds its model from ``checkpoint``."""
    check_seams(*(seam for seam in SEAMS if not seam.startswith("cli:")))
    from tgi_layers.loader import Loader

    state = Loading(Loader(checkpoint))
    with ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, inspect.getattr_static(owner, name))
            setattr(owner, name, value)

        _read_through_checkpoint(replace, state)
        _read_config_leniently(replace)
        _keep_heads_and_routers_packed(replace, state.loader)
        _run_only_routed_experts(replace)
        _fall_back_with_real_weights(replace, state)
        if without_own_models:
            replace(tgi_module("models"), "FLASH_ATTENTION", False)
        yield state


Replace = Callable[[Any, str, Any], None]


def _replace_everywhere(replace: Replace, name: str, original: Any, value: Any) -> None:
    """TGI's modules import its functions by name."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(f"{PACKAGE}.") and vars(module).get(name) is original:
            replace(module, name, value)


def _read_through_checkpoint(replace: Replace, state: Loading) -> None:
    """``get_loader`` refuses our methods. ``Weights`` opens stray files, and notes no reads."""
    get_loader = tgi_module("utils.quantization").get_loader
    _replace_everywhere(replace, "get_loader", get_loader, lambda *_, **__: state.loader)
    weights_class = tgi_module("utils.weights").Weights
    original = weights_class.__init__

    def initialize(*args: Any, **kwargs: Any) -> None:
        arguments = _arguments(original, args, kwargs)
        original(**{**arguments, "filenames": []})
        state.loader.attach(arguments["self"])
        state.used = True

    replace(weights_class, "__init__", initialize)


def _read_config_leniently(replace: Replace) -> None:
    """Transformers 4.51 fails on a byte-order mark, and on a null ``quantization_config``."""
    from transformers import PretrainedConfig

    from quantdock.checkpoint.files import read_json
    from quantdock.checkpoint.writer import without_quantization

    read = staticmethod(lambda path: without_quantization(read_json(Path(path))))
    replace(PretrainedConfig, "_dict_from_json_file", read)


def _keep_heads_and_routers_packed(replace: Replace, loader: Any) -> None:
    """These two read ``NAME.weight`` directly, without asking the loader."""
    from quantdock.checkpoint.spec import is_head
    from tgi_layers.loader import rank_of

    head_class = tgi_module("layers.tensor_parallel").TensorParallelHead
    linear_class = tgi_module("layers.linear").FastLinear
    dense_head, dense_linear = head_class.load, linear_class.load

    def load_head(config: Any, prefix: str, weights: Any) -> Any:
        # A packed head counts even where the config still ties it to the embedding.
        prefix = next(filter(is_head, loader.source.checkpoint.layers), prefix)
        if loader.packed_layer(weights, prefix) is None:
            return dense_head(config, prefix, weights)
        shards = rank_of(weights).count
        gathers = shards > 1 and weights.get_shape(f"{prefix}.weight")[0] % shards == 0
        shard = weights.get_weights_col(prefix) if gathers else loader.get_weights(weights, prefix)
        return head_class(shard.get_linear(None), weights.process_group, gathers)

    def load_linear(config: Any, prefix: str, weights: Any, bias: bool) -> Any:
        if not weights.has_tensor(f"{prefix}.weight") or not loader.packed_layer(weights, prefix):
            return dense_linear(config, prefix, weights, bias)
        whole = loader.get_weights(weights, prefix)
        return whole.get_linear(weights.get_tensor(f"{prefix}.bias") if bias else None)

    replace(head_class, "load", staticmethod(load_head))
    replace(linear_class, "load", staticmethod(load_linear))


def _run_only_routed_experts(replace: Replace) -> None:
    """An unknown loader gets TGI's dense layer, which runs every expert for every token."""
    if (moe := sys.modules.get(f"{PACKAGE}.layers.moe")) is not None:
        from tgi_layers.moe import RoutedLayer

        _replace_everywhere(replace, "SparseMoELayer", moe.SparseMoELayer, RoutedLayer)


def _fall_back_with_real_weights(replace: Replace, state: Loading) -> None:
    """Transformers would skip the packed tensors and leave random weights, with only a warning."""
    checkpoint = state.loader.source.checkpoint
    family = checkpoint.config.get("model_type")

    def from_pretrained(_: str, *, torch_dtype: Any, **options: Any) -> Any:
        from quantdock.modeling import load_model

        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise QuantdockError(
                f"TGI runs {family} on Transformers, where a quantized model cannot be sharded: "
                "pass --num-shard 1, or serve it with vLLM"
            )
        kept = ("attn_implementation", "device_map", "trust_remote_code")
        options = {name: options[name] for name in kept if name in options}
        if options.get("attn_implementation") == "tgi":
            _pass_attention_scale()
        state.used = True
        return load_model(checkpoint.folder, dtype=torch_dtype, **options)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise QuantdockError(f"TGI has no way to load a quantized {family}: serve it with vLLM")

    for name in "causal_lm", "transformers_flash_causal_lm":
        if module := sys.modules.get(f"{PACKAGE}.models.{name}"):
            replace(
                module, "AutoModelForCausalLM", SimpleNamespace(from_pretrained=from_pretrained)
            )
    models = tgi_module("models")
    for name in "Seq2SeqLM", "TransformersFlashVlmCausalLM":
        if hasattr(models, name):
            replace(getattr(models, name), "fallback", refuse)
    # This one refuses any method on a CPU.
    fallback = models.CausalLM.fallback
    replace(models.CausalLM, "fallback", lambda *a, **k: fallback(*a, **{**k, "quantize": None}))


@functools.cache
def _pass_attention_scale() -> None:
    """Transformers calls it ``scaling``, and TGI's attention drops what it does not know."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    original = ALL_ATTENTION_FUNCTIONS["tgi"]

    def attention(*args: Any, scaling: float | None = None, **kwargs: Any) -> Any:
        return original(*args, **{"softmax_scale": scaling, **kwargs})

    ALL_ATTENTION_FUNCTIONS["tgi"] = attention
