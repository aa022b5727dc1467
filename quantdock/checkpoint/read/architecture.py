"""Checking a checkpoint's tensors against the class that its config names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from quantdock.checkpoint.config.names import is_embedding, is_head, is_of_a_draft, usual_name
from quantdock.checkpoint.read.layouts.plans import fitted
from quantdock.checkpoint.read.layouts.rearranged import Rearranged
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.renaming import Naming
from quantdock.checkpoint.read.skeleton import empty_model
from quantdock.checkpoint.store.leftovers import is_recomputed, some
from quantdock.errors import QuantdockError

Shape = tuple[int, ...]

_WAY_OUT = "use the config.json that came with these weights"
_OF_AN_EAGLE_DRAFT = "fc.weight"  # its config names the class of the model that it drafts for


def check_against_model(checkpoint: Checkpoint, model: Any = None) -> Checkpoint:
    """Refuses what would load with random or ignored weights. With no class, anything passes.

    Gives the checkpoint with the class's layers, which is the same object for most files.
    A caller that has built the model with empty parameters saves most of the time by giving it.
    """
    if type(model).__name__ not in (checkpoint.config.get("architectures") or ()):
        model = model_of(checkpoint)
    if model is None:
        return checkpoint
    checkpoint = fitted(checkpoint, model)
    expected, modules = model.state_dict(), dict(model.named_modules())
    naming, unplaced = Naming(model), []
    found: set[str] = set()
    gathered = defaultdict[tuple[str, ...], dict[str, Shape]](dict)
    for stored, name, shape in _tensors(checkpoint):
        targets = naming.targets(name, expected)
        if is_embedding(stored) and stored in checkpoint.layers:
            shape = shape[::-1]  # packed as the linear layer that takes one-hot tokens
        if not targets:
            unplaced.append((stored, naming.tensor(name)))
        elif naming.is_rearranged(name) and name not in targets:
            gathered[targets][stored] = shape
        else:
            is_conv1d = isinstance(modules.get(targets[0].rpartition(".")[0]), Conv1D)
            shape = shape[::-1] if is_conv1d and stored in checkpoint.layers else shape
            _check_tensor(checkpoint, stored, shape, expected[targets[0]])
        found.update(targets)
    strays = []
    for stored, name in unplaced:
        if stack := _stack_of(name, expected):
            gathered[stack,][stored] = checkpoint.shape(stored)
            found.add(stack)
        elif _is_inside(name, modules) and not is_for_another_host(model, stored):
            strays.append(stored)
    _refuse_missing(checkpoint, model, expected.keys() - found, found, strays)
    for targets, shapes in gathered.items():
        held, wanted = sum(map(math.prod, shapes.values())), [expected[n] for n in targets]
        if held != (count := sum(each.numel() for each in wanted)):
            raise QuantdockError(
                f"{checkpoint.folder}: {some(shapes)} hold {held:,} numbers, but {targets[0]} "
                f"{list(wanted[0].shape)} in config.json needs {count:,}: a tensor is missing, or "
                "the config belongs to other weights"
            )
    checkpoint.drop_unplaced(strays)
    return checkpoint


def for_transformers(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    """Checked, and without the blocks that only an engine uses, which are then never decoded."""
    checkpoint, expected = check_against_model(checkpoint, model), model.state_dict()
    naming = Naming(model)
    unused = [
        stored
        for stored, name, _ in _tensors(checkpoint)
        if _is_of_a_draft(model, stored) and not naming.targets(name, expected)
    ]
    return Rearranged(checkpoint, {}, unused) if unused else checkpoint


def is_for_another_host(model: Any, stored: str) -> bool:
    """A part that Transformers leaves out and an engine may use, such as a draft's blocks."""
    is_ignored = _is_excused(model, "_keys_to_ignore_on_load_unexpected", stored)
    return is_ignored or _is_of_a_draft(model, stored)


def _is_of_a_draft(model: Any, stored: str) -> bool:
    return is_of_a_draft(stored, lambda key: getattr(model.config.get_text_config(), key, None))


