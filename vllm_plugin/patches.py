"""The functions of vLLM that the plugin wraps. Each says why, and the end says when."""

import contextlib
import functools
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from quantdock.checkpoint.store.files import read_json
from quantdock.errors import QuantdockError
from quantdock.hosting.patching import Original, Patch
from quantdock.hosting.plan import Model, enabled
from quantdock.hosting.plan.facts import AMPERE
from vllm_plugin import features
from vllm_plugin.features import failing_safe, patch
from vllm_plugin.loading import sources
from vllm_plugin.offload import settings as offloading
from vllm_plugin.routing import decision, gguf
from vllm_plugin.speed import draft_heads, steps, verification

_LOADERS = "vllm.model_executor.model_loader"
_GPU_WORKER = "vllm.v1.worker.gpu"

_engine_args: ContextVar[Any] = ContextVar("engine_args", default=None)
_target: ContextVar[Any] = ContextVar("target", default=None)  # while its draft is configured


def install(*patches: Patch) -> None:
    """By default, those that every process gets. Safe to call again, and does not start CUDA."""
    for each in patches or EVERYWHERE:
        if difference := each.probe():
            for feature in each.features:
                features.lose(feature, difference)
        else:
            each.apply()


def require_soft_cap(hf_config: Any) -> None:
    """A model that we serve never runs on attention that might drop its cap."""
    if Model.from_config(hf_config.to_dict()).soft_cap:
        features.require(features.ATTENTION)


@patch("vllm.engine.arg_utils:EngineArgs.create_model_config", features.ROUTING, features.FLOAT16)
def _with_engine_args(original: Original, args: Any, /, *more: Any, **named: Any) -> Any:
    """A model's config knows neither how its files are to be read nor which GPUs are in use.

    This lets the patches inside see ``args``, and takes our errors out of pydantic's.
    """
    from pydantic import ValidationError

    gguf.take_files(args)
    token = _engine_args.set(args)
    try:
        return original(args, *more, **named)
    except ValidationError as error:
        cause = error.errors()[0].get("ctx", {}).get("error")
        if isinstance(cause, QuantdockError):
            raise cause from None
        raise
    finally:
        _engine_args.reset(token)


@patch("vllm.config.model:ModelConfig._verify_quantization", features.ROUTING)
def _verify_quantization(original: Original, model_config: Any, /) -> None:
    """vLLM asks plugins only about a config's label; the files matter too."""
    if features.has(features.ROUTING):
        if _is_packed_beside_ours(model_config):
            model_config.quantization = "quantdock"
        decision.route(model_config, _engine_args.get())
    original(model_config)


@patch("vllm.engine.arg_utils:EngineArgs.create_speculative_config", features.PACKED_DRAFTS)
def _configure_draft(
    original: Original, args: Any, /, target_model_config: Any, *more: Any, **named: Any
) -> Any:
    """A draft's config does not know who serves its target."""
    token = _target.set(target_model_config)
    try:
        return original(args, target_model_config, *more, **named)
    finally:
        _target.reset(token)


def _is_packed_beside_ours(draft: Any) -> bool:
    target = _target.get()
    if target and target.quantization in decision.OUR_METHODS and draft.quantization is None:
        with contextlib.suppress(QuantdockError):  # vLLM may know a format that we do not
            return sources.spec(draft, _engine_args.get()) is not None
    return False


@patch("vllm.engine.arg_utils:EngineArgs.create_engine_config", features.ATTENTION)
def _create_engine_config(original: Original, args: Any, /, *more: Any, **named: Any) -> Any:
    """vLLM's choice of attention never looks at the soft cap."""
    config = _with_engine_args.replacement(original, args, *more, **named)  # for a draft's config
    offloading.check_served(config, by_us=config.model_config.quantization in decision.OUR_METHODS)
    if enabled():
        with failing_safe(features.ATTENTION):
            from vllm_plugin.planning import configure

            configure.apply_plan(args, config)
        if config.model_config.quantization in decision.OUR_METHODS:
            require_soft_cap(config.model_config.hf_config)
    return config


@patch("vllm.config.model:_get_and_verify_dtype", features.FLOAT16)
def _get_and_verify_dtype(
    original: Original, model_id: str, config: Any, dtype: Any, **options: Any
) -> Any:
    """It alone sees the config with its overrides before the ban on float16 applies."""
    verify = functools.partial(original, model_id, config, **options)
    if enabled() and features.has(features.FLOAT16):

        def vllms_choice(requested: Any) -> Any:
            try:
                return verify(requested)
            except ValueError as refusal:  # vLLM's own verdict, which is no failure of ours
                raise QuantdockError(str(refusal)) from refusal

        with failing_safe(features.FLOAT16):
            from vllm_plugin.planning import configure, host

            device = host.device(_engine_args.get())
            return configure.planned_dtype(config, dtype, device, vllms_choice)
    return verify(dtype)


