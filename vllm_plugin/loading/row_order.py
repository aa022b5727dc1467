"""Layers whose rows a model's loader orders by how they are stored, which a view hides."""

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError


def check_row_order(checkpoint: Checkpoint) -> None:
    family, folder = str(checkpoint.config.get("model_type")), checkpoint.folder
    for name, header in checkpoint.files.headers.items():
        layer, is_fp8 = name.rpartition(".")[0], "float8_e4m3" in str(header.dtype)
        if family.startswith("mimo_v2") and name.endswith("qkv_proj.weight") and is_fp8:
            raise QuantdockError(
                f"{folder}: in FP8, the rows of {layer} are in an order that only vLLM's own fp8 "
                "method undoes: serve this model on a GPU, without --quantization"
            )
        # Its loader interleaves gate and up rows only where all experts are one tensor.
        is_fused = layer.endswith(".gate_up_proj") and layer in checkpoint.layers
        if family == "openai_privacy_filter" and is_fused:
            raise QuantdockError(
                f"{folder}: vLLM and Transformers disagree on the order of the rows of {layer}; "
                "leave this model's experts dense"
            )
