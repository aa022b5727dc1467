"""A Transformers model with no weights of its own: each part is read from disk when needed."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from quantdock.checkpoint.files import read_config
from quantdock.checkpoint.tensors import TensorFiles
from quantdock.errors import QuantdockError
from quantdock.modeling.skeleton import empty_model
from quantdock.quantize.architectures import (
    MODEL_TYPES,
    Architecture,
    architecture_of,
    split_experts,
)


class StopForward(Exception):
    """Ends a forward pass that has given what was wanted."""


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


@dataclass(frozen=True)
class DecoderBlock:
    """One of the model's own decoder blocks, in float32, with the mask and positions it expects."""

    index: int
    module: nn.Module
    architecture: Architecture
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    dtypes: dict[str, torch.dtype]  # as the checkpoint stores each tensor
    device: torch.device

    def __call__(self, hidden: Tensor, tensors: dict[str, Tensor] | None = None) -> Tensor:
        """Run one window [1, T, D], optionally with other tensors in place of the block's own."""
        args, kwargs = (hidden.to(self.device), *self.arguments[0]), self.arguments[1]
        if tensors is None:
            output = self.module(*args, **kwargs)
        else:
            output = torch.func.functional_call(self.module, tensors, args, kwargs)
        return output[0] if isinstance(output, tuple) else output

    def full_name(self, name: str) -> str:
        return f"{self.architecture.blocks}.{self.index}.{name}"

    def weight(self, layer: str) -> Tensor:
        return self.module.get_parameter(f"{layer}.weight").data

    def tensors(self) -> dict[str, Tensor]:
        return {name: parameter.data for name, parameter in self.module.named_parameters()}

    def assign(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.module.get_parameter(name).data = tensor.detach().float()


def _skeleton(folder: Path, trust_remote_code: bool) -> Any:
    """The model that config.json describes, with empty parameters."""
    if read_config(folder).get("quantization_config"):
        raise QuantdockError(f"{folder} is already quantized: give the dense model it came from")
    if (family := read_config(folder).get("model_type", "llama")) not in MODEL_TYPES:
        raise QuantdockError(
            f"{folder}: cannot quantize model type {family!r}; known: {', '.join(MODEL_TYPES)}"
        )
    model = empty_model(folder, trust_remote_code)
    if getattr(model.config, "attn_logit_softcapping", None):  # only the plain attention applies it
        model.set_attn_implementation("eager")
    with init_empty_weights(include_buffers=False):
        split_experts(model)
    return model.eval().requires_grad_(False)


class StreamedModel:
    def __init__(self, folder: Path, device: torch.device, trust_remote_code: bool = False):
        self.folder, self.device = folder, device
        self.module = _skeleton(folder, trust_remote_code)
        self.config = self.module.config
        self.architecture = architecture_of(self.config)
        self.blocks = self.module.get_submodule(self.architecture.blocks)
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.shapes = {n: p.shape for n, p in self.module.named_parameters(remove_duplicate=False)}
        self._arguments: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self.block_bytes = 4 * sum(self.shapes[name].numel() for name in self.names_in(0))

    @cached_property
    def files(self) -> TensorFiles:
        return TensorFiles(self.folder)

    @cached_property
    def sources(self) -> dict[str, str]:
        return {name: self._source_of(name) for name in self.shapes}

    def open_files(self) -> None:
        """Dropping a real tensor would change the model. Stored rotary tables are harmless."""
        for name in self.files.headers.keys() - self.sources.values():
            if name.endswith((".weight", ".bias")) and self.files.load(name).any():
                raise QuantdockError(
                    f"{self.folder}: config.json leaves no place for {name}; "
                    "use the config that came with these weights"
                )

    @property
    def weight_files(self) -> list[Path]:
        return sorted({header.path for header in self.files.headers.values()})

    def checksum(self) -> str:
        """Of the config and every byte of the weights."""
        digest = hashlib.sha256()
        for path in self.folder / "config.json", *self.weight_files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:12]

    def sampled_checksum(self) -> str:
        """What the stopped runs of version 0.1 recorded."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in self.weight_files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(4096, size // 1024)):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:12]

    def _source_of(self, name: str) -> str:
        folder, spellings = self.folder, [name, name.removeprefix("model.")]
        if name == "lm_head.weight" and self.config.tie_word_embeddings:
            embedding = self.architecture.blocks.removesuffix("layers") + "embed_tokens.weight"
            spellings += [embedding, embedding.removeprefix("model.")]
        source = next((each for each in spellings if each in self.files.headers), None)
        if source is None:
            raise QuantdockError(f"{folder}: tensor {name} is missing; give a whole dense model")
        found = tuple(self.files.headers[source].shape)
        if found != tuple(self.shapes[name]):
            raise QuantdockError(
                f"{folder}: {source} has shape {found} but config.json implies "
                f"{tuple(self.shapes[name])}; use the config that came with these weights"
            )
        return source

    def names_in(self, index: int | None) -> list[str]:
        """The tensors of one block or, for None, those outside all blocks."""
        if index is None:
            return [
                name for name in self.shapes if not name.startswith(f"{self.architecture.blocks}.")
            ]
        return [
            name for name in self.shapes if name.startswith(f"{self.architecture.blocks}.{index}.")
        ]

    def outer_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """What lies outside the blocks, as stored, without repeating a tied head."""
        for name in self.names_in(None):
            if name.endswith(self.sources[name]):
                yield name, self.files.load(self.sources[name])

    def _place(self, name: str, parameter: nn.Parameter) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.module.get_submodule(owner), attribute, parameter)

    @contextmanager
    def loaded(self, index: int | None) -> Iterator[dict[str, torch.dtype]]:
        """Hold one block, or the embeddings and head, on the device. Yields the stored dtypes."""
        names, dtypes, read = self.names_in(index), {}, {}
        # Put back afterwards: new ones would land amid the block's freed memory and pin it.
        placeholders = {name: self.module.get_parameter(name) for name in names}
        for name in names:
            source = self.sources[name]
            if source not in read:
                stored = self.files.load(source)
                read[source] = stored.to(self.device, torch.float32, copy=True)
                dtypes[name] = stored.dtype
                if not read[source].sum().isfinite():
                    raise QuantdockError(f"{source} holds NaN or infinity: fetch the model again")
            self._place(name, nn.Parameter(read[source], False))
        read.clear()
        try:
            yield dtypes
        finally:
            for name, placeholder in placeholders.items():
                self._place(name, placeholder)

    @contextmanager
    def block(self, index: int) -> Iterator[DecoderBlock]:
        """`embed` must have run, since it records what the model passes to each block."""
        prefix = f"{self.architecture.blocks}.{index}."
        with self.loaded(index) as stored:
            dtypes = {name.removeprefix(prefix): dtype for name, dtype in stored.items()}
            arguments = self._arguments[index] if self._arguments else ((), {})
            yield DecoderBlock(
                index, self.blocks[index], self.architecture, arguments, dtypes, self.device
            )

    def _run_around_blocks(self, window: Tensor, stand_in: Callable[..., Tensor]) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Tensor:
            # Transformers 4 takes element 0 of what a block returns; an extra axis serves both.
            return stand_in(*args, **kwargs)[None]

        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(replaced_forward(block, forward))
            return self.module(input_ids=window[None].to(self.device), use_cache=False)

    def embed(self, windows: Tensor, store: torch.device) -> list[Tensor]:
        """The first block's input for each window of token ids."""
        hidden = []

        def record(state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if not self._arguments:
                hidden.append(state.to(store))
            self._arguments.append((args, kwargs))
            if len(self._arguments) == len(self.blocks):
                raise StopForward
            return hidden[-1]

        with self.loaded(None) if len(windows) else nullcontext():
            for window in windows:
                self._arguments = []
                with suppress(StopForward):
                    self._run_around_blocks(window, record)
        return hidden

    def logits(self, window: Tensor, hidden: Tensor) -> Tensor:
        """Finish from the last block's output. The head must be `loaded`."""
        state = hidden.to(self.device)
        return self._run_around_blocks(window, lambda *_, **__: state).logits.flatten(0, -2)
