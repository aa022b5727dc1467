"""From a packed folder and its original to a better folder of the same form."""

import gc
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from quantdock import __version__
from quantdock.checkpoint.config.reading import quantization_configs
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.store.files import locate
from quantdock.checkpoint.write.card import Origin, hub_name_of, model_card
from quantdock.checkpoint.write.model_files import locate_whole
from quantdock.checkpoint.write.privacy import publishable_bytes
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.errors import QuantdockError
from quantdock.modeling.evaluation import Quality, load_tokenizer
from quantdock.quantize.data.mixture import Texts, given_texts, mixed, own_windows
from quantdock.quantize.data.text import TextSource
from quantdock.quantize.distillation import lessons, ranks, room
from quantdock.quantize.distillation.student import Student, mean_bits, stored_files
from quantdock.quantize.distillation.training import Training
from quantdock.quantize.journal import Journal, checksum, journal_of, open_journal
from quantdock.quantize.model.streamed_model import StreamedModel, choose_device
from quantdock.quantize.passes import compare
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.report import Distilled, quality_lines, with_distillation


def default_tokens(bits: float) -> int:
    """A million at 4 bits, and twice as many for each bit less, where there is more to gain."""
    return 1_000_000 << round(4 - min(4, max(2, bits)))


def can_be_distilled(model: StreamedModel) -> bool:
    return model.writes_text and model.module.main_input_name == "input_ids"


def check_distillable(model: StreamedModel) -> None:
    if not can_be_distilled(model):
        raise QuantdockError(
            f"{type(model.module).__name__} does not write text, so it cannot be distilled"
        )


@dataclass(frozen=True)
class Distillation:
    packed: StreamedModel
    zero_points: str | None  # how its files are read
    original: StreamedModel
    tokenizer: Any
    sources: Sequence[TextSource]
    given: Texts
    recipe: Recipe
    progress: Progress

    def write(
        self, writer: CheckpointWriter, journal: Journal, texts: Texts, before: dict[str, Quality]
    ) -> tuple[Distilled, dict[str, Any]]:
        """All but the card, for which it gives the metadata."""
        tensors, parts = self.train(journal)
        after = self._measure_changed(tensors, journal, texts) if tensors else before
        # Training was judged mostly on the original's own text, and real text has the last word.
        if _mean_divergence(after) > _mean_divergence(before):
            tensors, parts, after = {}, [], before
        write_changed(writer, self.packed, tensors)
        distilled = Distilled(self.recipe.distill or 0, self.sources, parts, before, after)
        config = self.packed.stored.checkpoint.config
        stated = config.get("quantization_config") or {}
        meta = stated.get("meta")
        if not (isinstance(meta, dict) and "quantdock:" in str(meta.get("quantizer"))):
            return distilled, with_distillation({}, distilled)  # another tool's config stays
        meta = with_distillation(meta, distilled)
        writer.write_config(config, stated | {"meta": meta})
        return distilled, meta

    def train(self, journal: Journal) -> tuple[dict[str, Tensor], list[str]]:
        """The tensors that changed, and what they are."""
        model, fit = self.packed, self._fit(journal)
        given = torch.cat([self.given.windows, self.given.spare])
        material = lessons.prepare(
            self.original, self.tokenizer, given, self.recipe, journal, self.progress
        )
        bar = self.progress.add_task("Loading the packed model", total=len(model.blocks))
        advance = partial(self.progress.advance, bar)
        student = Student(model.open_another(model.folder, self.zero_points), fit.is_roomy, advance)
        tensors = Training(student, material, self.recipe, fit).run(journal, self.progress)
        parts = student.trained_parts if tensors else []
        del student
        gc.collect()  # its modules refer to each other
        return tensors, parts

    def _fit(self, journal: Journal) -> room.Fit:
        """Once training has begun, it must go on in the same way."""
        if Training.has_begun(journal):
            return room.Fit(**journal.load("fit"))
        source = self.packed.stored.checkpoint
        assert source.spec is not None
        amount = self.recipe.distill or 0, self.recipe.sequence_length
        bits = max(layer.bits for layer in source.layers.values())
        fit = room.fit(self.packed, *amount, bits, source.spec.group_size or -1)
        if ranks.rank() == 0:
            journal.save("fit", fit._asdict())
        return fit

    def _measure_changed(
        self, tensors: Mapping[str, Tensor], journal: Journal, texts: Texts
    ) -> dict[str, Quality]:
        """From files, so that the figures are those of what is published."""
        with CheckpointWriter(journal.folder / "trial", True, self.packed.folder) as trial:
            write_changed(trial, self.packed, tensors)
        found = self.measure(self.packed.open_another(trial.output, self.zero_points), texts)
        shutil.rmtree(trial.output)
        return found

    def measure(self, model: StreamedModel, texts: Texts) -> dict[str, Quality]:
        bar = self.progress.add_task("Measuring", total=2 * len(model.blocks))
        found = compare(self.original, model, texts.held_out, lambda: self.progress.advance(bar))
        self.progress.update(bar, completed=2 * len(model.blocks))
        return found


