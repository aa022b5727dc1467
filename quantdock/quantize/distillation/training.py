"""The training loop. It ends with the best state on held-out text, which may be the first."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from quantdock.quantize.distillation import ranks
from quantdock.quantize.distillation.graph import captured
from quantdock.quantize.distillation.lessons import Lessons
from quantdock.quantize.distillation.predictions import Predictions
from quantdock.quantize.distillation.room import Fit
from quantdock.quantize.distillation.student import Student
from quantdock.quantize.journal import Journal
from quantdock.quantize.model.whole import differentiating
from quantdock.quantize.recipe import Recipe

logger = logging.getLogger("quantdock")

# Over the square root of the steps, so that noise alone moves things as far in a run of any length.
_CODE_RATE = 0.2  # of a level
_RATE = 0.005  # of a scale or a norm, at 4 bits
_COARSER = 3.0  # for each bit less
_FEWEST_STEPS = 100  # for that rule
_WARM_UP = 0.03
_CHECKS = 4
_SAVE_SECONDS = 60.0  # between saves at least, and ten times what one takes
_STATE = "training"


@dataclass
class Best:
    """Divergences are on the held-out lessons, by kind."""

    first: dict[str, float]
    score: float = 1.0  # their mean share of the first
    tensors: dict[str, Tensor] = field(default_factory=dict)  # none, while the start is best


class Training:
    def __init__(self, student: Student, lessons: Lessons, recipe: Recipe, fit: Fit) -> None:
        self._student, self._lessons, self._batch = student, lessons, fit.batch
        windows = fit.batch * ranks.count()
        self.steps = -(-(recipe.distill or 0) // (windows * recipe.sequence_length))
        generator, count = torch.Generator().manual_seed(recipe.seed), len(lessons.trained)
        epochs = -(-self.steps * windows // count)
        order = torch.cat([torch.randperm(count, generator=generator) for _ in range(epochs)])
        self._order = order[: self.steps * windows].view(self.steps, -1, fit.batch)[:, ranks.rank()]
        self._rate = _RATE * _COARSER ** (4 - student.bits)
        self._optimizer = torch.optim.Adam(
            student.parameters(), betas=(0.9, 0.99), eps=1e-12, fused=True
        )
        is_alone_on_gpu = student.device.type == "cuda" and ranks.count() == 1
        self._may_capture = is_alone_on_gpu and fit.has_room_for_graph
        self._inputs = Predictions.stacked(lessons.trained[:1] * fit.batch, student.device)
        self._graph: torch.cuda.CUDAGraph | None = None

    @staticmethod
    def has_begun(journal: Journal) -> bool:
        return journal.has(_STATE)

    def run(self, journal: Journal, progress: Progress) -> dict[str, Tensor]:
        """Gives the tensors to replace in the files. Only the first rank knows them."""
        done, best = self._resume(journal)
        bar = progress.add_task("Distilling", total=self.steps, completed=done)
        checks = {math.ceil(self.steps * (n + 1) / _CHECKS) for n in range(_CHECKS)}
        due = time.monotonic() + _SAVE_SECONDS
        while done < self.steps:
            self.step(done)
            done += 1
            progress.advance(bar)
            if ranks.rank() == 0 and done in checks:
                self._keep_if_better(best)
            if ranks.rank() == 0 and ((now := time.monotonic()) >= due or done == self.steps):
                self._save(journal, done, best)
                due = time.monotonic() + max(_SAVE_SECONDS, 10 * (time.monotonic() - now))
        return best.tensors

    def step(self, number: int) -> None:
        student, share = self._student, number / self.steps
        pace = min((number + 1) / (_WARM_UP * self.steps), 1 - share)
        pace /= math.sqrt(max(_FEWEST_STEPS, self.steps))
        student.code_rate.fill_(_CODE_RATE * pace)
        self._optimizer.param_groups[0]["lr"] = self._rate * pace
        windows = (self._lessons.trained[place] for place in self._order[number].tolist())
        batch = Predictions.stacked(windows, student.device)
        for own, new in zip(self._inputs, batch, strict=True):
            own.copy_(new)
        if self._graph:
            self._graph.replay()
        else:
            self._backward()
        if ranks.count() > 1:
            self._share_gradients()
        self._optimizer.step()
        if self._may_capture:
            self._may_capture, self._graph = False, captured(self._backward, student.device)

    def _backward(self) -> None:
        self._optimizer.zero_grad()
        with differentiating():
            logits = self._student(self._inputs.tokens)
            logits.backward(self._inputs.gradient(logits.detach()))

    def _share_gradients(self) -> None:
        every = self._student.parameters()
        own = [torch.zeros_like(each) if each.grad is None else each.grad for each in every]
        sums = ranks.summed(torch.cat([each.flatten() for each in own]))
        for each, total in zip(every, sums.split([each.numel() for each in every]), strict=True):
            each.grad = total.view_as(each)

    def divergences(self) -> dict[str, float]:
        found = {}
        for kind, windows in self._lessons.held_out.items():
            total = 0.0
            for start in range(0, len(windows), self._batch):
                batch = Predictions.stacked(windows[start:][: self._batch], self._student.device)
                total += float(batch.divergence(self._student(batch.tokens)))
            found[kind] = total / (len(windows) * len(windows[0].tokens))
        return found

    def _keep_if_better(self, best: Best) -> None:
        """A gain on one kind of text does not excuse a loss on another."""
        now = self.divergences()
        if all(now[kind] < first and first > 0 for kind, first in best.first.items()):
            score = sum(now[kind] / first for kind, first in best.first.items()) / len(now)
            if score < best.score:
                best.score, best.tensors = score, self._student.tensors()

    def _save(self, journal: Journal, done: int, best: Best) -> None:
        state: dict[str, Any] = {"done": done, "best": vars(best)}
        if done < self.steps:
            state |= {"student": self._student.state(), "adam": self._optimizer.state_dict()}
        journal.save(_STATE, state)
        journal.progress = f"{done} of {self.steps} steps of distillation"

    def _resume(self, journal: Journal) -> tuple[int, Best]:
        if not self.has_begun(journal):
            return 0, Best(self.divergences())
        state = journal.load(_STATE, mapped=True)
        if (done := state["done"]) < self.steps:
            logger.warning("Resuming after step %d of %d", done, self.steps)
            for own, saved in zip(self._student.state(), state["student"], strict=True):
                own.copy_(saved)
            self._optimizer.load_state_dict(state["adam"])
        return done, Best(**state["best"])
