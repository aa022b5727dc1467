"""One driver for every method: a block at a time on the device, the rest on disk."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from quantdock import __version__
from quantdock.checkpoint.card import Origin, hub_name_of, model_card
from quantdock.checkpoint.companions import left_out, locate_whole
from quantdock.checkpoint.files import locate, read_config
from quantdock.checkpoint.overview import Sizes, stock_refusals
from quantdock.checkpoint.reader import Checkpoint
from quantdock.checkpoint.writer import CheckpointWriter
from quantdock.errors import QuantdockError
from quantdock.modeling.evaluation import Quality, check_vocabulary, load_tokenizer, measure
from quantdock.quantize.calibration import first_release_windows, read_windows
from quantdock.quantize.journal import Journal, open_journal
from quantdock.quantize.memory import free_bytes
from quantdock.quantize.methods import METHODS, Method
from quantdock.quantize.methods.replay import Replay
from quantdock.quantize.model import DecoderBlock, StreamedModel
from quantdock.quantize.observe import fast_products
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.report import Report, provenance
from quantdock.quantize.schemes import Allocation, allocate
from quantdock.quantize.self_calibration import write_windows
from quantdock.quantize.task import Result, Task
from quantdock.quantize.text import TextSource

logger = logging.getLogger("quantdock")

_TOKENS_PER_INPUT = 10  # of the widest layer, so that its second moment is well estimated
_FEWEST_SAMPLES = 32
_TUNING_EPOCHS = {2: 1.0, 3: 0.5, 4: 0.5, 8: 0.5}
_SHARD_BYTES = 1 << 30
_OWN_TEXT = "text that the model wrote"


@dataclass
class _State:
    """All that the next block needs. The held-out windows follow the ``trained`` ones."""

    windows: Tensor
    trained: int
    original: list[Tensor]
    quantized: list[Tensor]
    finished: int = 0
    lowest_zero: int = 1


@torch.no_grad()
def quantize(
    source: str | Path,
    output: str | Path,
    recipe: Recipe,
    *,
    calibration: TextSource | str | None = None,
    replay: Path | None = None,
    revision: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    repo_id: str | None = None,
    progress: Progress | None = None,
) -> Report:
    progress = progress or Progress(disable=True)
    calibration = TextSource(calibration) if isinstance(calibration, str) else calibration
    folder = locate_whole(source, revision, weights=False)
    model = StreamedModel(folder, _choose_device(device), trust_remote_code)
    # A shard waits in memory until it is full, so it should not outweigh the block at work.
    shard_bytes = min(_SHARD_BYTES, max(128 << 20, model.block_bytes))
    writer = CheckpointWriter(output, overwrite, folder, shard_bytes=shard_bytes)
    method = METHODS[recipe.method]
    if replay is not None:
        method, recipe = _replaying(Replay(replay, model), recipe)
    trains = recipe.method != "rtn" and replay is None
    allocation = allocate(model, _with_defaults(recipe, model, trains))
    recipe = allocation.recipe
    tokenizer = load_tokenizer(folder, trust_remote_code)
    given = _given_windows(calibration, tokenizer, model, recipe)
    locate(source, revision)  # only now the weights, as nothing else can be wrong
    model.open_files()

    settings = recipe.in_effect() | {
        "quantdock": __version__,
        "the device": model.device.type,
        "the model's checksum": model.checksum(),
        "the calibration text's checksum": _checksum(given.numpy().tobytes()),
        "the replayed file's checksum": replay and _checksum(replay.read_bytes()),
    }

    def first_format() -> dict[str, Any]:
        then = _given_windows(calibration, tokenizer, model, recipe, first_release_windows)
        return {
            "quantdock": "0.1.0",
            "the model's checksum": model.sampled_checksum(),
            "the calibration text's checksum": _checksum(then.numpy().tobytes()),
        }

    with open_journal(writer.output, settings, first_format) as journal:
        state = _begin(journal, model, tokenizer, given, recipe, progress)
        blocks = len(model.blocks)
        bar = progress.add_task("Quantizing blocks", total=blocks, completed=state.finished)
        while state.finished < blocks:
            journal.progress = f"{state.finished} of {blocks} blocks"
            with model.block(state.finished) as block:
                _advance(block, method, allocation, state, journal)
            progress.advance(bar)
        journal.progress = f"all {blocks} blocks"
        texts = [calibration.name if calibration else ""] * len(given)
        texts += [_OWN_TEXT] * (len(state.windows) - len(given))
        quality, by_text = _held_out_quality(model, state, texts)
        gptq = "gptq" if state.lowest_zero >= 1 else "gptq_v2"  # only a replay can give a zero
        target = recipe.method if recipe.method in ("awq", "rotorquant") else gptq
        origin = _describe_origin(calibration, replay, trains)
        stated = provenance(source, recipe, replay is not None, origin, by_text)
        with writer:
            _write_tensors(writer, model, journal, target)
            writer.write_config(read_config(folder), allocation.config(target, **stated))
            writer.finish()
            written = Checkpoint(writer.folder, zero_points="auto")
            made = Origin(folder, hub_name_of(source), stated["meta"])
            writer.write_card(model_card(written, made, repo_id))
            sizes, refusals = Sizes.of(written), stock_refusals(written)
    return Report(
        target,
        sum(header.nbytes for header in model.files.headers.values()),
        sizes.total_bytes,
        sizes.bits_per_weight,
        quality,
        by_text,
        refusals,
        left_out(folder, model.weight_files),
    )


def _choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable, name = ["cpu", *gpus], name or ("cuda" if gpus else "cpu")
    if (chosen := "cuda:0" if name == "cuda" else name) not in usable:
        raise QuantdockError(f"--device is {name!r}, but this machine has {', '.join(usable)}")
    return torch.device(chosen)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _replaying(replay: Replay, recipe: Recipe) -> tuple[Method, Recipe]:
    stated = recipe.model_fields_set
    if recipe.method != "omniquant":
        raise QuantdockError(f"--replay is for --method omniquant, not {recipe.method}")
    size = recipe.group_size if "group_size" in stated else replay.group_size()
    if "bits" not in stated or size is None:
        flag = "--group-size" if "bits" in stated else "--bits"
        raise QuantdockError(
            f"{replay.path} does not record it, so give the {flag} it was trained for"
        )
    return replay.quantize_block, recipe.model_copy(update={"group_size": size})


def _with_defaults(recipe: Recipe, model: StreamedModel, trains: bool) -> Recipe:
    length = min(recipe.sequence_length, model.config.max_position_embeddings)
    prefix = f"{model.architecture.blocks}.0"
    widest = max(model.shapes[f"{prefix}.{layer}.weight"][1] for layer in model.architecture.layers)
    samples = recipe.samples or max(_FEWEST_SAMPLES, -(-_TOKENS_PER_INPUT * widest // length))
    tuning = recipe.tuning_epochs
    if tuning is None:
        tuning = _TUNING_EPOCHS[recipe.bits] if trains and recipe.method == "omniquant" else 0.0
    return recipe.model_copy(
        update={
            "sequence_length": length,
            "samples": samples if trains else None,
            "tuning_epochs": tuning,
        }
    )


def _given_windows(
    source: TextSource | None,
    tokenizer: Any,
    model: StreamedModel,
    recipe: Recipe,
    read: Callable[..., Tensor] = read_windows,
) -> Tensor:
    samples, length = recipe.samples or 0, recipe.sequence_length
    if source is None:
        return torch.zeros(0, length, dtype=torch.int64)
    if tokenizer is None:
        raise QuantdockError(f"{model.folder} has no tokenizer, so it cannot read {source}")
    windows = read(source, tokenizer, samples + recipe.held_out, length, recipe.seed)
    if len(windows) < max(1, samples):
        fewer = f"pass --samples {len(windows)}, " if len(windows) else ""
        raise QuantdockError(
            f"{source} has too little text: {len(windows)} windows of {length} tokens where "
            f"{max(1, samples)} are needed; add text, {fewer}or leave out --calibration"
        )
    check_vocabulary(windows, model.config.vocab_size, model.folder)
    return windows


def _begin(
    journal: Journal,
    model: StreamedModel,
    tokenizer: Any,
    windows: Tensor,
    recipe: Recipe,
    progress: Progress,
) -> _State:
    trained, length = recipe.samples or 0, recipe.sequence_length
    count = trained + recipe.held_out
    # A block's work holds up to ten copies of the hidden states.
    roomy = 10 * 4 * count * length * model.config.hidden_size < free_bytes(model.device) // 2
    store = model.device if roomy else torch.device("cpu")
    if journal.started:
        state = _State(**journal.load("state"))
        logger.warning("Resuming after block %d of %d", state.finished, len(model.blocks))
        model.embed(state.windows[:1], store)
        state.original = [hidden.to(store) for hidden in state.original]
        state.quantized = [hidden.to(store) for hidden in state.quantized]
        return state
    if missing := count - len(windows):
        bar = progress.add_task(f"Writing {missing * length:,} tokens of text", total=1)
        own = write_windows(
            model, tokenizer, missing, length, recipe.seed, lambda s: progress.advance(bar, s)
        )
        progress.update(bar, completed=1)
        windows = torch.cat([windows, own])
    hidden = model.embed(windows, store)
    return _State(windows, trained, hidden, hidden)


def _advance(
    block: DecoderBlock, method: Method, allocation: Allocation, state: _State, journal: Journal
) -> None:
    def run(windows: list[Tensor]) -> list[Tensor]:
        with fast_products():
            return [block(hidden).to(hidden.device) for hidden in windows]

    names = {layer: block.full_name(layer) for layer in block.architecture.layers}
    schemes = {
        layer: allocation.schemes[n] for layer, n in names.items() if n in allocation.schemes
    }
    trained = state.original[: state.trained]
    held_out = run(state.original[state.trained :])
    task = Task(block, allocation.recipe, schemes, trained, state.quantized[: state.trained])
    result = method(task) if schemes else Result({}, run(trained))

    # From here on the block holds exactly what the file will.
    packed = {f"{layer}.weight": weight.dequantize() for layer, weight in result.weights.items()}
    dense = {n: t.to(block.dtypes[n]) for n, t in block.tensors().items() if n not in packed}
    block.assign(packed | dense)
    state.original, state.quantized = result.original + held_out, run(state.quantized)
    if not all(t.isfinite().all() for t in [*packed.values(), *dense.values(), *state.quantized]):
        raise QuantdockError(
            f"block {block.index} gave NaN or infinity: check that the original model runs, "
            "or skip this block in a recipe"
        )
    zeros = [int(w.zeros.min()) for w in result.weights.values() if w.zeros is not None]
    state.lowest_zero = min([state.lowest_zero, *zeros])
    state.finished += 1
    journal.save_block(
        block.index,
        {names[layer]: weight for layer, weight in result.weights.items()},
        {block.full_name(name): tensor.cpu() for name, tensor in dense.items()},
    )
    journal.save("state", vars(state))


def _held_out_quality(
    model: StreamedModel, state: _State, texts: list[str]
) -> tuple[Quality | None, dict[str, Quality]]:
    """On all the held-out windows, and on those of each text."""

    def measured(indices: list[int]) -> Quality:
        quantized, original = iter(indices), iter(indices)
        return measure(
            state.windows[indices],
            lambda window: model.logits(window, state.quantized[next(quantized)]),
            lambda window: model.logits(window, state.original[next(original)]),
        )

    if not (held_out := list(range(state.trained, len(state.windows)))):
        return None, {}
    with model.loaded(None):
        names = dict.fromkeys(texts[state.trained :])
        by_text = {name: measured([i for i in held_out if texts[i] == name]) for name in names}
        return measured(held_out) if len(names) > 1 else by_text[texts[-1]], by_text


def _write_tensors(
    writer: CheckpointWriter, model: StreamedModel, journal: Journal, target: str
) -> None:
    for name, tensor in model.outer_tensors():
        writer.add(name, tensor)
    for index in range(len(model.blocks)):
        weights, dense = journal.load_block(index)
        for name, weight in weights.items():
            writer.add_layer(name, target, weight)
        for name, tensor in dense.items():
            writer.add(name, tensor)


def _describe_origin(
    calibration: TextSource | None, replay: Path | None, trains: bool
) -> str | None:
    if replay is not None:
        return f"none; replayed from {replay.name}"
    if not trains:
        return None
    if calibration is None:
        return _OWN_TEXT
    return calibration.name
