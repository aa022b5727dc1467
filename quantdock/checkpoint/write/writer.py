"""Writing a model folder so that it appears whole or not at all."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from quantdock.checkpoint.config.reading import without_quantization
from quantdock.checkpoint.config.scheme import Scheme
from quantdock.checkpoint.formats import write_layer
from quantdock.checkpoint.formats.compressed_tensors import packed_zeros
from quantdock.checkpoint.write.destination import Destination
from quantdock.checkpoint.write.model_files import CARD, needed_files
from quantdock.checkpoint.write.privacy import publishable_bytes, without_paths
from quantdock.errors import QuantdockError, first_line, naming
from quantdock.weight import Weight
from quantdock.weight.packing import round_up

SHARD_BYTES = 1 << 30
_ALIGNMENT = 8  # the widest element


class CheckpointWriter:
    """Fills a hidden folder beside ``output``, a shard at a time, and moves it in last."""

    def __init__(
        self,
        output: str | Path,
        overwrite: bool = False,
        source: Path | None = None,
        *,
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        self._destination = Destination(output, overwrite, source)
        self.output, self.folder = self._destination.output, self._destination.new
        self._source = source
        # One reused buffer: separate tensors, between short-lived ones, fragment the heap to twice
        # their size. Its pages cost nothing until they are written.
        self._buffer = torch.empty(shard_bytes, dtype=torch.uint8, device="cpu")
        self._pending: dict[str, Tensor] = {}
        self._used = self._total_bytes = 0
        self._shards: list[list[str]] = []
        self._names: set[str] = set()
        self.dense_matrices: list[str] = []  # by their layers' names
        self._finished = False
        self._destination.check()
        # Read now, so that a damaged one is found before any work.
        names = needed_files(source) if source is not None else set()
        self._copies = {name: publishable_bytes(source / name) for name in names if source}

    def require_room(self, nbytes: int) -> None:
        self._destination.require_room(nbytes)

    def __enter__(self) -> Self:
        try:
            self._destination.open()
        except OSError as error:
            raise self._write_error(error) from error
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self.finish()
                self._destination.publish()
        except (OSError, SafetensorError) as failure:
            error = failure
        finally:
            self._destination.close()
        if isinstance(error, OSError | SafetensorError):
            raise self._write_error(error) from error

    def add(self, name: str, tensor: Tensor) -> None:
        if name in self._names:
            raise QuantdockError(f"{self._source or self.output}: two tensors would be {name}")
        self._names.add(name)
        if tensor.ndim == 2 and name.endswith(".weight"):
            self.dense_matrices.append(name.removesuffix(".weight"))
        if self._used + tensor.nbytes > len(self._buffer):
            self._flush()
            if tensor.nbytes > len(self._buffer):
                self._buffer = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
        room = self._buffer[self._used : self._used + tensor.nbytes]
        self._pending[name] = room.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        self._used += round_up(tensor.nbytes, _ALIGNMENT)
        self._total_bytes += tensor.nbytes

    def add_layer(
        self, name: str, target: str, weight: Weight, scheme: Scheme | None = None
    ) -> None:
        """``scheme`` is compressed-tensors', which may promise zero points that it would omit."""
        with naming(f"layer {name}"):
            tensors = write_layer(target, weight)
        if scheme and scheme.has_zeros:
            tensors["weight_zero_point"] = packed_zeros(weight)
        for suffix, tensor in tensors.items():
            self.add(f"{name}.{suffix}" if name else suffix, tensor)

    def write_config(
        self, model: Mapping[str, Any], quantization: Mapping[str, Any] | None
    ) -> None:
        config = without_quantization(model)
        if quantization is not None:
            config["quantization_config"] = quantization
            if quantization["quant_method"] == "gptq":  # AutoGPTQ and GPTQModel look here first
                self._write_json("quantize_config.json", without_paths(quantization))
        self._write_json("config.json", without_paths(config))

    def write_card(self, card: str) -> None:
        (self.folder / CARD).write_text(card, encoding="utf-8")

    def finish(self) -> None:
        """Complete the hidden folder, so that it can be read back before it is published."""
        if self._finished:
            return
        self._finished = True
        self._flush()
        self._buffer = self._buffer.new_empty(0)
        count, weight_map = len(self._shards), {}
        for number, names in enumerate(self._shards, 1):
            file = (
                "model.safetensors"
                if count == 1
                else f"model-{number:05}-of-{count:05}.safetensors"
            )
            (self.folder / f"shard-{number}").rename(self.folder / file)
            weight_map.update(dict.fromkeys(names, file))
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            self._write_json("model.safetensors.index.json", index)
        if self._source is not None:
            self._copy_needed_files(self._source)

    def _flush(self) -> None:
        if not self._pending:
            return
        path = self.folder / f"shard-{len(self._shards) + 1}"
        save_file(self._pending, path, metadata={"format": "pt"})
        path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        self._shards.append(list(self._pending))
        self._pending, self._used = {}, 0

    def _write_json(self, name: str, value: Mapping[str, Any]) -> None:
        # Never sorted: the first matching `dynamic` pattern wins.
        (self.folder / name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")

    def _copy_needed_files(self, source: Path) -> None:
        for name, changed in self._copies.items():
            if not (copy := self.folder / name).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                if changed is None:
                    shutil.copyfile(source / name, copy)
                else:
                    copy.write_bytes(changed)

    def _write_error(self, error: Exception) -> QuantdockError:
        is_full = re.search("No space left|quota exceeded|too large", str(error))
        return QuantdockError(
            f"could not write {self.output}, so nothing was changed: {first_line(error)}"
            + "; make room, or choose another output folder" * bool(is_full)
        )
