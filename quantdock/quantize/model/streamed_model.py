"""A Transformers model with no weights of its own: each part is read from disk when needed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quantdock.checkpoint.config.names import is_embedding
from quantdock.checkpoint.config.reading import quantization_configs, read_spec
from quantdock.checkpoint.read.architecture import is_for_another_host
from quantdock.checkpoint.read.renaming import Naming
from quantdock.checkpoint.read.skeleton import empty_model
from quantdock.checkpoint.store.leftovers import is_recomputed
from quantdock.errors import QuantdockError
from quantdock.memory import release_freed_memory
from quantdock.modeling.experts import Stacking
from quantdock.quantize.model.dense_form import DenseForm
from quantdock.quantize.model.sources import TensorSource, match_sources


def _skeleton(folder: Path, trust_remote_code: bool) -> Any:
    """The model that config.json describes, with empty parameters."""
    read_spec(folder)  # refuses a format that we cannot read before any weights are fetched
    model = empty_model(folder, trust_remote_code)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # only the plain attention applies it
    return model.eval().requires_grad_(False)


def _input_widths(module: nn.Module) -> Iterator[int]:
    for each in module.modules():
        if isinstance(each, nn.Linear | Conv1D):
            yield each.weight.shape[isinstance(each, nn.Linear)]
        elif stacking := Stacking.of(each):
            yield from stacking.shape(len(stacking.spellings[0]) - 1)


def _blocks_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists, if they are more than single layers."""
    for name, child in module.named_children():
        if not isinstance(module, nn.ModuleList):
            yield from _blocks_in(child, f"{prefix}{name}.")
        elif any(child.children()) and any(_input_widths(child)):
            yield prefix + name, child


def choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable, name = ["cpu", *gpus], name or ("cuda" if gpus else "cpu")
    if (chosen := "cuda:0" if name == "cuda" else name) not in usable:
        raise QuantdockError(f"--device is {name!r}, but this machine has {', '.join(usable)}")
    return torch.device(chosen)


