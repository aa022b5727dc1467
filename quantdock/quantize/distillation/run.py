"""From a packed folder and its original to a better folder of the same form."""

import gc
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
from quantdock.quantize.distillation.student import Student, stored_files
from quantdock.quantize.distillation.training import Training
from quantdock.quantize.journal import Journal, checksum, journal_of, open_journal
from quantdock.quantize.model.streamed_model import StreamedModel, choose_device
from quantdock.quantize.passes import compare
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.report import Distilled, quality_lines, with_distillation

DEFAULT_TOKENS = 4_000_000


def can_be_distilled(model: StreamedModel) -> bool:
    return model.writes_text and model.module.main_input_name == "input_ids"


def check_distillable(model: StreamedModel) -> None:
    if not can_be_distilled(model):
        raise QuantdockError(
            f"{type(model.module).__name__} does not write text, so it cannot be distilled"
        )


@dataclass(frozen=True)
class Distillation:
    teacher: StreamedModel
    tokenizer: Any
    given: Texts
    recipe: Recipe
    progress: Progress

    def train(
        self, model: StreamedModel, journal: Journal, zero_points: str | None = None
    ) -> tuple[dict[str, Tensor], list[str]]:
        """The tensors that changed, and what they are."""
        spec, layers = model.stored.checkpoint.spec, model.stored.checkpoint.layers.values()
        assert spec is not None
        if journal.has("fit"):
            fit = room.Fit(**journal.load("fit"))
        else:
            bits = max(layer.bits for layer in layers)
            amount = self.recipe.distill or 0, self.recipe.sequence_length
            fit = room.fit(model, *amount, bits, spec.group_size or -1)
            if ranks.rank() == 0:
                journal.save("fit", fit._asdict())
        given = torch.cat([self.given.windows, self.given.spare])
        material = lessons.prepare(
            self.teacher, self.tokenizer, given, self.recipe, journal, self.progress
        )
        bar = self.progress.add_task("Loading the packed model", total=len(model.blocks))
        advance = partial(self.progress.advance, bar)
        student = Student(model.open_another(model.folder, zero_points), fit.is_roomy, advance)
        tensors = Training(student, material, self.recipe, fit.batch).run(journal, self.progress)
        parts = student.trained_parts if tensors else []
        del student
        gc.collect()  # its modules refer to each other
        return tensors, parts

    def measure(self, model: StreamedModel, texts: Texts) -> dict[str, Quality]:
        bar = self.progress.add_task("Measuring", total=2 * len(model.blocks))
        found = compare(self.teacher, model, texts.held_out, lambda: self.progress.advance(bar))
        self.progress.update(bar, completed=2 * len(model.blocks))
        return found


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


def own_meta(source: Checkpoint) -> dict[str, Any]:
    """How quantdock made it, if it did. Another tool's config is left as that tool wrote it."""
    meta = (source.config.get("quantization_config") or {}).get("meta")
    return meta if isinstance(meta, dict) and "quantdock:" in str(meta.get("quantizer")) else {}


def restate(writer: CheckpointWriter, source: Checkpoint, meta: Mapping[str, Any]) -> None:
    if own_meta(source):
        writer.write_config(source.config, source.config["quantization_config"] | {"meta": meta})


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
    recipe = recipe.model_copy(update={"distill": _amount(recipe, chosen)})
    places = (source, revision), (original, None)
    model, teacher = (
        StreamedModel(locate_whole(*place, weights=False), chosen, trust_remote_code)
        for place in places
    )
    check_distillable(model)
    tokenizer = load_tokenizer(teacher.folder, trust_remote_code)
    _check_pair(model, teacher, load_tokenizer(model.folder, trust_remote_code), tokenizer)
    length = min(recipe.sequence_length, teacher.longest_window or recipe.sequence_length)
    recipe = recipe.model_copy(update={"sequence_length": length})
    given = given_texts(calibration, tokenizer, teacher, recipe, lessons.windows_wanted(recipe))
    job = Distillation(teacher, tokenizer, given, recipe, progress)
    locate(source, revision)
    model.open_files(zero_points)
    size = sum(header.nbytes for header in stored_files(model).headers.values())
    locate(original)
    teacher.open_files()

    with ranks.joined(chosen), ExitStack() as stack:
        if ranks.rank():
            ranks.wait()
            job.train(model, journal_of(Path(output).expanduser().resolve()), zero_points)
            return []
        writer = CheckpointWriter(output, overwrite, model.folder)
        writer.require_room(size)
        journal = stack.enter_context(open_journal(writer.output, _settings(job, model)))
        if not journal.started:
            journal.save("state", {"own": own_windows(given, teacher, tokenizer, recipe, progress)})
        texts = mixed(given, journal.load("state")["own"], teacher, tokenizer, recipe)
        before = job.measure(model, texts)
        ranks.wait()
        tensors, parts = job.train(model, journal, zero_points)
        distilled = Distilled(recipe.distill or 0, calibration, parts, before)
        with writer:
            write_changed(writer, model, tensors)
            written = model.open_another(writer.folder, zero_points)
            after = job.measure(written, texts)
            meta = with_distillation(own_meta(model.stored.checkpoint), distilled, after)
            restate(writer, model.stored.checkpoint, meta)
            made = Origin(teacher.folder, hub_name_of(original), meta)
            writer.write_card(model_card(written.stored.checkpoint, made, repo_id))
    return [distilled.line(), *quality_lines(after, distilled)]


def _amount(recipe: Recipe, device: torch.device) -> int:
    if recipe.distill == 0:
        raise QuantdockError("--tokens is 0, so there is nothing to train on")
    if recipe.distill is None and device.type == "cpu":
        raise QuantdockError(
            "a CPU trains on few tokens a second, so say how many: --tokens 200k takes the "
            "smallest models about an hour"
        )
    return recipe.distill or DEFAULT_TOKENS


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


def _settings(job: Distillation, model: StreamedModel) -> dict[str, Any]:
    return {
        "quantdock": __version__,
        "the number of tokens": job.recipe.distill,
        "the seed": job.recipe.seed,
        "the device": model.device.type,
        "the number of processes": ranks.count(),
        "the model": model.stored.precision,
        "the model's checksum": model.checksum(),
        "the original's checksum": job.teacher.checksum(),
        "the text's checksum": checksum(job.given.spare.numpy().tobytes()),
    }
