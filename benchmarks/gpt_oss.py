"""A quarter of gpt-oss-20b with random weights, in the layout in which OpenAI publishes it."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

# The vocabulary is cut as the layers are, so that the head keeps its share of a step.
CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 6,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "vocab_size": 50304,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "mxfp4"},
}


def write(folder: Path, config: dict) -> None:
    """The blocks add little to the embedding, so each user's tokens go to experts of their own."""
    generator = torch.Generator().manual_seed(0)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads, experts = config["num_attention_heads"], config["num_local_experts"]
    queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]

    def normal(*shape: int, size: float = 0.004) -> Tensor:
        return (torch.randn(shape, generator=generator) * size).bfloat16()

    ones = torch.ones(hidden, dtype=torch.bfloat16)
    block = {f"{name}_layernorm.weight": ones.clone() for name in ("input", "post_attention")}
    block |= {"self_attn.sinks": normal(heads), "mlp.router.bias": normal(experts)}
    shapes = (queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)
    for name, shape in zip("qkvo", shapes, strict=True):
        block[f"self_attn.{name}_proj.weight"] = normal(*shape)
        block[f"self_attn.{name}_proj.bias"] = normal(shape[0])
    for name, outputs, inputs in ("gate_up", 2 * inner, hidden), ("down", hidden, inner):
        stack, shape = f"mlp.experts.{name}_proj", (experts, outputs, inputs // 32)
        words = torch.randint(-(1 << 63), (1 << 63) - 1, (*shape, 2), generator=generator)
        block[f"{stack}_blocks"] = words.view(torch.uint8)
        block[f"{stack}_scales"] = torch.randint(117, 119, shape, generator=generator).byte()
        block[f"{stack}_bias"] = normal(experts, outputs)
    folder.mkdir(exist_ok=True)
    for i in range(config["num_hidden_layers"]):
        block["mlp.router.weight"] = normal(experts, hidden, size=0.02)
        named = {f"model.layers.{i}.{name}": tensor for name, tensor in block.items()}
        save_file(named, folder / f"block-{i}.safetensors")
    ends = {"model.embed_tokens.weight": 1.0, "lm_head.weight": 0.02}
    ends = {name: normal(config["vocab_size"], hidden, size=size) for name, size in ends.items()}
    save_file(ends | {"model.norm.weight": ones}, folder / "ends.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
