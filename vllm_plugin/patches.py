"""The functions of vLLM that the plugin wraps. The table is at the end."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from quantdock.checkpoint.store.files import read_json
from quantdock.errors import QuantdockError
from quantdock.hosting.patching import Patch
from quantdock.hosting.plan import Model, enabled
from quantdock.hosting.plan.facts import AMPERE
from vllm_plugin import features, gptqmodel
from vllm_plugin.features import failing_safe
from vllm_plugin.loading import sources
from vllm_plugin.offload import settings as offloading
from vllm_plugin.routing import decision, gguf
from vllm_plugin.speed import draft_heads, steps, verification

Original = Callable[..., Any]

_engine_args: ContextVar[Any] = ContextVar("engine_args", default=None)
_target: ContextVar[Any] = ContextVar("target", default=None)  # while its draft is configured


def install(*patches: Patch) -> None:
    """By default, those that every process gets. Safe to call again, and does not start CUDA."""
    for patch in patches or EVERYWHERE:
        if difference := patch.probe():
            for feature in patch.features:
                features.lose(feature, difference)
        else:
            patch.apply()


def require_soft_cap(hf_config: Any) -> None:
    """A model that we serve never runs on attention that might drop its cap."""
    if Model.from_config(hf_config.to_dict()).soft_cap:
        features.require(features.ATTENTION)


def _with_engine_args(original: Original, args: Any, *more: Any, **named: Any) -> Any:
    """Lets the patches inside see ``args``, and takes our errors out of pydantic's."""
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


def _verify_quantization(original: Original, model_config: Any) -> None:
    if features.has(features.ROUTING):
        if _is_packed_beside_ours(model_config):
            model_config.quantization = "quantdock"
        decision.route(model_config, _engine_args.get())
    original(model_config)


def _configure_draft(
    original: Original, args: Any, target_model_config: Any, *more: Any, **named: Any
) -> Any:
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


def _create_engine_config(original: Original, args: Any, *more: Any, **named: Any) -> Any:
    config = _with_engine_args(original, args, *more, **named)  # a draft's config is made in here
    offloading.check_served(config, by_us=config.model_config.quantization in decision.OUR_METHODS)
    if enabled():
        with failing_safe(features.ATTENTION):
            from vllm_plugin.planning import configure

            configure.apply_plan(args, config)
        if config.model_config.quantization in decision.OUR_METHODS:
            require_soft_cap(config.model_config.hf_config)
    return config


def _get_and_verify_dtype(
    original: Original, model_id: str, config: Any, dtype: Any, **options: Any
) -> Any:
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


def _prepare_model(original: Original, model: torch.nn.Module) -> None:
    from vllm.platforms import current_platform

    from vllm_plugin.planning import guard, host

    if torch.get_default_dtype() == torch.float16:
        guard.protect(model)
    with failing_safe(features.LARGE_HEADS):
        on_nvidia = enabled() and current_platform.is_cuda()
        if on_nvidia and (host.capability(torch.cuda.current_device()) or AMPERE) < AMPERE:
            install(TRITON_TILES)
    original(model)


def _get_tile_size(original: Original, head_size: int, *args: Any, **kwargs: Any) -> Any:
    tile = original(head_size, *args, **kwargs)
    return min(tile, 16) if head_size > 256 else tile


def _maybe_untie(original: Original, config: Any) -> None:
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


def _read_config(original: Original, json_file: str | Path) -> Any:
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