def model_of(checkpoint: Checkpoint) -> Any:
    """With empty parameters. None if Transformers has no class for it."""
    kind, named = checkpoint.config.get("model_type"), checkpoint.config.get("architectures")
    if not (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING):
        return None
    if isinstance(named, list) and named and not hasattr(transformers, str(named[0])):
        return None
    if _OF_AN_EAGLE_DRAFT in checkpoint.dense_names or "fc" in checkpoint.layers:
        return None
    try:
        with torch.device("meta"):
            return empty_model(checkpoint.folder)
    except QuantdockError as error:
        if isinstance(error.__cause__, ImportError):  # the class needs a package that is not here
            return None
        raise


def _tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, str, Shape]]:
    """Each tensor or packed layer: its name here, its name in the dense model, and its shape."""
    for stored in checkpoint.dense_names:
        yield stored, stored, checkpoint.shape(stored)
    for stored in checkpoint.layers:
        yield stored, f"{usual_name(stored)}.weight", checkpoint.shape(stored)


def _check_tensor(checkpoint: Checkpoint, stored: str, shape: Shape, wanted: torch.Tensor) -> None:
    kind = "layer " if stored in checkpoint.layers else ""
    if shape != wanted.shape and not math.prod(shape) == wanted.numel() == 1:
        raise QuantdockError(
            f"{checkpoint.folder}: the shape of {kind}{stored} contradicts config.json: it is "
            f"{list(shape)}, and not {list(wanted.shape)}; {_WAY_OUT}"
        )
    dtype = (
        wanted.dtype
        if kind or stored in checkpoint.scaled
        else checkpoint.files.headers[stored].dtype
    )
    if wanted.is_floating_point() and not dtype.is_floating_point and not is_recomputed(stored):
        raise QuantdockError(f"{checkpoint.folder}: {stored} is {dtype}; expected floating point")


def _stack_of(name: str, expected: Mapping[str, Any]) -> str | None:
    """For one expert's matrix, where the class holds a stack that Transformers reads only whole."""
    if not (match := re.fullmatch(r"(.*)\.\d+\.(\w+)\.weight", name)):
        return None
    stacks = ("down_proj",) if match[2] in ("down_proj", "w2") else ("gate_up_proj", "up_proj")
    return next((key for each in stacks if (key := f"{match[1]}.{each}") in expected), None)


def _is_inside(name: str, modules: Mapping[str, Any]) -> bool:
    """A whole part that the class lacks, such as a vision tower, does not change the rest."""
    owner = name.rpartition(".")[0]
    return not is_head(owner) and bool(
        (owner and owner in modules) or re.split(r"\.\d+\.", name)[0] in modules
    )


def _refuse_missing(
    checkpoint: Checkpoint, model: Any, missing: set[str], found: set[str], strays: list[str]
) -> None:
    for pair in tied_tensors(model):
        missing -= set() if found.isdisjoint(pair) else set(pair)
    missing = {
        name
        for name in missing
        if not (is_recomputed(name) or _is_excused(model, "_keys_to_ignore_on_load_missing", name))
    }
    if not missing:
        return
    owner = min(missing).rsplit(".", 2)[0]
    parts = [name for name in strays if name.startswith(f"{owner}.")]
    way_out = (
        f"it has no place for {some(parts)}, which is not all of a layer that can be split or fused"
        if parts
        else f"download or copy the model again, or {_WAY_OUT}"
    )
    raise QuantdockError(
        f"{checkpoint.folder}: the tensor {some(missing)} {'is' if len(missing) == 1 else 'are'} "
        f"missing from {type(model).__name__}; {way_out}"
    )


def tied_tensors(model: Any) -> list[tuple[str, str]]:
    """Each that takes another's values, with that one."""
    if (ties := getattr(model, "all_tied_weights_keys", None)) is not None:
        return list(ties.items())
    head = model.get_output_embeddings()  # Transformers 4
    if head is None or not model.config.get_text_config().tie_word_embeddings:
        return []
    names = {module: name for name, module in model.named_modules()}
    return [(f"{names[head]}.weight", f"{names[model.get_input_embeddings()]}.weight")]


def _is_excused(model: Any, attribute: str, name: str) -> bool:
    owners = (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))
    patterns = (pattern for each in owners for pattern in getattr(each, attribute, None) or ())
    return any(re.search(pattern, name) for pattern in patterns)
