"""What the quantizers need to know about each family's decoder block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "opt", "mixtral")
ATTENTION = "self_attn"
_MIXTURE = "block_sparse_moe"


@dataclass(frozen=True)
class Stage:
    """Linear layers that read the same input. Names are relative to the block."""

    name: str  # qkv, out, fc1 or fc2, as upstream OmniQuant calls them
    layers: tuple[str, ...]
    producer: str | None  # the norm or layer that can absorb a scale on that input
    writes: bool = False  # its output is as wide as the hidden state
    residual: str | None = None  # its output is added, as it is, to this module's input
    routed: bool = False  # experts: each sees only some tokens
    router: str | None = None  # stays dense, but reads the same input
    repeats: int = 1  # query heads for each value head of the producer

    @property
    def readers(self) -> tuple[str, ...]:
        return (self.router, *self.layers) if self.router else self.layers


@dataclass(frozen=True)
class Architecture:
    blocks: str  # where the model keeps its list of blocks
    stages: tuple[Stage, ...]  # in the order in which they run
    head_dim: int
    norm_offset: float  # Gemma's norms multiply by 1 + weight
    rotary: bool
    normed_keys: bool  # a norm after q and k would undo a scale on their rows

    @property
    def layers(self) -> list[str]:
        return [layer for stage in self.stages for layer in stage.layers]


def architecture_of(config: Any) -> Architecture:
    family = config.model_type
    heads = config.num_attention_heads
    gemma = family.startswith("gemma")
    return Architecture(
        blocks="model.decoder.layers" if family == "opt" else "model.layers",
        stages=_opt_stages(config) if family == "opt" else _llama_stages(config, gemma),
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        norm_offset=float(gemma),
        rotary=family != "opt",
        normed_keys=family in ("qwen3", "gemma3_text"),
    )


_QKV = tuple(f"{ATTENTION}.{part}_proj" for part in "qkv")


def _llama_stages(config: Any, gemma: bool) -> tuple[Stage, ...]:
    first = "input_layernorm"
    second = "pre_feedforward_layernorm" if gemma else "post_attention_layernorm"
    # Gemma normalises a layer's output before it adds it to the residual stream.
    residuals = (None, None) if gemma else (first, second)
    repeats = config.num_attention_heads // config.num_key_value_heads
    attention = (
        Stage("qkv", _QKV, first),
        Stage("out", (f"{ATTENTION}.o_proj",), _QKV[2], True, residuals[0], repeats=repeats),
    )
    if config.model_type != "mixtral":
        return (
            *attention,
            Stage("fc1", ("mlp.gate_proj", "mlp.up_proj"), second),
            Stage("fc2", ("mlp.down_proj",), "mlp.up_proj", True, residuals[1]),
        )
    experts = [f"{_MIXTURE}.experts.{i}" for i in range(config.num_local_experts)]
    inputs = tuple(f"{expert}.{part}" for expert in experts for part in ("w1", "w3"))
    return (
        *attention,
        Stage("fc1", inputs, second, routed=True, router=f"{_MIXTURE}.gate"),
        *(Stage("fc2", (f"{expert}.w2",), f"{expert}.w3", routed=True) for expert in experts),
    )


def _opt_stages(config: Any) -> tuple[Stage, ...]:
    # OPT-350M normalises after the sum, so its norms also feed the residual stream.
    before = config.do_layer_norm_before
    first, second = ("self_attn_layer_norm", "final_layer_norm") if before else (None, None)
    affine = config.layer_norm_elementwise_affine
    return (
        Stage("qkv", _QKV, first if affine else None),
        Stage("out", (f"{ATTENTION}.out_proj",), _QKV[2], True, first),
        Stage("fc1", ("fc1",), second if affine else None),
        Stage(
            "fc2", ("fc2",), "fc1" if config.activation_function == "relu" else None, True, second
        ),
    )


class _Mixture(nn.Module):
    """Mixtral's experts as its checkpoints name them: one linear layer for each matrix."""

    def __init__(self, config: Any, activation: nn.Module):
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        shapes = {"w1": (hidden, inner), "w3": (hidden, inner), "w2": (inner, hidden)}
        self.chosen, self.activation = config.num_experts_per_tok, activation
        self.gate = nn.Linear(hidden, config.num_local_experts, bias=False)
        self.experts: Any = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
            for _ in range(config.num_local_experts)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        logits, choices = self.gate(tokens).topk(self.chosen)
        shares, result = logits.softmax(-1), torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, rank = torch.where(choices == index)
            x = tokens[rows]
            y = expert.w2(self.activation(expert.w1(x)) * expert.w3(x))
            result.index_add_(0, rows, y * shares[rows, rank, None])
        return result.view_as(hidden)


def split_experts(model: Any) -> None:
    """Transformers 5 stacks the experts into two parameters, which cannot be fitted one by one."""
    if model.config.model_type != "mixtral":
        return
    for block in model.model.layers:
        if not hasattr(block, _MIXTURE):
            mixture = _Mixture(model.config, block.mlp.experts.act_fn)
            del block.mlp
            block.add_module(_MIXTURE, mixture)
            vars(block)["mlp"] = mixture  # what the block calls, kept out of its parameter names
