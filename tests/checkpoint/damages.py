"""What happens to model folders. Each function changes one in place."""

import torch
from safetensors.torch import load_file, save_file


def edit(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def zero_bytes(folder, start, stop):
    """Both are shares of the file's length. Its header stays."""
    data = bytearray((path := folder / "model.safetensors").read_bytes())
    start = max(int(start * len(data)), 8 + int.from_bytes(data[:8], "little"))
    stop = max(start, int(stop * len(data)))
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)


def _zero_scales(tensors):
    suffixes = ("scales", "s", "weight_scale", "weight_scale_inv", "svh")
    name = min(n for n in tensors if ".self_attn." in n and n.rpartition(".")[2] in suffixes)
    tensors[name].view(-1).view(torch.uint8).zero_()


def _nan(tensors):
    tensors["model.norm.weight"][3] = torch.nan


# With what the refusal must say.
NAMED_DAMAGE = {
    "scales of zeros": (lambda folder: edit(folder, _zero_scales), r"self_attn.* is all zeros"),
    "half a download": (lambda folder: zero_bytes(folder, 0.5, 1), "download that stopped"),
    "NaN": (lambda folder: edit(folder, _nan), r"model\.norm\.weight holds NaN"),
}
