"""Filling a built model from a stream, so that every weight has a source."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.distributed import get_pp_group, get_tp_group, get_world_group
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from quantdock import __version__
from quantdock.checkpoint.config.names import is_head, is_router, usual_name
from quantdock.checkpoint.config.spec import Spec
from quantdock.checkpoint.read.dummy import random_weight
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.stream import Assembler, PackedLayer
from quantdock.checkpoint.store.leftovers import is_cache_scale
from quantdock.errors import QuantdockError
from quantdock.hosting.packed_view import PackedView
from quantdock.kernels import kernel_named
from quantdock.layers.embedding import RowEmbedding
from quantdock.layers.experts import StackedWeight
from quantdock.layers.warmup import compile_kernels
from vllm_plugin.layers.added_head import add_head, has_head
from vllm_plugin.layers.completeness import CompletenessCheck
from vllm_plugin.layers.experts import QuantMoEMethod
from vllm_plugin.layers.install import structure
from vllm_plugin.layers.linear import LinearLoader
from vllm_plugin.layers.vocabulary import VocabularyLoader
from vllm_plugin.loading import sources
from vllm_plugin.loading.experts import ExpertsLoader
from vllm_plugin.loading.slack import give_back_slack
from vllm_plugin.offload import placement, settings

Stream = Iterable[tuple[str, Tensor]]

_SMALLEST_GROUP = 32

logger = init_logger("vllm.quantdock")


class _ReloadHook(nn.Module):
    def __init__(self, loader: ModelLoader) -> None:
        super().__init__()
        self.loader = loader

    def process_weights_after_loading(self) -> None:
        """vLLM calls this after every load and reload."""
        self.loader.finish_reload()


class ModelLoader:
    """Stands in front of a model's ``load_weights``, which every load format and reload calls."""

    def __init__(self, model: Any, config: Any, model_config: Any, load_config: Any) -> None:
        self._model, self._config = model, config
        self._model_config, self._load_config = model_config, load_config
        self._completeness = CompletenessCheck()
        self._linears = _linear_loaders(model, self._completeness)
        self._experts = _experts_loaders(model, self._completeness)
        self._added_head = add_head(model, config, model_config)
        self._vocabularies = _vocabulary_loaders(model, self._completeness)
        for table in self._vocabularies:  # a draft borrows the tables that it lacks from its target
            table.may_be_missing = model_config is not config.model_config
        self._layers: list[Any] = [*self._linears, *self._experts, *self._vocabularies]
        self._checkpoint: Checkpoint | None = None
        self._opened: tuple[Stream, Assembler] | None = None
        self._assembler: Assembler | None = None  # of a caller's own tensors, between its calls
        self.placement: placement.Placement | None = None
        self._is_loaded = False
        self._load_weights = model.load_weights
        model.load_weights, model.quantdock = self.load_weights, _ReloadHook(self)

    def open(self, model_config: Any, stream_of: Callable[[Any], Stream]) -> Stream:
        """The stream that ``stream_of`` makes of the checkpoint's own files, and of no others."""
        checkpoint = sources.to_load(model_config, self._load_config)
        if self._is_loaded:
            _check_packed_alike(self._checkpoint, checkpoint)
        self._checkpoint, self._assembler = checkpoint, None
        self._opened = sources.stream(checkpoint, model_config, self._load_config, stream_of)
        return self._opened[0]

    def load_weights(self, weights: Stream, *args: Any, **kwargs: Any) -> Any:
        assembler = self._assembler_of(weights)
        self._completeness.source = str(assembler.checkpoint.folder)
        description = None if self._is_loaded else self._prepare(assembler.checkpoint)
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.receiving())
            loaded = self._load_weights(self._tensors(assembler, weights), *args, **kwargs)
            loaded = None if loaded is None else set(loaded)
        if description is not None:
            for layer in self._layers:
                layer.finish()
            self._completeness.close(get_tp_group().world_size)
            self._require_every_parameter(loaded)
            self._conclude(description)
        return loaded

    def finish_reload(self) -> None:
        if (assembler := self._assembler) is not None:
            self._assembler = None
            assembler.check_nothing_is_half_read()
        for layer in self._layers:
            layer.finish_reload()
        if self.placement:
            self.placement.experts.refresh()
        self._completeness.close(get_tp_group().world_size)

    def load_random_weights(self) -> None:
        """Pack what the config says is packed; vLLM then fills the rest."""
        spec = sources.spec(self._model_config, self._load_config)
        if spec is None and self._model_config.quantization == "rotorquant":
            spec = self._quantize_on_arrival()
        spec = spec or Spec("gptq")
        self._place_experts(spec)
        fused = getattr(self._model, "packed_modules_mapping", {})
        for linear in filter(lambda linear: linear.can_pack, self._linears):
            parent, _, last = linear.name.rpartition(".")
            names = [f"{parent}.{part}" for part in fused.get(last, [last])]
            linear.fill_randomly(spec if self._is_worth_packing(linear.name) else None, names)
        for experts in self._experts:
            experts.fill_randomly(spec)
        for head in (
            table for table in self._vocabularies if isinstance(table.layer, ParallelLMHead)
        ):
            (outputs, inputs), device = head.layer.weight.shape, head.layer.weight.device
            if weight := random_weight(spec, "lm_head", outputs, inputs, device):
                head.pack_head(weight)
        self._conclude(f"random {spec.bits or 4}-bit {spec.format} weights")

    def _assembler_of(self, weights: Stream) -> Assembler:
        opened, self._opened = self._opened, None
        if opened is not None and opened[0] is weights:
            return opened[1]
        if self._checkpoint is None:
            self._checkpoint = sources.to_load(self._model_config, self._load_config)
        self._assembler = self._assembler or Assembler(self._checkpoint)
        return self._assembler

    def _prepare(self, checkpoint: Checkpoint) -> str:
        """Returns what to call the weights."""
        for layer in self._layers:
            layer.mark_unloaded()
        if checkpoint.layers or self._model_config.quantization != "rotorquant":
            self._place_experts(checkpoint)
            return checkpoint.describe()
        self._place_experts(spec := self._quantize_on_arrival())
        return f"RotorQuant {spec.bits}-bit, group {spec.group_size}, quantized at load"

    def _place_experts(self, source: Checkpoint | Spec) -> None:
        if self._experts and settings.is_asked(self._config, self._model_config):
            layers = [each.layer for each in self._experts]
            self.placement = placement.Placement(self._model, layers, self._config, source)
            for each in self._experts:
                each.move = self.placement.take

    def _quantize_on_arrival(self) -> Spec:
        from quantdock.quantize.rounding.data_free import quantize_uncalibrated

        is_random = self._load_config.load_format == "dummy"
        spec = sources.at_load_spec(self._config.additional_config, is_random=is_random)
        quantize = functools.partial(
            quantize_uncalibrated, bits=spec.bits or 4, group_size=spec.group_size or 128
        )
        for linear in self._linears:
            fits = linear.can_pack and linear.layer.input_size % _SMALLEST_GROUP == 0
            if fits and self._is_worth_packing(linear.name):
                linear.quantize_on_arrival(quantize)
        for experts in self._experts:
            experts.quantize_on_arrival(quantize)
        return spec

    def _tensors(self, assembler: Assembler, weights: Stream) -> Iterator[tuple[str, Tensor]]:
        checkpoint = assembler.checkpoint
        numbered = any(each.layer.ckpt_gate_proj_name == "w1" for each in self._experts)
        for name, item in assembler(weights):
            if self._is_spare_head(name, checkpoint):
                if self._model_config.runner_type == "generate":
                    checkpoint.drop_unplaced([name])
                logger.info_once("quantdock: this model's head is its embedding, not %s", name)
            elif self._added_head and is_head(name.removesuffix(".weight")):
                if isinstance(item, PackedLayer):
                    item = PackedView.of(item, self._model_config.dtype)
                self._added_head.weight.weight_loader(self._added_head.weight, item)
            elif isinstance(item, PackedLayer):
                yield (
                    f"{usual_name(name, numbered)}.weight",
                    PackedView.of(item, self._model_config.dtype),
                )
            elif name in checkpoint.files.headers and self._is_unplaced_bias(name):
                checkpoint.drop_unplaced([name])
            elif checkpoint.spec and checkpoint.spec.kv_cache and is_cache_scale(name):
                continue  # the reader has warned of it
            else:
                yield name, item

    def _is_spare_head(self, name: str, checkpoint: Checkpoint) -> bool:
        """Some packers save a copy of a tied embedding, for which Gemma-2 has no place."""
        is_stored = name in checkpoint.layers or name in checkpoint.files.headers
        if not (is_stored and is_head(name.removesuffix(".weight"))):
            return False
        return not has_head(self._model) and checkpoint.config.get("tie_word_embeddings", True)

    def _is_unplaced_bias(self, name: str) -> bool:
        """vLLM would drop it unseen. `CompletenessCheck` sees those of renamed packed layers."""
        mapper = getattr(self._model, "hf_to_vllm_mapper", None)
        if not name.endswith(".bias") or not (name := mapper.map_name(name) if mapper else name):
            return False
        try:
            owner = self._model.get_submodule(name.rpartition(".")[0])
        except AttributeError:
            return False
        if isinstance(owner, ParallelLMHead):  # it may gain a bias while it loads
            return False
        has_weight = "weight" in owner._parameters or "packed" in owner._modules
        return has_weight and getattr(owner, "bias", None) is None

    def _is_worth_packing(self, name: str) -> bool:
        """Routers and vision or audio towers are small, and sensitive to rounding."""
        towers = getattr(self._model, "_tower_model_names", ())
        return not is_router(name) and not any(f"{name}.".startswith(f"{t}.") for t in towers)

    def _require_every_parameter(self, loaded: set[str] | None) -> None:
        """vLLM checks this for dense models only. Layers with a method are checked elsewhere."""
        if loaded is None:
            return
        modules = self._model.named_modules()
        exempt = {id(p) for _, m in modules if hasattr(m, "quant_method") for p in m.parameters()}
        for name, parameter in self._model.named_parameters():
            if name not in loaded and id(parameter) not in exempt:
                raise self._completeness.missing(name)

    def _conclude(self, description: str) -> None:
        self._is_loaded = True
        if self.placement:
            self.placement.finish()
        for layer in self._linears:
            if layer.can_pack and not layer.reloads_itself:
                with layer.layer.weight.device:  # vLLM remembers the placeholder otherwise
                    record_metadata_for_reloading(layer.layer)
        self._layers = [layer for layer in self._layers if layer.reloads_itself]
        self._linears, self._vocabularies = [], []
        packed = [getattr(layer.layer, "packed", None) for layer in self._layers]
        multipliers: list[Any] = [p.head if isinstance(p, RowEmbedding) else p for p in packed]
        names = {m.kernel for p in multipliers if p for m in p.modules() if "kernel" in vars(m)}
        if get_world_group().local_rank == 0:
            logger.info("quantdock: %s; kernel %s", description, ", ".join(sorted(names)) or "none")
        _give_up_graphs_that_would_fail(self._model, self._config.compilation_config)
        if not self._model_config.enable_sleep_mode:  # whose pool frees nothing meanwhile
            give_back_slack(self._model)
        compile_kernels(self._model, self._config.scheduler_config.max_num_batched_tokens)
        _key_compile_cache(self._config, (__version__, structure(self._model)))


