"""Runs the decoder layers that we know as one native call each. Any other layer stays as it is.

A layer qualifies if its parts are the plain ones, and a trial agrees with its own ``forward``.
Only classes that were read against ``decoder.c`` are tried: no trial would meet a rare clamp.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention.attention import Attention, get_attention_context
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadata

from quantdock.kernels import kernel_named
from quantdock.kernels.cpu import CpuKernel
from quantdock.kernels.cpu.decoder import MAX_PARTS, Decoder, Norm, Norms, Part, Projection, Tokens
from quantdock.kernels.cpu.fields import Fields
from quantdock.layers.linear import QuantLinear
from vllm_plugin import features
from vllm_plugin.cpu.attention import NativeAttention, NativeAttentionBackend, batch_of

_TRANSFORMERS_LAYERS = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}DecoderLayer"
    for family in ("Llama", "Qwen2")
}
_VLLM_LAYERS = {
    f"vllm.model_executor.models.{family.lower()}.{family}DecoderLayer"
    for family in ("Llama", "Qwen2", "Mistral", "Qwen3", "Gemma2", "Gemma3")
}
_TRIAL_TOKENS, _TRIAL_BLOCK = 4, 16
# Of the output's norm. The two round activations at different points.
_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.05, torch.bfloat16: 0.1}


class _Unusual(Exception):
    """A part of the layer is not what the native call computes."""


def _require(condition: object) -> None:
    if not condition:
        raise _Unusual


def fuse_layers(model: nn.Module, dtype: torch.dtype) -> int:
    """Replace ``forward`` on each layer that qualifies, and count them."""
    fused: list[nn.Module] = []
    differing: list[str] = []
    for layer in model.modules():
        name = f"{type(layer).__module__}.{type(layer).__name__}"
        if name not in _TRANSFORMERS_LAYERS and name not in _VLLM_LAYERS:
            continue
        vars(layer).pop("forward", None)  # it holds copies of earlier weights
        with features.failing_safe(features.CPU_FUSED_LAYERS), contextlib.suppress(_Unusual):
            forward = _vllm_forward(layer) if name in _VLLM_LAYERS else _hf_forward(layer)
            if _passes_trial(layer, forward, name in _VLLM_LAYERS, dtype):
                layer.forward = forward
                fused.append(layer)
            else:
                differing.append(name)
    # A few differ by rounding alone, where attention's scores are too large for 16 bits.
    if 4 * len(differing) > len(fused):
        features.lose(features.CPU_FUSED_LAYERS, f"computes something else in {differing[0]}")
    if not features.has(features.CPU_FUSED_LAYERS):
        while fused:
            del fused.pop().forward
    return len(fused)


@torch.no_grad()
def _passes_trial(
    layer: Any, forward: Callable[..., Any], is_vllms: bool, dtype: torch.dtype
) -> bool:
    """On a few tokens, at positions from the whole range, with a cache of their own."""
    attention, count = layer.self_attn.attn, _TRIAL_TOKENS
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x, residual = (draw(2, count, layer.input_layernorm.weight.numel()) / 4).to(dtype)
    length = len(layer.self_attn.rotary_emb.cos_sin_cache) if is_vllms else count
    positions = torch.arange(count) * (length - 1) // (count - 1)
    angles = draw(1, count, attention.head_size // 2).repeat(1, 1, 2)
    rotary = angles.cos().to(dtype), angles.sin().to(dtype)

    def output(function: Callable[..., Any]) -> Tensor:
        if is_vllms:
            return torch.stack(function(positions, x.clone(), residual.clone())).float()
        return function(x[None].clone(), position_embeddings=rotary).float()

    with _as_one_prompt(attention, count, dtype):
        theirs, ours = output(layer.forward), output(forward)
    return not (ours - theirs).norm() > _TOLERANCES[dtype] * theirs.norm()  # NaN blames the weights


@contextlib.contextmanager
def _as_one_prompt(attention: Any, count: int, dtype: torch.dtype) -> Iterator[None]:
    """On a plain cache: a low-bit one has no maps yet, and its kernel is the same either way."""
    name, slots, own = attention.layer_name, torch.arange(count), attention.impl
    kept = own, attention.attn_backend, attention.kv_cache
    plain = object.__new__(NativeAttention)  # vLLM's constructor works only while a model is built
    plain.attn_type, plain.native_scoring = own.attn_type, own.native_scoring  # type: ignore[method-assign]
    metadata = CPUAttentionMetadata(
        num_actual_tokens=count,
        max_query_len=count,
        query_start_loc=torch.tensor([0, count]),
        max_seq_len=count,
        seq_lens=torch.tensor([count]),
        block_table=torch.tensor([[0]]),
        slot_mapping=slots,
        scheduler_metadata=None,
    )
    page = attention.num_kv_heads, _TRIAL_BLOCK, 2 * attention.head_size
    context = ForwardContext({name: attention}, {name: metadata}, {name: slots})
    attention.impl, attention.attn_backend = plain, NativeAttentionBackend
    attention.kv_cache = torch.zeros(1, *page, dtype=dtype)
    try:
        with override_forward_context(context):
            yield
    finally:
        attention.impl, attention.attn_backend, attention.kv_cache = kept


def _hf_forward(layer: Any) -> Callable[..., Tensor]:
    decoder, name = _describe(layer)

    def forward(hidden_states: Tensor, **options: Any) -> Tensor:
        if (step := _step(name, _halve, *options["position_embeddings"])) is None:
            return type(layer).forward(layer, hidden_states, **options)
        result = torch.empty_like(hidden_states)
        decoder.step(*step, (hidden_states, None), (result, None))
        return result

    return forward


def _vllm_forward(layer: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    decoder, name = _describe(layer)
    rope = layer.self_attn.rotary_emb
    _require(type(rope).forward_native is RotaryEmbedding.forward_native and rope.is_neox_style)
    _require(not getattr(layer.self_attn, "do_llama_4_scaling", False))
    _require(getattr(layer, "ada_rms_norm_t_cond", None) is None)

    def forward(
        positions: Tensor, hidden_states: Tensor, residual: Tensor | None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if (step := _step(name, _look_up, rope.cos_sin_cache, positions)) is None:
            return type(layer).forward(layer, positions, hidden_states, residual, **options)
        stream, pending = torch.empty_like(hidden_states), torch.empty_like(hidden_states)
        decoder.step(*step, (hidden_states, residual), (stream, pending))
        return pending, stream

    return forward


def _step(
    name: str, rotary: Callable[..., Sequence[Tensor]], *sources: Tensor
) -> tuple[Fields, Tokens] | None:
    """The layer's pages and tokens. None in a warm-up, and while a low-bit cache is calibrated."""
    metadata, attention, cache, slots = get_attention_context(name)
    if metadata is None or slots is None or getattr(attention.impl, "observer", None):
        return None
    # Once a step for the layers that share their metadata and their rotary table.
    made = vars(metadata).setdefault("native_tokens", {})
    batch = batch_of(metadata, attention)
    if (key := (id(batch), id(slots), *map(id, sources))) not in made:
        # Holding the sources keeps their ids from being reused.
        made[key] = Tokens(slots, batch, *rotary(*sources)), sources
    return attention.impl.native_pages(cache), made[key][0]


