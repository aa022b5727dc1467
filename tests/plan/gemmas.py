"""Gemma configs as published, and tiny Gemmas that overflow float16 or reach their soft cap."""

import torch

from tests.models import tiny_model

GEMMA2_9B = {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "torch_dtype": "bfloat16",
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "head_dim": 256,
    "hidden_size": 3584,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 42,
    "max_position_embeddings": 8192,
}
GEMMA3_1B = GEMMA2_9B | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "hidden_size": 1152,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "num_hidden_layers": 26,
}
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "max_position_embeddings": 8192,
}
TOKENS = torch.randint(3, 256, (48,), generator=torch.Generator().manual_seed(0)).tolist()


def overflowing(family, **config):
    """Post-norm gains grow thirtyfold a layer. Every weight is exact in bfloat16."""
    model = tiny_model(family, num_hidden_layers=4, **config)
    for depth, layer in enumerate(model.model.layers):
        for norm in layer.post_attention_layernorm, layer.post_feedforward_layernorm:
            norm.weight.data = (1 + norm.weight) * 30**depth - 1
    for parameter in model.parameters():
        parameter.data = parameter.bfloat16().float()
    return model


def all_logprobs(model, tokens=TOKENS):
    """[len - 1, vocabulary], from Transformers."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, :-1].float().log_softmax(-1)


def relative_error(logprobs, reference):
    """Of the logits, which log-probabilities give up to a constant in each row."""
    got, wanted = (rows - rows.mean(-1, keepdim=True) for rows in (logprobs, reference))
    return float((got - wanted).norm() / wanted.norm())


def logprob_rows(steps):
    """[steps, vocabulary], from vLLM's log-probabilities."""
    return torch.tensor([[step[token].logprob for token in range(256)] for step in steps])


def capped_gemma2():
    """Head size 256, scores well past the cap, and a residual stream that overflows float16."""
    model = overflowing(
        "gemma2",
        hidden_size=256,
        head_dim=256,
        query_pre_attn_scalar=256,
        attn_logit_softcapping=2.0,
        # Each kind of layer costs FlashInfer two modules, and each module well over a minute.
        layer_types=["sliding_attention"] * 4,
        sliding_window=32,
    )
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 4
    return model