def _give_up_graphs_that_would_fail(model: nn.Module, compilation: Any) -> None:
    kernels = {module.kernel for module in model.modules() if isinstance(module, StackedWeight)}
    on_host = sorted(name for name in kernels if kernel_named(name).routes_on_host)
    if on_host and compilation.cudagraph_mode not in (None, CUDAGraphMode.NONE):
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        logger.warning("quantdock: no CUDA graphs, as the %s kernel routes on the host", on_host[0])


def _key_compile_cache(config: Any, constants: object) -> None:
    """Kernels and layouts are constants of a compiled graph, which vLLM's cache cannot see."""
    settings = config.additional_config
    if not isinstance(settings, dict):
        raise QuantdockError("packed weights need additional_config to be a dictionary")
    fingerprint = repr((settings.get("quantdock"), constants))
    settings["quantdock"] = hashlib.sha256(fingerprint.encode()).hexdigest()


def _check_packed_alike(loaded: Checkpoint | None, new: Checkpoint) -> None:
    """Before any weight is overwritten."""
    if loaded is None:
        return

    def packing(checkpoint: Checkpoint, name: str) -> object:
        if (layer := checkpoint.layers.get(name)) is None or checkpoint.spec is None:
            return "dense"
        order = ", act-order" * checkpoint.has_act_order
        rotation = f", {checkpoint.spec.rotation} rotation" * bool(checkpoint.spec.rotation)
        rotation += ", trellis codes" * checkpoint.spec.has_trellis
        size = f"{layer.out_features} x {layer.in_features}"
        return f"{size}, {layer.bits}-bit in groups of {layer.group_size}{order}{rotation}"

    for name in {**loaded.layers, **new.layers}:
        if (before := packing(loaded, name)) != (after := packing(new, name)):
            raise QuantdockError(
                f"{new.folder} cannot be reloaded in place: {name} is {after} there, and {before} "
                "in the running model; restart the server"
            )


