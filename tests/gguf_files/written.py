"""Small files of random blocks from the ``gguf`` package's writer, which need no llama.cpp.

Their dense twins are built as the converter's source describes, without our reader.
"""

import gguf
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM

from tests.gguf_blocks import random_bytes

HIDDEN, INNER, HEADS, KV_HEADS, EXPERTS = 256, 512, 4, 2, 4
TOKENS = ["<pad>", "<s>", "<|im_end|>", *sorted(ByteLevel.alphabet()), "ab"]
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}<|im_end|>{% endfor %}"
# Every type that the fast kernels take, mixed within fused layers as Q4_K_M mixes them.
MIX = {
    "token_embd": "Q6_K",
    "attn_q": ("Q4_K", "Q5_0"),
    "attn_k": ("Q4_K", "IQ4_NL"),
    "attn_v": ("Q6_K", "Q5_1"),
    "attn_output": ("Q5_K", "Q8_0"),
    "ffn_gate": ("Q3_K", "Q4_0"),
    "ffn_up": ("Q2_K", "Q4_1"),
    "ffn_down": ("IQ4_XS", "MXFP4"),
    "ffn_gate_exps": "Q4_K",
    "ffn_up_exps": "Q4_K",
    "ffn_down_exps": ("Q6_K", "Q5_K"),
}


def write(path, metadata=None, tensors=None, kinds=None, *, experts=False, **splitting):
    """A tied Llama, or a Mixtral. Gives its twin. A key or tensor given as None is left out."""
    twin, stored = _twin(experts), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for seed, (name, parameter) in enumerate(_parameters(twin)):
        name = names.get_name(name, [".weight"])
        kind = (MIX | (kinds or {})).get(name.split(".")[-2], "F32")
        kind = kind if isinstance(kind, str) else kind[name.startswith("blk.1")]
        stored[name] = _random(kind, parameter.shape, seed)
        dense = torch.tensor(gguf.dequantize(*stored[name]))
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # stored in pairs
            dense = dense.view(-1, HIDDEN // HEADS // 2, 2, HIDDEN).transpose(1, 2)
        parameter.copy_(dense.reshape(parameter.shape))
    metadata = _metadata(experts) | (metadata or {})
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **splitting)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return twin


def _random(kind, shape, seed):
    rng, dtype = np.random.default_rng(seed), gguf.GGMLQuantizationType[kind]
    if kind not in ("F32", "F16"):
        return random_bytes(kind, shape[:-1].numel(), shape[-1], seed).reshape(
            *shape[:-1], -1
        ), dtype
    values = rng.normal(len(shape) == 1, shape[-1] ** -0.5, tuple(shape))
    return values.astype(f"float{kind[1:]}"), dtype


def _twin(experts):
    config = AutoConfig.for_model(
        "mixtral" if experts else "llama",
        vocab_size=len(TOKENS),
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        rope_parameters={"rope_type": "default", "rope_theta": 5e4},
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        **{"num_local_experts": EXPERTS} if experts else {},
    )
    return AutoModelForCausalLM.from_config(config).float().eval().requires_grad_(False)


def _parameters(twin):
    for name, parameter in twin.named_parameters():
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), parameter.chunk(2, 1), strict=True):
                yield f"{name.replace('gate_up', part)}.weight", half
        else:
            yield name + ".weight" * name.endswith("down_proj"), parameter


def _metadata(experts):
    return {
        "general.architecture": "llama",
        "llama.block_count": 2,
        "llama.context_length": 256,
        "llama.embedding_length": HIDDEN,
        "llama.feed_forward_length": INNER,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 5e4,
        "llama.expert_count": EXPERTS * experts,
        "llama.expert_used_count": 2 * experts,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(TOKENS) - 3),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": TEMPLATE,
    }
