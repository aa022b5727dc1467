"""What takes the place of TGI's functions while it builds a model from a packed checkpoint.

``shard/patches.py`` says where each method goes, and why. It is imported with TGI's command line,
before the attention is chosen, so whatever imports more of TGI is imported where it is used.
"""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from quantdock.errors import QuantdockError
from quantdock.hosting.patching import Original
from tgi_layers.features import FEATURES, TRANSFORMERS_ATTENTION
from tgi_layers.server import named_arguments, tgi_module

if TYPE_CHECKING:
    from quantdock.checkpoint.read.reader import Checkpoint
    from tgi_layers.loading.loader import Loader

_SCALED_ATTENTION = "tgi_scaled"


class NativeLoading:
    """TGI reads a packed checkpoint itself, and we only watch."""

    def __init__(self) -> None:
        self.read: set[str] = set()

    def note_read(self, original: Original, *args: Any, **kwargs: Any) -> tuple[str, str]:
        filename, tensor_name = original(*args, **kwargs)
        self.read.add(tensor_name)
        return filename, tensor_name


class Loading:
    """TGI reads a checkpoint through our loader, or hands it to Transformers through us."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.model_type = checkpoint.config.get("model_type")
        self.through_loader = self.through_transformers = False

    @cached_property
    def loader(self) -> Loader:
        from tgi_layers.loading.loader import Loader

        return Loader(self.checkpoint)

    def get_loader(self, _: Original, *args: Any, **kwargs: Any) -> Loader:
        return self.loader

    def open_weights(self, original: Original, *args: Any, **kwargs: Any) -> None:
        arguments = named_arguments(original, args, kwargs)
        original(**{**arguments, "filenames": []})
        self.loader.attach(arguments["self"])
        self.through_loader = True

    def read_config(self, _: Original, path: str) -> dict[str, Any]:
        from quantdock.checkpoint.config.reading import without_quantization
        from quantdock.checkpoint.store.files import read_json

        return without_quantization(read_json(Path(path)))

    def load_head(self, original: Original, config: Any, prefix: str, weights: Any) -> Any:
        head = self.loader.packed_head(weights, prefix)
        return original(config, prefix, weights) if head is None else head

    def build_embedding(
        self, original: Original, layer: Any, prefix: str, weights: Any, reduce: bool = True
    ) -> None:
        from torch import nn

        # Without ``reduce``, the model sums the ranks' shares itself.
        if not reduce or (packed := self.loader.packed_embedding(weights, prefix)) is None:
            original(layer, prefix, weights, reduce)
            return
        nn.Module.__init__(layer)
        layer.packed, layer.weight, layer.forward = packed, packed.scale, packed.forward

    def load_linear(
        self, original: Original, config: Any, prefix: str, weights: Any, bias: bool
    ) -> Any:
        if not (
            weights.has_tensor(f"{prefix}.weight") and self.loader.packed_layer(weights, prefix)
        ):
            return original(config, prefix, weights, bias)
        whole = self.loader.get_weights(weights, prefix)
        return whole.get_linear(weights.get_tensor(f"{prefix}.bias") if bias else None)

    def supports_experts(self, _: Original, weights: Any) -> bool:
        return True

    def build_experts(self, _: Original, layer: Any, **arguments: Any) -> None:
        from torch import nn

        from tgi_layers.loading.moe import RoutedLayer

        nn.Module.__init__(layer)
        layer.routed = RoutedLayer(**arguments)
        layer.forward = layer.routed.forward

    def fall_back(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return original(**{**named_arguments(original, args, kwargs), "quantize": None})

    def from_pretrained(self, _: Original, path: str, *, torch_dtype: Any, **options: Any) -> Any:
        from transformers.modeling_utils import AttentionInterface

        from quantdock.modeling import load_model

        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise QuantdockError(
                f"TGI runs {self.model_type} on Transformers, where a quantized model cannot be "
                "sharded: pass --num-shard 1, or serve it with vLLM"
            )
        kept = ("attn_implementation", "device_map", "trust_remote_code")
        options = {name: options[name] for name in kept if name in options}
        if options.get("attn_implementation") == "tgi":
            FEATURES.require(TRANSFORMERS_ATTENTION)
            AttentionInterface.register(_SCALED_ATTENTION, _scaled_attention)
            options["attn_implementation"] = _SCALED_ATTENTION
        self.through_transformers = True
        return load_model(self.checkpoint.folder, dtype=torch_dtype, **options)

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise QuantdockError(
            f"TGI has no way to load a quantized {self.model_type}: serve it with vLLM"
        )


def _scaled_attention(*args: Any, scaling: float | None = None, **kwargs: Any) -> Any:
    attention = tgi_module("models.transformers_flash_causal_lm").tgi_flash_attention_forward
    return attention(*args, **{"softmax_scale": scaling, **kwargs})
