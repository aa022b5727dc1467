"""One driver for every method and model: a block at a time on the device, the rest on disk."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress

from quantdock import __version__
from quantdock.checkpoint.read.overview import Sizes, refusals_of_engines_alone
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.files import locate
from quantdock.checkpoint.write.card import Origin, hub_name_of, model_card
from quantdock.checkpoint.write.model_files import left_out, locate_whole
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.errors import QuantdockError, first_line
from quantdock.modeling.evaluation import Quality, load_tokenizer
from quantdock.quantize.damage import FEWEST_UNMEASURED_BITS, damage_in
from quantdock.quantize.data.mixture import Texts, given_texts, mixed, own_windows
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.defaults import with_defaults
from quantdock.quantize.distillation import lessons, room
from quantdock.quantize.distillation import run as distillation
from quantdock.quantize.distillation.influence import output_moments
from quantdock.quantize.journal import REJECTED, Journal, checksum, open_journal
from quantdock.quantize.methods import METHODS, Method
from quantdock.quantize.methods.replay import Replay
from quantdock.quantize.model.streamed_model import StreamedModel, choose_device
from quantdock.quantize.model.survey import survey
from quantdock.quantize.output import metadata, method_settings, write_model
from quantdock.quantize.passes import Passes
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.report import (
    Distilled,
    Report,
    dense_parts,
    text_seen,
    unscaled_layers,
)
from quantdock.quantize.sizing import sensitivity
from quantdock.quantize.sizing.allocation import Allocation
from quantdock.quantize.sizing.budget import Budget
from quantdock.quantize.sizing.summary import allocation_lines
from quantdock.quantize.sizing.targets import allocate_for_target, check_model

logger = logging.getLogger("quantdock")

_LAYOUTS = {
    "gptq": "GPTQ (v1 zero points)",
    "gptq_v2": "GPTQ (v2 zero points)",
    "awq": "AWQ GEMM",
    "compressed-tensors": "compressed-tensors",
}
_SHARD_BYTES = 1 << 30
_MOMENTS = "output-moments"  # in the journal


class Run:
    """Making one finds every mistake that needs no weights."""

    def __init__(
        self,
        source: str | Path,
        recipe: Recipe,
        *,
        calibration: Sequence[TextSource] = (),
        replay: Path | None = None,
        revision: str | None = None,
        zero_points: str | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self._source, self._revision, self._replay = source, revision, replay
        self._sources, self._zero_points = calibration, zero_points
        self._progress = progress or Progress(disable=True)
        folder = locate_whole(source, revision, weights=False)
        self.model = model = StreamedModel(folder, choose_device(device), trust_remote_code)
        if replay is not None:
            _check_replay(recipe)
        check_model(recipe, model)
        self._trains = recipe.method != "rtn" and replay is None
        self._recipe = with_defaults(recipe, model, self._trains)
        self._tokenizer = load_tokenizer(folder, trust_remote_code)
        spare = max(0, lessons.windows_wanted(self._recipe) - (self._recipe.samples or 0))
        self._given = given_texts(self._sources, self._tokenizer, model, self._recipe, spare)

    @torch.no_grad()
    def dry_run(self) -> list[str]:
        """What `quantize` would do. It writes nothing."""
        self._open()
        texts = self._texts(None) if self._recipe.has_budget else self._given
        return self._settle(texts, None)[1]

    @torch.no_grad()
    def quantize(
        self,
        output: str | Path,
        overwrite: bool = False,
        repo_id: str | None = None,
        announce: Callable[[list[str]], None] = lambda _: None,
        allow_damage: bool = False,
    ) -> Report:
        """``announce`` is given the widths, if there is a budget or a target."""
        model = self.model
        # A shard waits in memory until it is full, so it should not outweigh the block at work.
        shard_bytes = min(_SHARD_BYTES, max(128 << 20, model.block_bytes))
        writer_to = partial(CheckpointWriter, source=model.folder, shard_bytes=shard_bytes)
        writer = writer_to(output, overwrite)
        method = self._open()
        source, precision = model.stored.checkpoint, model.stored.precision
        with open_journal(writer.output, self._settings()) as journal:
            texts = self._texts(journal)
            allocation, lines = self._settle(texts, journal)
            if self._recipe.has_budget or self._recipe.target:
                announce(lines)
            if not allow_damage:
                _refuse_blind_rounding(allocation, texts)
            journal_bytes = 0 if journal.started else allocation.code_bytes()
            copies = 2 if self._recipe.distill else 1
            writer.require_room(copies * self._budget.file_bytes(allocation) + journal_bytes)
            moments = self._output_moments(allocation, texts, journal)
            with Passes(model, self._survey, allocation, texts, journal, moments) as passes:
                passes.quantize(method, self._block_counter(journal))
                by_text, errors = passes.held_out_quality(), passes.held_out_errors()
            seen = partial(text_seen, self._sources, len(texts.windows) > len(self._given.windows))
            damage, replayed = damage_in(by_text, errors), self._replay is not None
            meta = metadata(self._recipe, precision, self._sources, replayed, by_text, damage)
            meta |= {"calibration": seen(public=True)} if len(texts.windows) else {}
            made, distilled = Origin(model.folder, hub_name_of(self._source), meta), None
            stated = method_settings(self._recipe, replayed, made.hub_name) | {"meta": meta}
            if not self._recipe.distill:
                _refuse_damage(damage, allow_damage, journal)
            first = writer_to(journal.folder / "rounded", True) if self._recipe.distill else writer
            with first:
                target = write_model(first, model, self._survey, allocation, journal, stated)
                _write_card(first, made, repo_id)
            if self._recipe.distill:
                with writer:
                    distilled, meta = self._distil(writer, first.output, journal, texts, by_text)
                    by_text, damage = distilled.after, meta.get("damage")
                    _refuse_damage(damage, allow_damage, journal)
                    _write_card(writer, replace(made, meta=meta), repo_id)
        written = Checkpoint(writer.output, zero_points="auto")
        return Report(
            _LAYOUTS.get(target) or f"RotorQuant version {stated['version']}",
            precision,
            Sizes.of(source).total_bytes,
            Sizes.of(written),
            by_text,
            errors,
            dense_parts(model, self._survey, allocation),
            unscaled_layers(self._survey, allocation) if self._trains else [],
            refusals_of_engines_alone(written),
            left_out(model.folder, source.files.paths),
            damage,
            seen() if len(texts.windows) else None,
            distilled,
        )

    def _open(self) -> Method:
        model, method = self.model, METHODS[self._recipe.method]
        locate(self._source, self._revision)
        model.open_files(self._zero_points)
        bar = self._progress.add_task("Looking at the blocks", total=len(model.blocks))
        self._survey = survey(model, self._recipe, lambda: self._progress.advance(bar))
        self._progress.update(bar, completed=len(model.blocks))
        if self._replay is not None:
            replay = Replay(self._replay, self._survey)
            method, self._recipe = replay.quantize_block, _replaying(replay, self._recipe)
        self._allocation = allocate_for_target(model, self._survey, self._recipe)
        self._budget, self._recipe = Budget(model, self._allocation), self._allocation.recipe
        return method

    def _settings(self) -> dict[str, Any]:
        return self._recipe.in_effect() | {
            "quantdock": __version__,
            "the device": self.model.device.type,
            "the source": self.model.stored.precision,  # with how its zero points are read
            "the model's checksum": self.model.checksum(),
            "the calibration text's checksum": checksum(self._given.windows.numpy().tobytes()),
            "the replayed file's checksum": self._replay and checksum(self._replay.read_bytes()),
        }

    def _distil(
        self,
        writer: CheckpointWriter,
        folder: Path,
        journal: Journal,
        texts: Texts,
        before: dict[str, Quality],
    ) -> tuple[Distilled, dict[str, Any]]:
        rounded, teacher = self.model.open_another(folder, "auto"), (self.model, self._tokenizer)
        text = self._sources, self._given
        job = distillation.Distillation(
            rounded, "auto", *teacher, *text, self._recipe, self._progress
        )
        try:
            return job.write(writer, journal, texts, before)
        except (RuntimeError, room.NoRoom) as error:  # out of memory, or a step with no gradient
            raise QuantdockError(
                f"could not distil: {first_line(error)}. Run the same command to try again, or "
                f"take the rounded model from {folder}"
            ) from error

    def _texts(self, journal: Journal | None) -> Texts:
        given, others = self._given, (self.model, self._tokenizer, self._recipe)
        if not (reads_text := self._survey.reads_text):
            given = Texts(given.windows[:0], given.spare[:0])
        if journal and journal.started:
            blocks = len(self._survey.blocks)
            finished = sum(map(journal.has_block, range(blocks)))
            logger.warning("Resuming after block %d of %d", finished, blocks)
            own = journal.load("state")["own"]
        else:
            own = own_windows(given, *others, self._progress) if reads_text else given.windows
            if journal:
                journal.save("state", {"own": own})
        return mixed(given, own, *others) if reads_text else given

    def _settle(self, texts: Texts, journal: Journal | None) -> tuple[Allocation, list[str]]:
        allocation, estimate = self._allocation, None
        if any(len(matrix.choices) > 1 for matrix in allocation.matrices):
            allocation, estimate = self._budget.choose(self._costs(texts, journal))
        size = self._budget.file_bytes(allocation)
        return allocation, allocation_lines(allocation, size, estimate)

    def _costs(self, texts: Texts, journal: Journal | None) -> dict[str, list[float]]:
        costs = journal.load("costs") if journal and journal.has("costs") else {}
        total = sum(len(matrix.choices) > 1 for matrix in self._allocation.matrices)
        bar = self._progress.add_task("Measuring each width", total=total, completed=len(costs))

        def save() -> None:
            self._progress.advance(bar, len(costs) - self._progress.tasks[bar].completed)
            if journal:
                journal.progress = f"the costs of {len(costs)} of {total} layers"
                journal.save("costs", costs)

        if len(costs) < total:
            windows = texts.windows[:, : sensitivity.LONGEST_WINDOW]
            windows = windows[: sensitivity.TOKENS // windows.shape[1]]
            meter = sensitivity.Sensitivity(self.model, self._survey, self._allocation, costs, save)
            meter.measure(windows, journal.folder if journal else None)
            save()
        return costs

    def _output_moments(
        self, allocation: Allocation, texts: Texts, journal: Journal
    ) -> dict[str, Any]:
        """A trellis's codes cannot be trained, so the model's gradient guides their search."""
        recipe, stages, windows = self._recipe, self._survey.stages(), texts.windows
        if not (recipe.distill and recipe.asks_for_trellis):
            return {}
        if not journal.has(_MOMENTS):
            layers = [p for p in allocation.precisions() if p in stages and not stages[p].experts]
            bar = self._progress.add_task("Following the gradient", total=len(windows))
            advance = partial(self._progress.advance, bar)
            journal.save(
                _MOMENTS, output_moments(self.model, layers, windows, recipe.seed, advance)
            )
        return journal.load(_MOMENTS, mapped=True)

    def _block_counter(self, journal: Journal) -> Callable[[int], None]:
        blocks = len(self._survey.blocks)
        bar = self._progress.add_task("Quantizing blocks", total=blocks)

        def advance(finished: int) -> None:
            self._progress.advance(bar, max(0, finished - self._progress.tasks[bar].completed))
            saved = sum(map(journal.has_block, range(blocks)))
            journal.progress = f"{saved} of {blocks} blocks"

        return advance


def _write_card(writer: CheckpointWriter, made: Origin, repo_id: str | None) -> None:
    writer.write_card(model_card(Checkpoint(writer.folder, zero_points="auto"), made, repo_id))


def _refuse_damage(damage: str | None, is_allowed: bool, journal: Journal) -> None:
    if damage and not is_allowed:
        journal.save(REJECTED, {})
        raise QuantdockError(
            f"{damage} Nothing was written: give it more bits, a calibrated method or --distill. "
            f"To have it all the same, add --allow-damage; its blocks are kept in {journal.folder}"
        )


def _check_replay(recipe: Recipe) -> None:
    if recipe.method != "omniquant":
        raise QuantdockError(f"--replay is for --method omniquant, not {recipe.method}")
    if recipe.has_budget:
        raise QuantdockError("--replay needs the one width that it was trained for: give --bits")


def _refuse_blind_rounding(allocation: Allocation, texts: Texts) -> None:
    bits = min((each.bits for each in allocation.packed().values()), default=FEWEST_UNMEASURED_BITS)
    if allocation.recipe.method == "rtn" and bits < FEWEST_UNMEASURED_BITS and not texts.held_out:
        raise QuantdockError(
            f"rounding to nearest at {bits} bits destroys most models, and no text is held out to "
            f"measure this one: use {FEWEST_UNMEASURED_BITS} bits or more, give --calibration to "
            "a model that reads text, or add --allow-damage"
        )


def _replaying(replay: Replay, recipe: Recipe) -> Recipe:
    stated = recipe.model_fields_set
    size = recipe.group_size if "group_size" in stated else replay.group_size()
    if "bits" not in stated or size is None:
        flag = "--group-size" if "bits" in stated else "--bits"
        raise QuantdockError(
            f"{replay.path} does not record it, so give the {flag} it was trained for"
        )
    return recipe.model_copy(update={"group_size": size})
