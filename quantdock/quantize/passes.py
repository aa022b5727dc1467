"""The original model and the quantized one, run side by side over the windows, block by block."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from quantdock.errors import QuantdockError
from quantdock.memory import free_bytes
from quantdock.modeling.evaluation import Quality, Window, measure
from quantdock.quantize.data.mixture import Texts
from quantdock.quantize.journal import EMBEDDINGS, HEAD, Journal
from quantdock.quantize.methods import Method
from quantdock.quantize.methods.task import Task
from quantdock.quantize.model.block import Block
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import Call, Streams, main_part
from quantdock.quantize.model.survey import Survey, head_of
from quantdock.quantize.rounding.hessian import allowing_tf32, moment_of, tied_hessian
from quantdock.quantize.rounding.vocabulary import fit_head, round_rows
from quantdock.quantize.sizing.allocation import Allocation
from quantdock.weight import Weight

_COPIES = 12  # of the hidden states, that a block's work may hold
_TOKENS_PER_FEATURE = 10
# A narrow model's window is too little work for a GPU, so several share a pass.
_NUMBERS_IN_A_PASS, _FEWEST_PASSES = 1 << 22, 32


class Passes(ExitStack):
    """Whatever the journal holds already is run again from there, and not quantized again."""

    def __init__(
        self,
        model: StreamedModel,
        survey: Survey,
        allocation: Allocation,
        texts: Texts,
        journal: Journal,
        output_moments: Mapping[str, list[Tensor]],
    ) -> None:
        super().__init__()
        self._output_moments = output_moments
        self._model, self._survey, self._allocation = model, survey, allocation
        self._texts, self._journal, self._precisions = texts, journal, allocation.precisions()
        self._names = {matrix.path: matrix.name for matrix in allocation.matrices}
        width = getattr(model.config, "hidden_size", model.widest_input)
        roomy = _COPIES * 4 * texts.windows.numel() * width < free_bytes(model.device) // 2
        self._store = model.device if roomy else torch.device("cpu")
        self._original, self._quantized = self._streams(), self._streams()
        count, length = texts.windows.shape
        together = max(1, min(count // _FEWEST_PASSES, _NUMBERS_IN_A_PASS // (length * width)))
        self._batches = texts.windows.split(together) if count else ()

    def _streams(self) -> Streams:
        return self.enter_context(Streams(self._model, self._store, self._survey.head))

    def quantize(self, method: Method, advance: Callable[[int], None]) -> None:
        """``advance`` is told how many blocks are finished, after each."""
        self._quantize_embeddings()
        windows = [*self._batches, *_tokens_of(self._texts.held_out)]
        self._original.start(windows)
        self._quantized.start(windows, self._packed_tensors(EMBEDDINGS))
        unvisited = iter(() if windows else self._survey.blocks)
        while name := self._original.block or next(unvisited, None):
            block = self._survey.blocks[name]
            with self._model.loaded(name):
                self._pass_through(block, method)
            self._original.advance()
            self._quantized.advance()
            advance(block.index + 1)
        self._quantize_head()

    def _pass_through(self, block: Block, method: Method) -> None:
        original, quantized = self._original.calls, self._quantized.calls
        is_new, trained = not self._journal.has_block(block.index), len(self._batches)
        prefix = f"{block.name}."
        precisions = {
            n: self._precisions[prefix + n]
            for n in block.anatomy.layers
            if prefix + n in self._precisions
        }
        calibrates = is_new and precisions and self._allocation.recipe.method != "rtn"
        _answer(block, original[trained:] if calibrates else original)
        if is_new:
            calls = original[:trained], quantized[:trained]
            task = Task(block, self._allocation.recipe, precisions, *calls, self._output_moments)
            weights = method(task) if precisions else {}
            packed, dense = self._by_name(weights, prefix), _as_stored(block, weights)
        else:
            packed, dense = self._journal.load_block(block.index)

        # From here on the block holds exactly what the file will.
        for name in block.tensors():
            source = block.source(name)
            if name.endswith(".weight") and source.layer in packed:
                block.assign({name: packed[source.layer].to(block.device).dequantize()})
            else:
                block.assign({name: self._model.on_device(source.view(dense[source.written]))})
        _answer(block, quantized)
        results = [*block.tensors().values(), *(main_part(call.output) for call in quantized)]
        # A vector may be an infinite bound. One question to the device serves for all.
        faults = [(~t.isfinite() if t.ndim > 1 else t.isnan()).any() for t in results]
        if torch.stack([each.to(block.device) for each in faults]).any():
            raise QuantdockError(
                f"block {block.index} gave NaN or infinity: check that the original model runs, "
                "or skip this block in a recipe"
            )
        if is_new:
            self._journal.save_block(block.index, packed, dense)

    def _by_name(self, weights: Mapping[str, Weight], prefix: str = "") -> dict[str, Weight]:
        return {self._names[prefix + path]: weight for path, weight in weights.items()}

    def _matrix(self, path: str) -> Tensor:
        (matrix,) = self._model.read([f"{path}.weight"]).values()
        return matrix

    def _quantize_embeddings(self) -> None:
        """First, so that the blocks can make up for their errors."""
        paths = [path for path in self._survey.embeddings if path in self._precisions]
        if not paths or self._journal.has_block(EMBEDDINGS):
            return
        weights = {}
        for path in paths:
            hessian = self._tied_hessian() if path == self._allocation.tied else None
            matrix, precision = self._matrix(path), self._precisions[path]
            weights[path] = round_rows(matrix, precision, self._allocation.recipe, hessian)
        self._journal.save_block(EMBEDDINGS, self._by_name(weights), {})

    def _tied_hessian(self) -> Tensor | None:
        """From a pass of the original model over some of the windows."""
        assert self._allocation.head is not None
        windows = self._texts.windows
        features = self._model.module.get_submodule(self._allocation.head).in_features
        if self._allocation.recipe.method == "rtn" or not len(windows):
            return None
        with self._streams() as streams:
            streams.start(windows[: -(-_TOKENS_PER_FEATURE * features // windows.shape[1])])
            _run_through(self._model, streams)
            inputs = (call.hidden for call in streams.calls)
            return tied_hessian(moment_of(inputs, features, self._model.device))

    def _quantize_head(self) -> None:
        """Last, so that it can make up for the blocks' errors."""
        path, trained = self._allocation.head, len(self._batches)
        if path in self._precisions and not self._journal.has_block(HEAD):
            original, quantized = (
                [call.hidden for call in each.calls[:trained]]
                for each in (self._original, self._quantized)
            )
            recipe, precision = self._allocation.recipe, self._precisions[path]
            weight = fit_head(self._matrix(path), precision, recipe, original, quantized)
            self._journal.save_block(HEAD, self._by_name({path: weight}), {})
        for streams in self._original, self._quantized:
            streams.keep(slice(trained, None))

    def _packed_tensors(self, part: str) -> dict[str, Tensor]:
        """Decoded, by their names in the model."""
        if not self._journal.has_block(part):
            return {}
        paths = {name: path for path, name in self._names.items()}
        tensors = {
            f"{paths[name]}.weight": weight.to(self._model.device).dequantize()
            for name, weight in self._journal.load_block(part)[0].items()
        }
        if (embedding := f"{self._allocation.tied}.weight") in tensors:
            tensors[f"{self._allocation.head}.weight"] = tensors[embedding]
        return tensors

    def held_out_quality(self) -> dict[str, Quality]:
        """On each text. It ends the passes."""
        if not self._texts.held_out or not self._model.writes_text:
            return {}
        with self._model.loaded(None):
            packed = self._packed_tensors(EMBEDDINGS) | self._packed_tensors(HEAD)

            def quantized(number: int) -> Tensor:
                with self._model.holding(packed):
                    return self._quantized.finish(number)

            return _quality(self._texts.held_out, quantized, self._original.finish)

    def held_out_errors(self) -> dict[str, float]:
        """For a model that predicts no next token: its output's error, relative to its size."""
        if not self._texts.held_out or self._model.writes_text:
            return {}
        errors, numbers = {}, itertools.count()
        with self._model.loaded(None):
            for name, windows in self._texts.held_out.items():
                error = size = 0.0
                for number in itertools.islice(numbers, len(windows)):
                    true, own = (each.finish(number) for each in (self._original, self._quantized))
                    error += float((own - true).square().sum())
                    size += float(true.square().sum())
                errors[name] = math.sqrt(error / size)
        return errors