def _mean_divergence(by_text: Mapping[str, Quality]) -> float:
    return sum(each.kl_divergence or 0 for each in by_text.values()) / max(1, len(by_text))


def write_changed(
    writer: CheckpointWriter, model: StreamedModel, tensors: Mapping[str, Tensor]
) -> None:
    """All else is copied, under the same names and with the same configs."""
    files = stored_files(model)
    for name in files.headers:
        writer.add(name, tensors[name] if name in tensors else files.load(name))
    for path in map(Path, quantization_configs(model.folder)):
        (writer.folder / path.name).write_bytes(publishable_bytes(path) or path.read_bytes())
    writer.finish()


@torch.no_grad()
def distil_folder(
    source: str | Path,
    original: str | Path,
    output: str | Path,
    recipe: Recipe,
    *,
    calibration: Sequence[TextSource] = (),
    overwrite: bool = False,
    repo_id: str | None = None,
    revision: str | None = None,
    zero_points: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> list[str]:
    """Gives the report's lines, on the first rank."""
    chosen, progress = choose_device(ranks.own_device(device)), progress or Progress(disable=True)
    _check_amount(recipe, chosen)
    places = (source, revision), (original, None)
    model, teacher = (
        StreamedModel(locate_whole(*place, weights=False), chosen, trust_remote_code)
        for place in places
    )
    check_distillable(model)
    tokenizer = load_tokenizer(teacher.folder, trust_remote_code)
    _check_pair(model, teacher, load_tokenizer(model.folder, trust_remote_code), tokenizer)
    locate(source, revision)
    model.open_files(zero_points)
    size = sum(header.nbytes for header in stored_files(model).headers.values())
    tokens = recipe.distill or default_tokens(mean_bits(model))
    length = min(recipe.sequence_length, teacher.longest_window or recipe.sequence_length)
    recipe = recipe.model_copy(update={"sequence_length": length, "distill": tokens})
    given = given_texts(calibration, tokenizer, teacher, recipe, lessons.windows_wanted(recipe))
    job = Distillation(model, zero_points, teacher, tokenizer, calibration, given, recipe, progress)
    locate(original)
    teacher.open_files()

    with ranks.joined(chosen), ExitStack() as stack:
        if ranks.rank():
            ranks.wait()
            job.train(journal_of(Path(output).expanduser().resolve()))
            return []
        writer = CheckpointWriter(output, overwrite, model.folder)
        writer.require_room(size)
        journal = stack.enter_context(open_journal(writer.output, _settings(job)))
        if not journal.started:
            journal.save("state", {"own": own_windows(given, teacher, tokenizer, recipe, progress)})
        texts = mixed(given, journal.load("state")["own"], teacher, tokenizer, recipe)
        before = job.measure(model, texts)
        ranks.wait()
        with writer:
            distilled, meta = job.write(writer, journal, texts, before)
            written = Checkpoint(writer.folder, zero_points=zero_points)
            made = Origin(teacher.folder, hub_name_of(original), meta)
            writer.write_card(model_card(written, made, repo_id))
    return [distilled.line(), *quality_lines(distilled.after, distilled)]


def _check_amount(recipe: Recipe, device: torch.device) -> None:
    if recipe.distill == 0:
        raise QuantdockError("--tokens is 0, so there is nothing to train on")
    if recipe.distill is None and device.type == "cpu":
        raise QuantdockError(
            "a CPU trains on few tokens a second, so say how many: --tokens 100k takes one core "
            "half an hour for a model of 135 million weights"
        )


def _check_pair(model: StreamedModel, teacher: StreamedModel, *tokenizers: Any) -> None:
    own, theirs = (
        {name: each.shape for name, each in side.module.named_parameters(remove_duplicate=False)}
        for side in (model, teacher)
    )
    different = sorted(name for name in own | theirs if own.get(name) != theirs.get(name))
    if None not in tokenizers and tokenizers[0].get_vocab() != tokenizers[1].get_vocab():
        different.insert(0, "their tokenizers")
    if different:
        raise QuantdockError(
            f"{model.folder} and {teacher.folder} differ in {different[0]}: give the model that "
            "it was made from as --original"
        )


def _settings(job: Distillation) -> dict[str, Any]:
    model = job.packed
    return {
        "quantdock": __version__,
        "the number of tokens": job.recipe.distill,
        "the device": model.device.type,
        "the number of processes": ranks.count(),
        "the model": model.stored.precision,
        "the model's checksum": model.checksum(),
        "the original's checksum": job.original.checksum(),
        "the text's checksum": checksum(job.given.spare.numpy().tobytes()),
    }
