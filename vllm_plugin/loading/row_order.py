"""Which layers vLLM's loaders expect, and in which order their rows."""

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError


def as_vllm_expects(checkpoint: Checkpoint) -> Checkpoint:
    """With the layers of Transformers' class. Mistral's own layout is one that vLLM knows."""
    from quantdock.checkpoint.read.architecture import model_of  # these import its models
    from quantdock.checkpoint.read.layouts.plans import fitted, has_mistral_names

    try:
        skeleton = None if has_mistral_names(checkpoint) else model_of(checkpoint)
    except QuantdockError:  # vLLM has a config class of its own
        return checkpoint
    return checkpoint if skeleton is None else fitted(checkpoint, skeleton)


def check_row_order(checkpoint: Checkpoint) -> None:
    """Some loaders order them by how they are stored, which a view hides."""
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