def compare(
    original: StreamedModel,
    other: StreamedModel,
    texts: Mapping[str, Sequence[Window]],
    advance: Callable[[], None],
) -> dict[str, Quality]:
    """Two models as their files hold them. ``advance`` is told of each block of both."""
    with ExitStack() as stack:
        finishers = []
        for model in (other, original) if texts else ():
            streams = stack.enter_context(Streams(model, model.device, head_of(model)))
            streams.start(_tokens_of(texts))
            _run_through(model, streams, advance)
            stack.enter_context(model.loaded(None))
            finishers.append(streams.finish)
        return _quality(texts, *finishers) if texts else {}


def _tokens_of(texts: Mapping[str, Sequence[Window]]) -> Iterator[Tensor]:
    return (window.tokens for windows in texts.values() for window in windows)


def _quality(
    texts: Mapping[str, Sequence[Window]], *models: Callable[[int], Tensor]
) -> dict[str, Quality]:
    """The quantized model and the original each give a window's logits by its number."""

    def in_turn(finish: Callable[[int], Tensor]) -> Callable[[Tensor], Tensor]:
        numbers = itertools.count()
        return lambda _: finish(next(numbers))[0]

    own, true = map(in_turn, models)
    return {name: measure(windows, own, true) for name, windows in texts.items()}


def _run_through(
    model: StreamedModel, streams: Streams, advance: Callable[[], None] = lambda: None
) -> None:
    while name := streams.block:
        with model.loaded(name):
            _answer(Block(model, name), streams.calls)
        streams.advance()
        advance()


def _answer(block: Block, calls: list[Call]) -> None:
    with allowing_tf32():
        for call in calls:
            block.answer(call)


def _as_stored(block: Block, packed: Mapping[str, Weight]) -> dict[str, Tensor]:
    """The block's dense tensors in the shapes and dtypes of its files, by their new names."""
    stored: dict[str, Tensor] = {}
    for name, tensor in block.module.state_dict().items():
        if (
            name.removesuffix(".weight") not in packed
            and f"{block.name}.{name}" in block.model.sources
        ):
            source = block.source(name)
            if source.written not in stored:
                stored[source.written] = block.model.stored.read(source.stored).clone()
            source.view(stored[source.written]).copy_(tensor)
    return stored
