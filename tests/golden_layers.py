"""The layers in ``golden/``, written by the original packers, as checkpoint folders."""

import hashlib
import json
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quantdock.checkpoint.read.reader import Checkpoint

GOLDEN = Path(__file__).parent / "golden"
NAMES = sorted(path.stem for path in GOLDEN.glob("*.safetensors"))
LAYER = "model.layers.0.mlp.up_proj"


def metadata_of(name):
    with safe_open(GOLDEN / f"{name}.safetensors", "np") as file:
        return file.metadata()


def settings_of(name):
    return json.loads(metadata_of(name)["settings"])


INTACT = [name for name in NAMES if not settings_of(name).get("lossy")]


def config_of(name):
    settings = settings_of(name)
    layout, config = (
        settings["layout"],
        {key: settings[key] for key in ("bits", "group_size", "meta") if key in settings},
    )
    if layout.startswith("awq_"):
        return config | {"quant_method": "awq", "version": layout.removeprefix("awq_")}
    return config | {"quant_method": "gptq", "checkpoint_format": layout}


def packed_tensors(name):
    return {k: v.clone() for k, v in load_file(GOLDEN / f"{name}.safetensors").items()}


def digest(weight):
    """Of the shape and the float16 values. Adding zero turns -0.0 into 0.0, which it equals."""
    values = (weight + 0).contiguous().numpy().tobytes()
    return hashlib.sha256(repr(tuple(weight.shape)).encode() + values).hexdigest()


def expected_weight(name):
    """The original tool's dense weight: decoded here, and proved the same by that tool's digest."""
    options = {} if name in INTACT else {"zero_points": name.split("_")[1]}
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Checkpoint(golden_folder(Path(scratch), name), **options)
        weight = checkpoint.weight(LAYER).dequantize(torch.float16)
    assert digest(weight) == metadata_of(name)["expected"], f"{name} decodes to other numbers"
    return weight


def write_folder(folder, tensors, config):
    """One layer's tensors; a config of None leaves the folder unlabelled."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {f"{LAYER}.{k}": v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": config} if config else {})
    )
    return folder


def golden_folder(folder, name, **changes):
    return write_folder(folder, packed_tensors(name), config_of(name) | changes)