@patch(f"{_LOADERS}.utils:record_metadata_for_reloading", features.FLOAT16, features.LARGE_HEADS)
def _prepare_model(original: Original, model: torch.nn.Module) -> None:
    """Every loader and model backend passes here, with the model built and not yet loaded."""
    from vllm.platforms import current_platform

    from vllm_plugin.planning import guard, host

    if torch.get_default_dtype() == torch.float16:
        guard.protect(model)
    with failing_safe(features.LARGE_HEADS):
        on_nvidia = enabled() and current_platform.is_cuda()
        if on_nvidia and (host.capability(torch.cuda.current_device()) or AMPERE) < AMPERE:
            install(small_tiles)
    original(model)


@patch("vllm.v1.attention.ops.triton_unified_attention:_get_tile_size", features.LARGE_HEADS)
def small_tiles(original: Original, head_size: int, *args: Any, **kwargs: Any) -> Any:
    """Above head size 256, Triton's attention asks for more than Turing's 64 KiB."""
    tile = original(head_size, *args, **kwargs)
    return min(tile, 16) if head_size > 256 else tile


@patch("vllm.config.model:ModelConfig.maybe_untie_word_embeddings", features.PACKED)
def _maybe_untie(original: Original, config: Any, /) -> None:
    """vLLM unties the head for a stray file that holds one, and not for a packed one."""
    if config.quantization not in decision.OUR_METHODS:
        return original(config)
    head = getattr(config, "quantdock_head", None)
    if head is None and not features.has(features.ROUTING):
        head = sources.head_of(sources.checkpoint(config, None))
    if head == "packed":
        for level in config.hf_config, config.hf_config.get_text_config():
            level.tie_word_embeddings = False
    elif head == "dense":
        original(config)
    return None


@patch("transformers:PreTrainedConfig._dict_from_json_file", features.UNTIDY_CONFIGS)
def _read_config(original: Original, json_file: str | Path) -> Any:
    """Transformers fails on a byte-order mark, and vLLM on a null quant_method."""
    try:
        config = original(json_file)
    except ValueError as error:
        try:
            config = read_json(Path(json_file))
        except ValueError:
            raise error from None
    settings = config.get("quantization_config") if isinstance(config, dict) else None
    if isinstance(settings, dict) and settings.get("quant_method", "") is None:
        del settings["quant_method"]
    return config


@patch(f"{_LOADERS}.base_loader:BaseModelLoader.create_model", features.PACKED)
def _create_model(
    original: Original, loader: Any, /, vllm_config: Any, model_config: Any, *args: Any, **more: Any
) -> Any:
    """A quantization method never sees the model, whose load_weights we stand in front of."""
    if model_config.quantization not in decision.OUR_METHODS:
        return original(loader, vllm_config, model_config, *args, **more)
    _speed_up(vllm_config)
    with offloading.experts_first(offloading.is_asked(vllm_config, model_config)):
        model = original(loader, vllm_config, model_config, *args, **more)
    with failing_safe(features.PACKED):
        from vllm_plugin.loading.loader import ModelLoader
    features.require(features.PACKED)
    sources.check_load_format(loader.load_config.load_format)
    ours = ModelLoader(model, vllm_config, model_config, loader.load_config)
    if loader.load_config.load_format == "dummy":
        ours.load_random_weights()
    return model


def _speed_up(config: Any) -> None:
    install(_compile_graph)
    is_on_gpu = config.device_config.device_type == "cuda"
    if is_on_gpu and not torch.version.hip:
        # From Hopper on, Inductor's norms and activations can start while our kernels drain.
        with failing_safe(features.OVERLAP):
            install(wait_first)
            if features.has(features.OVERLAP):
                options = config.compilation_config.inductor_compile_config
                options.setdefault("triton.enable_pdl", True)
        with failing_safe(features.QUICK_ATTENTION):
            from vllm_plugin.speed.attention import allow_fusion

            allow_fusion(config.compilation_config.splitting_ops)
    if is_on_gpu and enabled(steps.SWITCH_VARIABLE):
        with failing_safe(features.QUICK_STEPS):
            install(*QUICK_STEPS)
    if config.speculative_config is not None:
        install(*DRAFTS)
    if offloading.expert_memory(config.additional_config) == offloading.AUTO:
        install(_share_memory)


