"""The two functions that existing RotorQuant scripts import. They read quantdock's own packages."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.read.ownership import holds_packed_layers
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.files import locate
from quantdock.checkpoint.write.privacy import REMOVED, without_paths
from quantdock.errors import QuantdockError
from quantdock.modeling import load_model
from quantdock.modeling.conversion import convert_model

__all__ = ["dequantize_to_state_dict", "load_quantized_package"]

_WAY_OUT = "make one with `quantdock quantize MODEL --method rotorquant`"


def load_quantized_package(path: str | Path) -> dict[str, Any]:
    """Check a package and describe it. ``model_id`` names a dense model of its architecture."""
    if Path(path).is_file():  # the original's files are pickles, and are never opened
        raise QuantdockError(
            f"{path} is a single file, but only quantdock's package folders can be read: {_WAY_OUT}"
        )
    folder = locate(path)
    package = Checkpoint(folder) if holds_packed_layers(folder) else None
    if package is None or package.spec is None or package.spec.format != "rotorquant":
        raise QuantdockError(f"{path} is not a RotorQuant package written by quantdock: {_WAY_OUT}")
    spec, origin = package.spec, package.spec.model_id
    is_known = origin and (without_paths(origin) != REMOVED or os.path.isdir(origin))
    return {
        "model_id": origin if is_known else _decoded_copy(package),
        "bits": spec.bits,
        "group_size": spec.group_size,
        "rotation": spec.rotation,
        "path": folder,
    }


def _decoded_copy(package: Checkpoint) -> str:
    """A package does not say where a local original was, since it may be published."""
    scratch = tempfile.mkdtemp(prefix="quantdock-")
    owner = os.getpid()  # a forked worker must not remove it
    atexit.register(lambda: shutil.rmtree(scratch, True) if os.getpid() == owner else None)
    convert_model(package, "dense", copy := os.path.join(scratch, "decoded"))
    return copy


def dequantize_to_state_dict(
    pkg: Mapping[str, Any], dtype: torch.dtype = torch.float16, device: torch.device | str = "cpu"
) -> dict[str, Tensor]:
    """Dense weights under the names that the base model has in the installed Transformers."""
    if "path" not in pkg:
        raise QuantdockError("this package did not come from load_quantized_package")
    model = load_model(pkg["path"], dtype=dtype, device_map={"": device}, dequantize=True)
    return dict(model.state_dict())
