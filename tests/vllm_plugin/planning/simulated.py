"""What runs in the process with the faked GPU."""

import contextlib
import functools
import logging
import os
import sys
from types import SimpleNamespace
from unittest import mock

from quantdock import __version__
from tests.vllm_plugin.planning import fake_gpu


class Configured(BaseException):
    """Stops an engine once its configuration is complete."""


@contextlib.contextmanager
def _machine(cards, env):
    """Gives the list that the plan's log lines end up in."""
    import vllm.logger
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    fake_gpu.plug_in(*cards)
    vllm.logger._print_info_once.cache_clear()
    vllm.logger._print_warning_once.cache_clear()
    lines = []

    def note(record):  # a filter, because vLLM removes handlers when it sets up logging
        if record.getMessage() != f"quantdock {__version__}":
            lines.append(record.getMessage())
        return True

    logging.getLogger("vllm.quantdock").addFilter(note)
    try:
        with mock.patch.dict(os.environ, env):
            yield lines
    finally:
        logging.getLogger("vllm.quantdock").removeFilter(note)


def _summary(config, lines):
    attention = config.attention_config
    return SimpleNamespace(
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        attention=attention.backend and attention.backend.name,
        use_trtllm=attention.use_trtllm_attention,
        quantizes_queries=not attention.disable_flashinfer_q_quantization,
        max_model_len=config.model_config.max_model_len,
        tensor_parallel_size=config.parallel_config.tensor_parallel_size,
        log=lines,
    )


def serve(arguments, cards, env):
    from vllm.engine.arg_utils import AsyncEngineArgs

    with _machine(cards, env) as lines:
        parsed = _serve_parser().parse_args(["serve", *map(str, arguments)])
        parsed.model = parsed.model_tag or parsed.model
        try:
            return _summary(AsyncEngineArgs.from_cli_args(parsed).create_engine_config(), lines)
        except ValueError as error:
            return SimpleNamespace(error=f"{type(error).__name__}: {error}")


@functools.cache
def _serve_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def from_quantized(folder, cards, env):
    """GPTQModel as it comes, without quantdock's import."""
    from gptqmodel import BACKEND, GPTQModel
    from vllm.v1.engine.llm_engine import LLMEngine

    def stop(engine, vllm_config, **options):
        raise Configured(vllm_config)

    with _machine(cards, env) as lines, mock.patch.object(LLMEngine, "__init__", stop):
        try:
            GPTQModel.from_quantized(str(folder), backend=BACKEND.VLLM)
        except Configured as done:
            return _summary(done.args[0], lines)


def after_plugins_load():
    import torch
    from vllm.engine.arg_utils import EngineArgs

    import vllm_plugin

    with _machine([(9, 0)], {}):
        before = EngineArgs.create_engine_config
        vllm_plugin.register()
    return SimpleNamespace(
        wrapped_again=EngineArgs.create_engine_config is not before,
        cuda_started=torch.cuda.is_initialized() or "flashinfer" in sys.modules,
    )


def vllm_accepts(questions):
    """vLLM's own answer to each (backend, capability, head size, dtype, KV cache dtype)."""
    import torch
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    answers = []
    for name, card, head_size, dtype, cache_dtype in questions:
        fake_gpu.plug_in(card)
        layer = AttentionSelectorConfig(
            head_size, getattr(torch, dtype), cache_dtype, None, has_sliding_window=True
        )
        validate = AttentionBackendEnum[name].get_class().validate_configuration
        answers.append(not validate(device_capability=DeviceCapability(*card), **layer._asdict()))
    return answers


def vllm_tables():
    from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return set(_FLOAT16_NOT_SUPPORTED_MODELS), set(AttentionBackendEnum.__members__)


def attention_shared_bytes(head_size, queries, window, cap, image_prefix):
    """The most that a kernel asks for, when one call of Triton attention is compiled for sm_75."""
    import torch
    from triton.runtime.jit import JITFunction
    from vllm.v1.attention.ops import triton_unified_attention as attention

    from vllm_plugin import patches

    fake_gpu.plug_in((7, 5))
    patches.install(patches.small_tiles)
    compiled, run = [], JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled.append(run(kernel, *args, warmup=True, **kwargs))

    dtype, heads, segments = torch.float16, 16, 16
    query = torch.zeros(queries, heads, head_size, dtype=dtype)
    keys, values = torch.zeros(8, 16, heads // 2, 2 * head_size, dtype=dtype).chunk(2, -1)
    with mock.patch.object(JITFunction, "run", compile_only):
        attention.unified_attention(
            query,
            keys,
            values,
            query,
            cu_seqlens_q=torch.tensor([0, queries], dtype=torch.int32),
            max_seqlen_q=queries,
            seqused_k=torch.tensor([64], dtype=torch.int32),
            max_seqlen_k=64,
            softmax_scale=head_size**-0.5,
            causal=True,
            window_size=(window - 1, 0) if window else (-1, -1),
            block_table=torch.zeros(1, 16, dtype=torch.int32),
            softcap=cap,
            q_descale=None,
            k_descale=None,
            v_descale=None,
            seq_threshold_3D=16,
            num_par_softmax_segments=segments,
            softmax_segm_output=torch.zeros(16, heads, segments, head_size),
            softmax_segm_max=torch.zeros(16, heads, segments),
            softmax_segm_expsum=torch.zeros(16, heads, segments),
            mm_prefix_range=torch.zeros(1, 1, 2, dtype=torch.int32) if image_prefix else None,
        )
    assert all("sm_75" in kernel.asm["ptx"] for kernel in compiled)
    return max(kernel.metadata.shared for kernel in compiled)


def stock_kernels(card, schemes):
    """vLLM's own kernel for each (bits, group size, symmetric) of compressed-tensors, or None."""
    import torch
    from vllm.model_executor.kernels.linear import MPLinearLayerConfig, choose_mp_linear_kernel
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
        CompressedTensorsWNA16,
    )

    def kernel(bits, size, symmetric):
        scheme = CompressedTensorsWNA16("channel" if size < 0 else "group", bits, size, symmetric)
        shape = 640, 576
        layer = MPLinearLayerConfig(
            shape, shape, scheme.quant_type, torch.half, size, not symmetric
        )
        with contextlib.suppress(ValueError):
            return choose_mp_linear_kernel(layer).__name__

    with _machine([card], {}):
        return {scheme: kernel(*scheme) for scheme in schemes}
