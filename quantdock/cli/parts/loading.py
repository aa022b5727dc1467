"""A model for a command to run: on the GPU if there is one, and else in float32."""

from pathlib import Path
from typing import Any

import torch
import transformers

from quantdock.errors import QuantdockError
from quantdock.modeling import load_model
from quantdock.modeling.evaluation import load_tokenizer


def require_tokenizer(name: str | Path, folder: Path, trust_remote_code: bool) -> Any:
    if (tokenizer := load_tokenizer(folder, trust_remote_code)) is None:
        raise QuantdockError(f"{name} has no tokenizer files: copy them from the base model")
    return tokenizer


def load_to_run(
    folder: Path, dtype: str | None = None, *, to_score: bool = False, **options: Any
) -> Any:
    """``options`` are those of ``load_model``."""
    on_gpu = torch.cuda.is_available()
    transformers.logging.disable_progress_bar()
    return load_model(
        folder,
        dtype=dtype or ("auto" if on_gpu else "float32"),
        device_map="auto" if on_gpu else None,
        # A CPU's fastest kernel rounds the activations, which is no fault of the checkpoint's.
        dequantize=to_score and not on_gpu,
        **options,
    )