def _halve(*tables: Tensor) -> Sequence[Tensor]:
    """Transformers repeats each angle for the second half of a head."""
    return [table[..., : table.shape[-1] // 2] for table in tables]


def _look_up(table: Tensor, positions: Tensor) -> Sequence[Tensor]:
    return table.index_select(0, positions).chunk(2, 1)


def _describe(layer: Any) -> tuple[Decoder, str]:
    """The native layer, and the name under which vLLM keeps its cache."""
    inner = [module for module in layer.modules() if module is not layer]
    _require(not any(module._forward_hooks or module._forward_pre_hooks for module in inner))
    block, mlp = layer.self_attn, layer.mlp
    attention = block.attn
    _require(type(attention) is Attention and hasattr(attention.impl, "native_pages"))
    _require(attention.attn_type == AttentionType.DECODER)
    _require(attention.kv_sharing_target_layer_name is None)
    _require(attention.impl.alibi_slopes is None and attention.impl.sinks is None)

    activation = getattr(mlp.act_fn, "act", mlp.act_fn)  # the Transformers backend wraps it
    gelu = type(activation) is GeluAndMul and activation.approximate == "tanh"
    _require(gelu or type(activation) is SiluAndMul)
    head_norms = [_norm(getattr(block, name, None)) for name in ("q_norm", "k_norm")]
    _require(getattr(block, "qk_norm", True) or head_norms[0].gains is None)
    middle = _norm(layer.post_attention_layernorm)
    later = Norm(), middle, Norm()
    if hasattr(layer, "pre_feedforward_layernorm"):
        later = (
            middle,
            _norm(layer.pre_feedforward_layernorm),
            _norm(layer.post_feedforward_layernorm),
        )
    decoder = Decoder(
        _projection(block.qkv_proj),
        _projection(block.o_proj),
        _projection(mlp.gate_up_proj),
        _projection(mlp.down_proj),
        Norms(_norm(layer.input_layernorm), head_norms[0], head_norms[1], *later),
        attention.impl.native_scoring(),
        gelu,
    )
    return decoder, attention.layer_name


def _norm(module: Any) -> Norm:
    if module is None:
        return Norm()
    if isinstance(module, GemmaRMSNorm):
        return Norm(module.weight.data.float() + 1, module.variance_epsilon)
    _require(isinstance(module, RMSNorm) and module.variance_size_override is None)
    return Norm(module.weight.data.float(), module.variance_epsilon)


def _projection(linear: Any) -> Projection:
    _require(isinstance(linear, LinearBase) and not linear.skip_bias_add)
    _require(isinstance(getattr(linear, "packed", None), QuantLinear))
    parts: list[Part] = []
    start = 0
    for part in linear.packed.parts:
        kernel, stop = kernel_named(part.kernel), start + part.layout.out_features
        if not isinstance(kernel, CpuKernel) or len(parts) == MAX_PARTS:
            raise _Unusual
        bias = None if linear.bias is None else linear.bias.data[start:stop]
        parts.append(Part(kernel, part.packed[0], bias))
        start = stop
    return parts
