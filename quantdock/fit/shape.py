"""The sizes of a decoder, from the keys that Transformers' configs share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from quantdock.errors import QuantdockError

_MOST_BLOCKS = 4096
# Each changes what the cache holds, and hardly the number of weights.
_UNKNOWN_CACHES = (
    "index_topk",
    "num_kv_shared_layers",
    "global_head_dim",
    "cross_attention_layers",
    "is_encoder_decoder",
)


class Unstated(QuantdockError):
    """A key that Transformers may have a default for."""


class Matrix(NamedTuple):
    """As an engine fuses it, under the name of its first part."""

    name: str
    outputs: int
    inputs: int
    is_split: bool = True  # between ranks

    @property
    def size(self) -> int:
        return self.outputs * self.inputs


class Block(NamedTuple):
    matrices: tuple[Matrix, ...]  # that can be packed
    small: int = 0  # weights that stay dense: routers, gates, convolutions
    window: int = 0  # tokens that its attention looks back; 0 for all
    state_bytes: int = 0  # for each request, if it is recurrent and caches no tokens
    expert: tuple[Matrix, ...] = ()  # each of its routed ones


@dataclass(frozen=True)
class Shape:
    blocks: tuple[Block, ...]
    hidden: int
    vocabulary: int
    is_tied: bool
    heads: int
    kv_heads: int
    head_size: int
    latent: int  # the values cached for a token, if all heads share them (MLA)
    experts: int
    experts_per_token: int
    longest_context: int

    @cached_property
    def layer_weights(self) -> int:
        return sum(matrix.size for block in self.blocks for matrix in block.matrices)

    @cached_property
    def expert_weights(self) -> int:
        return self.experts * sum(matrix.size for block in self.blocks for matrix in block.expert)

    @cached_property
    def small_weights(self) -> int:
        return sum(block.small for block in self.blocks)

    @cached_property
    def is_recurrent(self) -> bool:
        """In some of its blocks."""
        return any(block.state_bytes for block in self.blocks)

    @property
    def table_weights(self) -> int:
        """Of the head, or of the embedding."""
        return self.vocabulary * self.hidden

    @property
    def weights(self) -> int:
        tables = self.table_weights * (1 if self.is_tied else 2)
        return self.layer_weights + self.expert_weights + self.small_weights + tables

    def splits(self, ranks: int) -> bool:
        """By tensor parallelism, which may repeat a KV head on several ranks."""
        matrices = {m for block in self.blocks for m in (*block.matrices, *block.expert)}
        sides = [side for m in matrices if m.is_split for side in (m.outputs, m.inputs)]
        shares_heads = not (self.kv_heads % ranks and ranks % self.kv_heads)
        return shares_heads and math.gcd(self.heads, *sides) % ranks == 0


class _Keys:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.get = config.get

    def __call__(self, *names: str, default: int | None = None) -> int:
        """The first of these counts that is stated."""
        for name in names:
            if (value := self.get(name)) is None or (value == 0 and default is not None):
                continue
            if type(value) is not int or not 0 < value < 1 << 40:
                raise QuantdockError(f"{name} is {value!r:.40}, not a whole number above 0")
            return value
        if default is None:
            raise Unstated(f"it does not state {names[0]}")
        return default

    def listed(self, name: str) -> list[Any]:
        if not isinstance(values := self.get(name) or [], list):
            raise QuantdockError(f"{name} is {values!r:.40}, not a list")
        return values


def shape_of(config: Mapping[str, Any], has_gates: bool = True) -> Shape:
    """``config`` is the text model's. ``has_gates`` is of its MLPs."""
    keys = _Keys(config)
    if unknown := next(filter(config.get, _UNKNOWN_CACHES), None):
        raise QuantdockError(f"the cache of a model with {unknown} is not known")
    hidden, heads = keys("hidden_size"), keys("num_attention_heads")
    kv_heads = keys("num_key_value_heads", default=1 if config.get("multi_query") else heads)
    head_size = keys("head_dim", default=hidden // heads)
    latent = keys("kv_lora_rank", default=0)
    experts = keys("num_experts", "num_local_experts", "n_routed_experts", default=0)
    blocks = []
    for index, kind in enumerate(_kinds(keys)):
        if kind in ("linear_attention", "mamba"):
            mixer = _mamba(keys) if config.get("mamba_d_state") else _delta_rule(keys)
        elif kind in ("full_attention", "attention", "sliding_attention"):
            mixer = _latent(keys) if latent else _attention(keys, kv_heads, head_size)
            window = keys("sliding_window") if kind == "sliding_attention" else 0
            mixer = mixer._replace(window=window)
        else:
            raise QuantdockError(f"a layer of type {kind!r:.40} is not known")
        blocks.append(_with_mlp(mixer, keys, experts if _is_routed(keys, index) else 0, has_gates))
    return Shape(
        tuple(blocks),
        hidden,
        keys("vocab_size"),
        bool(config.get("tie_word_embeddings")),
        heads,
        kv_heads,
        head_size,
        latent and latent + keys("qk_rope_head_dim"),
        experts,
        experts and min(experts, keys("num_experts_per_tok", "moe_k")),
        _longest_context(keys),
    )


def _kinds(keys: _Keys) -> list[Any]:
    if (count := keys("num_hidden_layers")) > _MOST_BLOCKS:
        raise QuantdockError(f"num_hidden_layers is {count:,}, over the limit of {_MOST_BLOCKS:,}")
    if kinds := keys.listed("layer_types"):
        if len(kinds) != count:
            raise QuantdockError(f"layer_types has {len(kinds)} entries for {count} layers")
        return kinds
    if period := keys("full_attention_interval", default=0):
        other = "linear_attention"
    elif keys.get("use_sliding_window") and keys.get("max_window_layers"):
        raise Unstated("it does not state layer_types")
    elif keys.get("sliding_window") and keys.get("use_sliding_window", True):
        other, period = "sliding_attention", keys("sliding_window_pattern", default=count + 1)
    else:
        return ["full_attention"] * count
    return [other if number % period else "full_attention" for number in range(1, count + 1)]


def _attention(keys: _Keys, kv_heads: int, head_size: int) -> Block:
    hidden, queries = keys("hidden_size"), keys("num_attention_heads") * head_size
    outputs = queries * (2 if keys.get("attn_output_gate") else 1) + 2 * kv_heads * head_size
    first = Matrix("self_attn.q_proj", outputs, hidden)
    return Block((first, Matrix("self_attn.o_proj", hidden, queries)))


def _latent(keys: _Keys) -> Block:
    hidden, heads, rank = keys("hidden_size"), keys("num_attention_heads"), keys("kv_lora_rank")
    plain, rotated, values = keys("qk_nope_head_dim"), keys("qk_rope_head_dim"), keys("v_head_dim")
    query_rank = keys("q_lora_rank", default=0)
    queries = "self_attn.q_b_proj" if query_rank else "self_attn.q_proj"
    matrices = (
        Matrix("self_attn.kv_a_proj_with_mqa", query_rank + rank + rotated, hidden, False),
        Matrix(queries, heads * (plain + rotated), query_rank or hidden),
        Matrix("self_attn.kv_b_proj", heads * (plain + values), rank),
        Matrix("self_attn.o_proj", hidden, heads * values),
    )
    return Block(matrices)


def _delta_rule(keys: _Keys) -> Block:
    hidden, heads = keys("hidden_size"), keys("linear_num_value_heads")
    key_size, values = keys("linear_key_head_dim"), heads * keys("linear_value_head_dim")
    mixed = 2 * keys("linear_num_key_heads") * key_size + values
    taps = keys("linear_conv_kernel_dim")
    matrices = (
        Matrix("linear_attn.in_proj_qkvz", mixed + values, hidden),
        Matrix("linear_attn.out_proj", hidden, values),
    )
    width = 4 if keys.get("mamba_ssm_dtype") == "float32" else 2
    state = width * key_size * values + 2 * mixed * (taps - 1)
    return Block(matrices, 2 * heads * hidden + mixed * taps, state_bytes=state)


def _mamba(keys: _Keys) -> Block:
    hidden, size, taps = keys("hidden_size"), keys("mamba_d_state"), keys("mamba_d_conv")
    inner = keys("mamba_expand") * hidden
    mixed = inner + 2 * keys("mamba_n_groups") * size
    matrices = (
        Matrix("mamba.in_proj", mixed + inner + keys("mamba_n_heads"), hidden),
        Matrix("mamba.out_proj", hidden, inner),
    )
    return Block(matrices, mixed * taps, state_bytes=2 * (inner * size + mixed * (taps - 1)))


def _is_routed(keys: _Keys, index: int) -> bool:
    if kinds := keys.listed("mlp_layer_types"):
        return kinds[index : index + 1] != ["dense"]
    return (
        index >= keys("first_k_dense_replace", default=0)
        and (index + 1) % keys("decoder_sparse_step", default=1) == 0
        and index not in keys.listed("mlp_only_layers")
    )


def _with_mlp(mixer: Block, keys: _Keys, experts: int, has_gates: bool) -> Block:
    hidden = keys("hidden_size")

    def mlp(name: str, inner: int) -> tuple[Matrix, ...]:
        first = Matrix(f"{name}.gate_proj", 2 * inner if has_gates else inner, hidden)
        return (first, Matrix(f"{name}.down_proj", hidden, inner)) if inner else ()

    shared = keys("shared_expert_intermediate_size", "shared_intermediate_size", default=0)
    if not experts:
        usual = None if has_gates else 4 * hidden
        inner = keys("intermediate_size", "ffn_dim", "n_inner", default=usual)
        return mixer._replace(matrices=mixer.matrices + mlp("mlp", inner))
    inner = keys("moe_intermediate_size", "intermediate_size")
    shared = shared or inner * keys("n_shared_experts", "num_shared_experts", default=0)
    return mixer._replace(
        matrices=mixer.matrices + mlp("mlp.shared_expert", shared),
        small=mixer.small + experts * hidden,
        expert=mlp("mlp.experts.0", inner),
    )


def _longest_context(keys: _Keys) -> int:
    """YaRN lengthens it, whether or not the config has been told."""
    stated = keys("max_position_embeddings")
    rope = keys.get("rope_scaling") or keys.get("rope_parameters")
    if not isinstance(rope, dict) or "yarn" not in (rope.get("rope_type"), rope.get("type")):
        return stated
    factor, original = (
        rope.get("factor"),
        _Keys(rope)("original_max_position_embeddings", default=stated),
    )
    return (
        int(original * factor) if isinstance(factor, int | float) and 1 <= factor < 1e6 else stated
    )