def _create_model(
    original: Original, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    if model_config.quantization in decision.OUR_METHODS:
        with failing_safe(features.OVERLAP):
            _overlap_launches(vllm_config)
        install(FUSE)
        if vllm_config.device_config.device_type == "cuda" and not torch.version.hip:
            with failing_safe(features.QUICK_ATTENTION):
                from vllm_plugin.speed.attention import allow_fusion

                allow_fusion(vllm_config.compilation_config.splitting_ops)
        if vllm_config.device_config.device_type == "cuda" and enabled(steps.SWITCH_VARIABLE):
            with failing_safe(features.QUICK_STEPS):
                install(*QUICK_STEPS)
        if vllm_config.speculative_config is not None:
            install(*DRAFTS)
        if offloading.expert_memory(vllm_config.additional_config) == offloading.AUTO:
            install(SHARE_MEMORY)
    is_ours = model_config.quantization in decision.OUR_METHODS
    with offloading.experts_first(is_ours and offloading.is_asked(vllm_config, model_config)):
        model = original(loader, vllm_config, model_config, *args, **kwargs)
    if model_config.quantization in decision.OUR_METHODS:
        with failing_safe(features.PACKED):
            from vllm_plugin.loading.loader import ModelLoader
        features.require(features.PACKED)
        sources.check_load_format(loader.load_config.load_format)
        ours = ModelLoader(model, vllm_config, model_config, loader.load_config)
        if loader.load_config.load_format == "dummy":
            ours.load_random_weights()
    return model


def _share_memory(original: Original, worker: Any) -> int:
    available: int = original(worker)
    hook = getattr(worker.get_model(), "quantdock", None)
    placement = hook and hook.loader.placement
    return placement.grow(available) if placement else available


def _load_draft(original: Original, speculator: Any, *args: Any, **kwargs: Any) -> None:
    original(speculator, *args, **kwargs)
    if features.has(features.DRAFT_HEADS) and enabled(draft_heads.SWITCH_VARIABLE):
        with failing_safe(features.DRAFT_HEADS):
            draft_heads.shortlist_heads(speculator)


def _replace_weights(original: Original, runner: Any) -> None:
    original(runner)
    draft_heads.refresh(runner.speculator)


def _overlap_launches(vllm_config: Any) -> None:
    """From Hopper on, Inductor's norms and activations can start while our kernels drain."""
    if vllm_config.device_config.device_type == "cuda" and not torch.version.hip:
        install(INDUCTOR_WAITS)
        if features.has(features.OVERLAP):
            options = vllm_config.compilation_config.inductor_compile_config
            options.setdefault("triton.enable_pdl", True)


def _wait_first(original: Original, kernel: Any, code: Any) -> None:
    from torch._inductor.virtualized import V

    original(kernel, code)
    if kernel._enable_pdl_codegen():  # our next kernel can then fetch its weights meanwhile
        lines = [kernel.GDC_WAIT, kernel.GDC_LAUNCH]
        # The rotary embedding ends a piece of the graph, and attention has much to do before it
        # waits. A product that started as early would crowd onto the first free multiprocessors.
        is_output = not kernel.store_buffer_names.isdisjoint(V.graph.get_output_names())
        code._lines[:0] = lines[::-1] if is_output and not kernel.features.is_reduction() else lines


def _compile_graph(original: Original, backend: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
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


def _get_all_weights(original: Original, loader: Any, model_config: Any, model: Any) -> Any:
    if (hook := getattr(model, "quantdock", None)) is None:
        return original(loader, model_config, model)
    return hook.loader.open(model_config, lambda chosen: original(loader, chosen, model))


_LOADERS = "vllm.model_executor.model_loader"
_SPECULATION = "vllm.v1.worker.gpu.spec_decode"
EVERYWHERE = (
    Patch(
        "vllm.engine.arg_utils:EngineArgs.create_model_config",
        _with_engine_args,
        (features.ROUTING, features.FLOAT16),
        "A model's config knows neither how its files are to be read nor which GPUs are in use.",
    ),
    Patch(
        "vllm.engine.arg_utils:get_model_path",
        gguf.keep_name,
        (features.OFFLINE_GGUF,),
        "Offline, vLLM takes ORG/REPO:QUANT for the name of a repository.",
        ("model",),
    ),
    Patch(
        "vllm.config.model:ModelConfig._verify_quantization",
        _verify_quantization,
        (features.ROUTING,),
        "vLLM asks plugins only about a config's label; the files matter too.",
    ),
    Patch(
        "vllm.engine.arg_utils:EngineArgs.create_speculative_config",
        _configure_draft,
        (features.PACKED_DRAFTS,),
        "A draft's config does not know who serves its target.",
        ("target_model_config",),
    ),
    Patch(
        "vllm.engine.arg_utils:EngineArgs.create_engine_config",
        _create_engine_config,
        (features.ATTENTION,),
        "vLLM's choice of attention never looks at the soft cap.",
    ),
    Patch(
        "vllm.config.model:_get_and_verify_dtype",
        _get_and_verify_dtype,
        (features.FLOAT16,),
        "It alone sees the config with its overrides before the ban on float16 applies.",
        ("model_id", "config", "dtype"),
    ),
    Patch(
        f"{_LOADERS}.utils:record_metadata_for_reloading",
        _prepare_model,
        (features.FLOAT16, features.LARGE_HEADS),
        "Every loader and model backend passes here, with the model built and not yet loaded.",
        ("model",),
    ),
    Patch(
        "vllm.config.model:ModelConfig.maybe_untie_word_embeddings",
        _maybe_untie,
        (features.PACKED,),
        "vLLM unties the head for a stray file that holds one, and not for a packed one.",
    ),
    Patch(
        "transformers:PreTrainedConfig._dict_from_json_file",
        _read_config,
        (features.UNTIDY_CONFIGS,),
        "Transformers fails on a byte-order mark, and vLLM on a null quant_method.",
        ("json_file",),
    ),
    Patch(
        f"{_LOADERS}.base_loader:BaseModelLoader.create_model",
        _create_model,
        (features.PACKED,),
        "A quantization method never sees the model, whose load_weights we stand in front of.",
        ("vllm_config", "model_config"),
    ),
    Patch(
        f"{_LOADERS}.default_loader:DefaultModelLoader.get_all_weights",
        _get_all_weights,
        (features.PACKED,),
        "vLLM reads every weight file in a folder, and a reload must be checked before it starts.",
        ("model_config", "model"),
    ),
    Patch(
        f"{_LOADERS}.runai_streamer_loader:RunaiModelStreamerLoader.get_all_weights",
        _get_all_weights,
        (features.STREAMER,),
        "The same, for object storage.",
        ("model_config", "model"),
    ),
)
TRITON_TILES = Patch(
    "vllm.v1.attention.ops.triton_unified_attention:_get_tile_size",
    _get_tile_size,
    (features.LARGE_HEADS,),
    "Above head size 256, Triton's attention asks for more than Turing's 64 KiB.",
    ("head_size",),
)
INDUCTOR_WAITS = Patch(
    "torch._inductor.codegen.triton:TritonKernel._filter_pdl",
    _wait_first,
    (features.OVERLAP,),
    "Inductor skips the wait where it sees no need, but older kernels may still be running.",
    ("code",),
)
FUSE = Patch(
    "vllm.compilation.backends:VllmBackend.__call__",
    _compile_graph,
    (features.FUSION, features.QUICK_ATTENTION),
    "vLLM keeps Inductor's early hook for itself, and the later ones see an activation in pieces.",
    ("graph",),
)
SHARE_MEMORY = Patch(
    "vllm.v1.worker.gpu_worker:Worker.determine_available_memory",
    _share_memory,
    (features.MEASURED_EXPERT_MEMORY,),
    "Only here is it known what the model leaves, and no graph holds the cache's address yet.",
)
QUICK_STEPS = (
    Patch(
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs",
        steps.prepare_inputs,
        (features.QUICK_STEPS,),
        "vLLM describes the batch to the GPU anew at each step, though it seldom changes.",
    ),
    Patch(
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample",
        steps.sample,
        (features.QUICK_STEPS,),
        "vLLM gathers the tokens that need logits even when all of them do.",
    ),
    Patch(
        f"{_SPECULATION}.rejection_sampler:RejectionSampler.__call__",
        verification.verify,
        (features.REPLAYED_VERIFICATION,),
        "vLLM launches each of its kernels from Python.",
        ("logits", "input_batch"),
    ),
)
DRAFTS = (
    Patch(
        f"{_SPECULATION}.speculator:DraftModelSpeculator.load_model",
        _load_draft,
        (features.DRAFT_HEADS,),
        "Only here is it settled whose head a draft multiplies by.",
    ),
    Patch(
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner.on_target_weights_replaced",
        _replace_weights,
        (features.DRAFT_HEADS,),
        "The copy of a head must follow it.",
    ),
    Patch(
        f"{_SPECULATION}.eagle.utils:_should_share",
        draft_heads.should_share,
        (features.PACKED_DRAFTS,),
        "vLLM takes any two packed heads for the same one.",
    ),
)
GPTQMODEL = Patch(
    "gptqmodel.models.base:BaseQModel.generate",
    gptqmodel.generate,
    (features.OLDER_CALLS,),
    "GPTQModel refuses the call that its own examples for vLLM once made.",
)
PATCHES = (*EVERYWHERE, TRITON_TILES, INDUCTOR_WAITS, FUSE, SHARE_MEMORY, *QUICK_STEPS, *DRAFTS)