@patch(
    "vllm.v1.worker.gpu_worker:Worker.determine_available_memory", features.MEASURED_EXPERT_MEMORY
)
def _share_memory(original: Original, worker: Any, /) -> int:
    """Only here is it known what the model leaves, and no graph holds the cache's address yet."""
    available: int = original(worker)
    hook = getattr(worker.get_model(), "quantdock", None)
    placement = hook and hook.loader.placement
    return placement.grow(available) if placement else available


@patch(
    f"{_GPU_WORKER}.spec_decode.speculator:DraftModelSpeculator.load_model", features.DRAFT_HEADS
)
def _load_draft(original: Original, speculator: Any, /, *args: Any, **kwargs: Any) -> None:
    """Only here is it settled whose head a draft multiplies by."""
    original(speculator, *args, **kwargs)
    if features.has(features.DRAFT_HEADS) and enabled(draft_heads.SWITCH_VARIABLE):
        with failing_safe(features.DRAFT_HEADS):
            draft_heads.shortlist_heads(speculator)


@patch(
    f"{_GPU_WORKER}.model_runner:GPUModelRunner.on_target_weights_replaced", features.DRAFT_HEADS
)
def _replace_weights(original: Original, runner: Any, /) -> None:
    """The copy of a head must follow it."""
    original(runner)
    draft_heads.refresh(runner.speculator)


@patch("torch._inductor.codegen.triton:TritonKernel._filter_pdl", features.OVERLAP)
def wait_first(original: Original, kernel: Any, /, code: Any) -> None:
    """Inductor skips the wait where it sees no need, but older kernels may still be running."""
    from torch._inductor.virtualized import V

    original(kernel, code)
    if kernel._enable_pdl_codegen():  # our next kernel can then fetch its weights meanwhile
        lines = [kernel.GDC_WAIT, kernel.GDC_LAUNCH]
        # The rotary embedding ends a piece of the graph, and attention has much to do before it
        # waits. A product that started as early would crowd onto the first free multiprocessors.
        is_output = not kernel.store_buffer_names.isdisjoint(V.graph.get_output_names())
        code._lines[:0] = lines[::-1] if is_output and not kernel.features.is_reduction() else lines


@patch("vllm.compilation.backends:VllmBackend.__call__", features.FUSION, features.QUICK_ATTENTION)
def _compile_graph(
    original: Original, backend: Any, /, graph: Any, *args: Any, **kwargs: Any
) -> Any:
    """vLLM keeps Inductor's early hook for itself, and later ones see an activation in pieces."""
    with failing_safe(features.FUSION):
        from vllm_plugin.speed.fusion import fuse_gates
        from vllm_plugin.speed.norms import fuse_norms

        max_tokens = backend.vllm_config.scheduler_config.max_num_batched_tokens
        counts = fuse_gates(graph, max_tokens), fuse_norms(graph, max_tokens)
        if any(counts):
            features.logger.info(
                "quantdock: fused the activations of %d MLPs and %d norms", *counts
            )
    if features.has(features.QUICK_ATTENTION):
        with failing_safe(features.QUICK_ATTENTION):
            from vllm_plugin.speed.attention import fuse_attention

            fuse_attention(graph, backend.vllm_config.compilation_config.splitting_ops)
    return original(backend, graph, *args, **kwargs)


def _get_all_weights(original: Original, loader: Any, /, model_config: Any, model: Any) -> Any:
    """vLLM reads every weight file in a folder, and a reload must be checked before it starts."""
    if (hook := getattr(model, "quantdock", None)) is None:
        return original(loader, model_config, model)
    return hook.loader.open(model_config, lambda chosen: original(loader, chosen, model))


_FOLDER_LOADER = f"{_LOADERS}.default_loader:DefaultModelLoader"
_STORAGE_LOADER = f"{_LOADERS}.runai_streamer_loader:RunaiModelStreamerLoader"
EVERYWHERE = (
    _with_engine_args,
    gguf.keep_name,
    _verify_quantization,
    _configure_draft,
    _create_engine_config,
    _get_and_verify_dtype,
    _prepare_model,
    _maybe_untie,
    _read_config,
    _create_model,
    patch(f"{_FOLDER_LOADER}.get_all_weights", features.PACKED)(_get_all_weights),
    patch(f"{_STORAGE_LOADER}.get_all_weights", features.STREAMER)(_get_all_weights),
)
QUICK_STEPS = steps.prepare_inputs, steps.sample, verification.verify
DRAFTS = _load_draft, _replace_weights, draft_heads.should_share
PATCHES = *EVERYWHERE, small_tiles, wait_first, _compile_graph, _share_memory, *QUICK_STEPS, *DRAFTS
