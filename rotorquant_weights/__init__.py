"""The two functions that existing RotorQuant scripts import. They read quantdock's own packages."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.config.spec import read_spec
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.files import locate
from quantdock.errors import QuantdockError
from quantdock.modeling import load_model

__all__ = ["dequantize_to_state_dict", "load_quantized_package"]

_WAY_OUT = "make one with `quantdock quantize MODEL --method rotorquant`"


def load_quantized_package(path: str | Path) -> dict[str, Any]:
    """Check a package and describe it. ``model_id`` names the model that it was made from."""
    if Path(path).is_file():  # the original's files are pickles, and are never opened
        raise QuantdockError(
            f"{path} is a single file, but only quantdock's package folders can be read: {_WAY_OUT}"
        )
    folder = locate(path)
    spec = read_spec(folder)
    if spec is None or spec.format != "rotorquant" or not spec.model_id:
        raise QuantdockError(f"{path} is not a RotorQuant package written by quantdock: {_WAY_OUT}")
    Checkpoint(folder)
    return {
        "model_id": spec.model_id,
        "bits": spec.bits,
        "group_size": spec.group_size,
        "rotation": spec.rotation,
        "path": folder,
    }


def dequantize_to_state_dict(
    pkg: Mapping[str, Any], dtype: torch.dtype = torch.float16, device: torch.device | str = "cpu"
) -> dict[str, Tensor]:
    """Dense weights under the names that the base model has in the installed Transformers."""
    if "path" not in pkg:
        raise QuantdockError("this package did not come from load_quantized_package")
    model = load_model(pkg["path"], dtype=dtype, device_map={"": device}, dequantize=True)
    return dict(model.state_dict())