def _linear_loaders(model: nn.Module, completeness: CompletenessCheck) -> list[LinearLoader]:
    """Without the stubs that stand for other pipeline stages."""
    return [
        LinearLoader(layer, name, completeness)
        for name, layer in model.named_modules()
        if isinstance(layer, LinearBase | nn.Linear) and "weight" in layer._parameters
    ]


def _experts_loaders(model: nn.Module, completeness: CompletenessCheck) -> list[ExpertsLoader]:
    return [
        ExpertsLoader(layer, name, completeness)
        for name, layer in model.named_modules()
        if isinstance(vars(layer).get("quant_method"), QuantMoEMethod)
    ]


def _vocabulary_loaders(
    model: nn.Module, completeness: CompletenessCheck
) -> list[VocabularyLoader]:
    """One for each weight: a tied head is filled through its embedding."""
    sharing: dict[int, list[tuple[str, Any]]] = {}
    tables = [each for each in model.named_modules() if isinstance(each[1], VocabParallelEmbedding)]
    for name, layer in sorted(tables, key=lambda each: isinstance(each[1], ParallelLMHead)):
        sharing.setdefault(id(layer.weight), []).append((name, layer))
    has_head = any(isinstance(layer, ParallelLMHead) for _, layer in tables)
    headless = get_pp_group().is_last_rank and not has_head  # Gemma multiplies by its embedding
    return [
        VocabularyLoader(
            layer, name, completeness, [head for _, head in tied], headless or bool(tied)
        )
        for (name, layer), *tied in sharing.values()
    ]
