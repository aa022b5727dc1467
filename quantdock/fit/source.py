"""A model as it is published: its shape, and the room that each kind of weight takes."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from quantdock.checkpoint.config.names import is_embedding, is_expert, is_head
from quantdock.checkpoint.store import gguf, params
from quantdock.checkpoint.store.files import locate, read_config
from quantdock.errors import QuantdockError, naming
from quantdock.fit.families import TOWERS, read_shape
from quantdock.fit.shape import Matrix, Shape

DENSE = 16
_REPACKED = 1.01  # a kernel widens a file's zero points
_LFS_POINTER_BYTES = 1024  # at most
_GGUF_NAMES = {"token_embd": "embed_tokens", "output": "lm_head"}


class Widths(NamedTuple):
    """Bits for each weight in memory, with its scales."""

    layers: float = DENSE
    experts: float = DENSE
    head: float = DENSE
    embedding: float = DENSE


class Source(NamedTuple):
    name: str
    shape: Shape
    widths: Widths
    has_towers: bool  # for images or sound, which are left out
    is_16_bit: bool  # its dtype

    @property
    def is_packed(self) -> bool:
        return self.widths != Widths()

    @property
    def bits(self) -> float:
        """Of most of its weights."""
        has_experts = self.shape.expert_weights > self.shape.layer_weights
        return self.widths.experts if has_experts else self.widths.layers


def open_source(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Source:
    """A folder, its config.json, a GGUF file or a hub name. Only configs and headers are read."""
    name = os.path.expanduser(name)
    if gguf.is_gguf(name):
        return _open_gguf(name, revision)
    if os.path.basename(name) == "config.json" and os.path.isfile(name):
        name = os.path.dirname(name) or "."
    code = ["*.py"] if trust_remote_code else []
    folder = locate(name, revision, weights=False, small_files=["*config.json", params.FILE, *code])
    if not (config := read_config(folder)):
        raise QuantdockError(f"{name} has no config.json: give a model's folder{gguf.hint(folder)}")
    with naming(f"{name} cannot be sized"):
        shape, widths = read_shape(config, folder, trust_remote_code), Widths()
        files = folder.glob("*.safetensors") if os.path.isdir(name) else ()
        weights = [path for path in files if path.stat().st_size > _LFS_POINTER_BYTES]
        if _may_be_packed(config, folder) or any(map(_holds_codes, weights)):
            widths = _packed_widths(folder, shape, bool(weights))
    has_towers = any(config.get(f"{part}_config") for part in ("text", "vision", "audio"))
    return Source(name, shape, widths, has_towers, _is_16_bit(config))


def _is_16_bit(config: dict[str, Any]) -> bool:
    return config.get("dtype", config.get("torch_dtype")) in ("float16", "bfloat16")


def _may_be_packed(config: dict[str, Any], folder: Path) -> bool:
    """The readers that know for sure need torch."""
    keys = [*config, *(config.get("text_config") or ())]
    has_key = any(re.search("(?i)(quantization|compression)_config", key) for key in keys)
    return has_key or any(folder.glob("*quant*config.json"))


def _holds_codes(path: Path) -> bool:
    """Upstream OmniQuant writes no quantization config. Damage is for a reader to report."""
    with suppress(SafetensorError), safe_open(path, "numpy") as file:
        return any(name.endswith(".qweight") for name in file.keys())  # noqa: SIM118 - no dict
    return False


def _packed_widths(folder: Path, shape: Shape, has_weights: bool) -> Widths:
    from quantdock.checkpoint.config.reading import read_spec
    from quantdock.checkpoint.store.tensors import TensorFiles
    from quantdock.weight import held_bits

    spec = read_spec(folder)
    if has_weights:
        headers = TensorFiles(folder, packed=True).headers.items()
        return _stored_widths(shape, ((name, header.nbytes) for name, header in headers))
    if spec is None:
        return Widths()

    def bits(name: str, inputs: int) -> float:
        if not (scheme := spec.scheme_of(name)) or not (settings := spec.layer_settings(name)):
            return DENSE
        group = settings[1] if settings[1] > 0 else inputs
        scales = 8 if scheme.is_float and settings[0] == 4 else 16 if spec.rotation else 24
        return held_bits(settings[0]) + scales / group

    def mean(each_block: Iterable[tuple[Matrix, ...]]) -> float:
        named = [(f"model.layers.{i}.{m.name}", m) for i, ms in enumerate(each_block) for m in ms]
        total = sum(matrix.size * bits(name, matrix.inputs) for name, matrix in named)
        return total / sum(matrix.size for _, matrix in named) if named else DENSE

    head = bits("lm_head", shape.hidden)
    layers, experts = (
        mean(getattr(b, part) for b in shape.blocks) for part in ("matrices", "expert")
    )
    return Widths(layers, experts, head, head if shape.is_tied else DENSE)


def _stored_widths(shape: Shape, tensors: Iterable[tuple[str, int]]) -> Widths:
    """``tensors`` are names and bytes."""
    stored = Counter[str]()
    for name, size in tensors:
        block, layer = re.search(r"(?:layers|blk)\.(\d+)\.", name), name.rpartition(".")[0]
        is_draft = name.startswith("mtp") or (block and int(block[1]) >= len(shape.blocks))
        layer = _GGUF_NAMES.get(layer, layer).removesuffix(".rows")
        if is_draft or TOWERS.search(name):
            continue
        if is_expert(name) or "_exps." in name:
            stored["experts"] += size
        else:
            stored["head" if is_head(layer) else "embedding" if is_embedding(layer) else ""] += size

    def bits(size: int, weights: int) -> float:
        return min(DENSE, _REPACKED * 8 * size / weights) if weights and size > 0 else DENSE

    tables = stored["head"] or stored["embedding"], stored["embedding"] or stored["head"]
    return Widths(
        bits(stored[""] - 2 * shape.small_weights, shape.layer_weights),
        bits(stored["experts"], shape.expert_weights),
        *(bits(size, shape.table_weights) for size in tables),
    )


def gguf_headers(name: str, revision: str | None) -> Any:
    """Of a file here, or of one on the hub, which is not downloaded."""
    from quantdock.checkpoint.store.gguf import header, hub

    path = Path(name).expanduser()
    if not path.exists() and (found := gguf.HUB_NAME.fullmatch(name)):
        return hub.read_headers(found[1], found[2], revision)
    return header.read_contents(path)


def _open_gguf(name: str, revision: str | None) -> Source:
    from quantdock.checkpoint.store.gguf import architectures

    contents = gguf_headers(name, revision)
    with naming(f"{name} cannot be sized"):
        shape = read_shape(config := architectures.model_config(contents), None)
    sizes = ((each.name, each.nbytes) for each in contents.tensors.values())
    return Source(name, shape, _stored_widths(shape, sizes), False, _is_16_bit(config))
