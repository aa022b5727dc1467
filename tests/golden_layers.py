"""The layers in ``golden/``, written by the original packers, as checkpoint folders."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

GOLDEN = Path(__file__).parent / "golden"
NAMES = sorted(path.stem for path in GOLDEN.glob("*.safetensors"))
LAYER = "model.layers.0.mlp.up_proj"


def settings_of(name):
    with safe_open(GOLDEN / f"{name}.safetensors", "np") as file:
        return json.loads(file.metadata()["settings"])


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
    tensors = load_file(GOLDEN / f"{name}.safetensors")
    return {
        k: v.clone() for k, v in tensors.items() if k not in ("expected", "intended", "true_zeros")
    }


def expected_weight(name):
    return load_file(GOLDEN / f"{name}.safetensors")["expected"]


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