class StreamedModel:
    """Until `open_files`, only the config is read."""

    def __init__(self, folder: Path, device: torch.device, trust_remote_code: bool = False):
        self.folder, self.device, self._trusts = folder, device, trust_remote_code
        self.module = _skeleton(folder, trust_remote_code)
        self.config = self.module.config.get_text_config()
        self.blocks = dict(_blocks_in(self.module))  # a tower's too
        if not self.blocks:
            raise QuantdockError(
                f"{folder}: {type(self.module).__name__} has no list of blocks with linear layers"
            )
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.sources: dict[str, TensorSource] = {}
        # Stored tensors that are copied as they are.
        self._rearranged: list[str] = []
        self._carried: list[str] = []
        self._names: dict[str | None, list[str]] = defaultdict(list)

    @property
    def writes_text(self) -> bool:
        return bool(self.module.can_generate() and not self.module.config.is_encoder_decoder)

    @property
    def widest_input(self) -> int:
        """Among the layers that read text."""
        owners = (m for m in self.module.modules() if getattr(m, "config", None) is self.config)
        reading = set(next(owners, self.module).modules())
        blocks = [block for block in self.blocks.values() if block in reading]
        return max(
            width for each in blocks or self.blocks.values() for width in _input_widths(each)
        )

    @property
    def longest_window(self) -> int | None:
        """Some tables of positions keep their first rows for padding."""
        tables = (m for n, m in self.module.named_modules() if n.endswith(".position_embeddings"))
        padding = getattr(next(tables, None), "padding_idx", None)
        longest = getattr(self.config, "max_position_embeddings", None)
        return longest and longest - (0 if padding is None else padding + 1)

    @property
    def block_bytes(self) -> int:
        """Of the largest, in float32."""
        return max(4 * sum(p.numel() for p in each.parameters()) for each in self.blocks.values())

    def open_files(self, zero_points: str | None = None) -> None:
        """Find every tensor, and load the vectors outside the blocks, which stay."""
        self.stored = DenseForm(self.folder, self.module, zero_points)
        naming, headers = Naming(self.module), self.stored.tensors
        self.sources = match_sources(self.module, self.stored)
        for source in self.sources.values():
            if (found := tuple(headers[source.stored].shape)) != source.shape:
                raise QuantdockError(
                    f"{self.folder}: {source.stored} has shape {found} but config.json implies "
                    f"{source.shape}; use the config that came with these weights"
                )
        unplaced = headers.keys() - {source.stored for source in self.sources.values()}
        unplaced -= {  # copies of tied tensors
            n for n in unplaced if naming.tensor(n) in self.sources and not naming.is_rearranged(n)
        }
        self._rearranged = sorted(filter(naming.is_rearranged, unplaced))
        self._carried = [n for n in sorted(unplaced) if is_for_another_host(self.module, n)]
        for name in sorted(unplaced - {*self._rearranged, *self._carried}):
            self._check_unplaced(name, naming.tensor(name))
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        for name in dict.fromkeys([*parameters, *self.sources]):
            if name in self.sources or not self._rearranged:
                self.source_of(name)
            self._names[self.block_of(name)].append(name)
        outer = [name for name in self._names[None] if name in self.sources]
        self._names[None] = [name for name in outer if len(self.sources[name].shape) > 1]
        for name, tensor in self.read([n for n in outer if n not in self._names[None]]).items():
            self._place(name, tensor)

    def open_another(self, folder: Path, zero_points: str | None = None) -> "StreamedModel":
        other = StreamedModel(folder, self.device, self._trusts)
        other.open_files(zero_points)
        return other

    def _check_unplaced(self, stored: str, name: str) -> None:
        """Dropping a real tensor would change the model. Stored rotary tables are harmless."""
        if is_recomputed(stored):
            return
        inside = any(name.startswith(f"{each.rpartition('.')[0]}.") for each in self.blocks)
        if inside or name.rpartition(".")[0] in dict(self.module.named_modules()):
            if not (stored.endswith((".weight", ".bias")) and self.stored.read(stored).any()):
                return
            raise QuantdockError(
                f"{self.folder}: config.json leaves no place for {stored}; "
                "use the config that came with these weights"
            )
        self._carried.append(stored)  # a whole part that this class lacks, such as a pooler or MTP

    def source_of(self, name: str) -> TensorSource:
        if name in self.sources:
            return self.sources[name]
        if self._rearranged:
            raise QuantdockError(
                f"{self.folder}: no tensor is {name} as it stands: it is missing, or Transformers "
                f"makes it by rearranging one such as {self._rearranged[0]}, which packed layers "
                "cannot follow"
            )
        raise QuantdockError(f"{self.folder}: tensor {name} is missing; give a whole model")

    def packed_layer(self, name: str) -> str | None:
        """The checkpoint's layer that decodes to exactly this matrix, if it has one."""
        source = self.sources[name]
        layer = source.expert or self.stored.origins[source.stored]
        info = self.stored.checkpoint.layers.get(layer)
        if info is None or is_embedding(layer):  # such a table is packed on its side
            return None
        shape = self.module.get_parameter(name).shape
        return layer if shape == (info.out_features, info.in_features) else None

    def block_of(self, name: str) -> str | None:
        parts = name.split(".")
        starts = (".".join(parts[: end + 1]) for end, part in enumerate(parts) if part.isdigit())
        return next((start for start in starts if start in self.blocks), None)

    def names_in(self, block: str | None) -> list[str]:
        """The tensors of one block or, for None, the matrices outside all blocks."""
        return self._names[block]

    def stored_tensors(self) -> dict[str, str]:
        """All that the output must hold in some form: its name there, and its name in the files."""
        written = {source.written: source.stored for source in self.sources.values()}
        return written | {name: name for name in (*self._rearranged, *self._carried)}

    @property
    def copied_layers(self) -> list[str]:
        """The matrices of parts that Transformers has no place for, such as an MTP block."""
        names = (n for n in (*self._rearranged, *self._carried) if n.endswith(".weight"))
        return [n.removesuffix(".weight") for n in names if self.stored.tensors[n].ndim == 2]

    def checksum(self) -> str:
        """Of the configs and every byte of the weights."""
        source = self.stored.checkpoint
        configs = [source.config, *quantization_configs(self.folder).values()]
        digest = hashlib.sha256(json.dumps(configs).encode())
        for path in source.files.paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:12]

    def read(self, names: list[str], dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """On the device: matrices in ``dtype``, the rest in float32. Tied names get one tensor."""
        readers: dict[str, list[str]] = defaultdict(list)
        for name in names:
            readers[self.source_of(name).stored].append(name)
        tensors = {}
        for stored, sharing in readers.items():
            whole, made = self.stored.read(stored), {}
            release_freed_memory()
            for name in sharing:
                if (source := self.sources[name]) not in made:
                    is_matrix = name.endswith(".weight") and whole.ndim > 1
                    own = dtype if is_matrix else torch.float32
                    made[source] = self.on_device(source.view(whole), own)
                tensors[name] = made[source]
            del whole  # before the next is decoded
        return tensors

    def on_device(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        dtype = dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _place(self, name: str, tensor: Tensor) -> Tensor:
        """Gives what was there."""
        path, _, attribute = name.rpartition(".")
        owner = self.module.get_submodule(path)
        before = getattr(owner, attribute)
        if isinstance(before, nn.Parameter) and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, False)
        setattr(owner, attribute, tensor)
        return before

    def holding(self, tensors: Mapping[str, Tensor]) -> ExitStack:
        """Until the result is closed."""
        stack = ExitStack()
        for name, tensor in tensors.items():
            # Put back afterwards: new placeholders would land amid the freed memory and pin it.
            stack.callback(self._place, name, self._place(name, tensor))
        return stack

    def loaded(self, block: str | None, dtype: torch.dtype = torch.float32) -> ExitStack:
        """Hold one block, or the embeddings and head, on the device."""
        return self.holding(self.read(self._names[block], dtype))
