"""Folders in their makers' layouts, built from the specifications. Each has a dense twin.

A builder takes an empty folder and gives the packed one, with the twin beside it as ``dense``.
"""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from quantdock.checkpoint.formats import write_layer
from tests.models import round_affine, save_dense

E4M3 = torch.float8_e4m3fn
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
PARTS = {
    "qkv_proj": {"q_proj": 128, "k_proj": 64, "v_proj": 64},
    "gate_up_proj": {"gate_proj": 256, "up_proj": 256},
}
YARN = {"factor": 16.0, "original_max_position_embeddings": 16}
PARAMS = {
    "dim": 128,
    "hidden_dim": 256,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "head_dim": 32,
    "norm_eps": 1e-5,
    "vocab_size": 256,
    "rope_theta": 1e6,
    "max_position_embeddings": 256,
    "tied_embeddings": False,
    "q_lora_rank": None,
    "yarn": YARN | {"apply_scale": False, "beta": 32, "alpha": 1},
    "llama_4_scaling": {"original_max_position_embeddings": 16, "beta": 0.1},
    "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"},
}
_MISTRAL_NAMES = {
    r"model\.embed_tokens": "tok_embeddings",
    r"model\.": "",
    "lm_head": "output",
    r"self_attn\.(.)_proj": r"attention.w\1",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "weight_scale_inv": "qscale_weight",
    "activation_scale": "qscale_act",
}


def twin_of(folder):
    return folder.with_name("dense")


def dense_twin(root, model_type, **settings):
    config = AutoConfig.for_model(model_type, **SHAPE | settings)
    model, generator = AutoModelForCausalLM.from_config(config).float(), torch.Generator()
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_matrix = parameter.ndim > 1
        parameter.data = noise / 128**0.5 if is_matrix else parameter.data + 0.1 * noise
    return save_dense(model, root / "dense")


def packed_copy(twin, pack, settings, pattern=r"proj\.weight$"):
    """``pack(name, tensor)`` gives what to store, and the tensor that this stands for."""
    folder = shutil.copytree(twin, twin.with_name("packed"))
    dense = load_file(twin / "model.safetensors")
    stored = dict(dense)
    for name in [name for name in dense if re.search(pattern, name)]:
        parts, dense[name] = pack(name.removesuffix(".weight"), stored.pop(name))
        stored |= parts
    save(dense, twin)
    save(stored, folder)
    if settings:
        change_config(folder, quantization_config=settings)
    return folder


def save(tensors, folder, file="model.safetensors"):
    own = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(own, folder / file, {"format": "pt"})


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def fp8(scale_name, *others, block=None, joint="."):
    """With one scale for each matrix, or for each ``block``."""

    def pack(layer, weight):
        scale = weight.abs().amax((-2, -1), keepdim=weight.ndim > 2) / 448
        spread = scale
        if block:
            grid = (*weight.shape[:-2], *(-(-n // block) for n in weight.shape[-2:]))
            scale = scale * (1 + torch.rand(grid, generator=torch.Generator()))
            spread = scale.repeat_interleave(block, -2).repeat_interleave(block, -1)
            spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
        codes = (weight / spread).to(E4M3)
        parts = {scale_name: scale} | dict.fromkeys(others, torch.tensor(0.02))
        parts = {f"{layer}{joint}{name}": part for name, part in parts.items()}
        return parts | {layer + ".weight" * (weight.ndim == 2): codes}, codes.float() * spread

    return pack


def gptq(layer, weight, bits=4):
    packed = round_affine(weight, bits, 32, sym=True)
    parts = write_layer("gptq", packed)
    return {f"{layer}.{name}": part for name, part in parts.items()}, packed.dequantize()


def gpt_oss(root, **settings):
    """Random codes, and the twin as Transformers' own MXFP4 decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator()

    def pack(stack, dense):
        shape = len(dense), dense.shape[2], dense.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
        scales = torch.randint(120, 123, shape, generator=generator).byte()
        decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{stack}_blocks": blocks, f"{stack}_scales": scales}, decoded

    shape = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64, "sliding_window": 16}
    shape |= {"intermediate_size": 192, "max_position_embeddings": 131072}
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    stated = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return packed_copy(dense_twin(root, "gpt_oss", **shape | settings), pack, stated, r"_proj$")


def stacked_fp8(root):
    """As Mistral Small 4 and Qwen3-VL keep their experts, here for a class that fits any test."""
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    twin = dense_twin(root, "qwen3_moe", **shape)
    save(AutoModelForCausalLM.from_pretrained(twin).state_dict(), twin)
    stated = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    return packed_copy(twin, fp8("scale_inv", block=32, joint="_"), stated, r"experts\.\w+_proj$")


def modelopt_nvfp4(root):
    generator, levels = torch.Generator(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def pack(layer, weight):
        codes = torch.randint(16, weight.shape, generator=generator)
        scales = (1 + 400 * torch.rand(weight[:, ::16].shape, generator=generator)).to(E4M3)
        parts = {"weight": (codes[:, ::2] | codes[:, 1::2] << 4).byte(), "weight_scale": scales}
        parts |= {"weight_scale_2": torch.tensor(1.3e-4), "input_scale": torch.tensor(0.02)}
        weight = torch.cat([levels, -levels])[codes] * scales.float().repeat_interleave(16, 1)
        return {f"{layer}.{name}": part for name, part in parts.items()}, weight * 1.3e-4

    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    return packed_copy(dense_twin(root, "llama"), pack, stated)


def modelopt_fp8(root):
    """Declared only in its side file."""
    folder = packed_copy(dense_twin(root, "llama"), fp8("weight_scale", "input_scale"), None)
    stated = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    side_file = {"producer": {"name": "modelopt", "version": "0.35.0"}, "quantization": stated}
    (folder / "hf_quant_config.json").write_text(json.dumps(side_file))
    return folder


def fp8_without_config(root):
    return packed_copy(dense_twin(root, "llama"), fp8("weight_scale_inv", block=128), None)


def mistral_fp8(root, **shape):
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "beta_fast": 32.0, "beta_slow": 1.0, **YARN}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    settings = {
        "head_dim": 32,
        "rope_parameters": rope,
        "llama_4_scaling": PARAMS["llama_4_scaling"],
    }
    stated = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    twin = dense_twin(root, "ministral3", **settings, **shape)
    return packed_copy(twin, fp8("weight_scale_inv", "activation_scale"), stated)


def mistral_own(root, keeps_both=False, **shape):
    """With ``keeps_both``, as on the hub, the files for Transformers stay beside these."""
    folder, tensors = mistral_fp8(root, **shape), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # each feature beside its partner
            tensor = tensor.view(-1, 2, 16, 128).transpose(1, 2).reshape(-1, 128)
        for pattern, theirs in _MISTRAL_NAMES.items():
            name = re.sub(pattern, theirs, name)
        tensors[name] = tensor
    save(tensors, folder, "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(PARAMS))
    for name in () if keeps_both else ("config.json", "model.safetensors"):
        (folder / name).unlink()
    return folder


def in_parts(root, pack=gptq, settings=GPTQ):
    """Phi-3, whose class fuses its layers."""

    def split(layer, weight):
        stem, kind = layer.rsplit(".", 1)
        sizes = PARTS.get(kind, {kind: len(weight)})
        cuts = zip(sizes, weight.split(list(sizes.values())), strict=True)
        parts, rows = zip(*(pack(f"{stem}.{name}", each) for name, each in cuts), strict=True)
        return {name: t for part in parts for name, t in part.items()}, torch.cat(rows)

    return packed_copy(dense_twin(root, "phi3"), split, settings)


def in_unlike_parts(root):
    def pack(layer, weight):
        return gptq(layer, weight, 8 if layer.endswith(("k_proj", "up_proj")) else 4)

    return in_parts(root, pack, GPTQ | {"dynamic": {".*(k|up)_proj": {"bits": 8}}})


def stored_fused(root, pack=gptq, settings=GPTQ):
    """Qwen2, whose class has the parts, and biases for three of them."""
    twin = dense_twin(root, "qwen2")
    dense = load_file(twin / "model.safetensors")
    groups = {}
    for name in dense:
        stem, kind, suffix = ["", *name.rsplit(".", 2)][-3:]
        if whole := next((each for each in PARTS if kind in PARTS[each]), None):
            groups[f"{stem}.{whole}.{suffix}"] = {
                f"{stem}.{part}.{suffix}": size for part, size in PARTS[whole].items()
            }
    for whole, parts in groups.items():
        dense[whole] = torch.cat([dense.pop(part) for part in parts])
    save(dense, twin)
    folder, dense = packed_copy(twin, pack, settings), load_file(twin / "model.safetensors")
    for whole, parts in groups.items():
        dense |= zip(parts, dense.pop(whole).split(list(parts.values())), strict=True)
    save(dense, twin)
    return folder


def with_mtp(root):
    """GLM's third block drafts tokens. Transformers builds only two."""
    shape = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    twin = dense_twin(root, "glm4_moe", **shape, num_hidden_layers=3, head_dim=32)
    change_config(twin, num_hidden_layers=2, num_nextn_predict_layers=1)
    dense, block = load_file(twin / "model.safetensors"), "model.layers.2"
    dense |= {f"{block}.{name}.weight": torch.ones(128) for name in ("enorm", "hnorm")}
    dense[f"{block}.shared_head.norm.weight"] = dense["model.norm.weight"]
    dense[f"{block}.shared_head.head.weight"] = dense["lm_head.weight"]
    dense[f"{block}.embed_tokens.weight"] = dense["model.embed_tokens.weight"]
    dense[f"{block}.eh_proj.weight"] = dense["lm_head.weight"].T
    save(dense, twin)
    stated = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    return packed_copy(twin, fp8("weight_scale_inv", block=32), stated, r"(?<!eh_)proj\.weight$")


BUILDERS = {
    "ModelOpt FP8, only in its side file": modelopt_fp8,
    "ModelOpt NVFP4": modelopt_nvfp4,
    "FP8 without a config": fp8_without_config,
    "gpt-oss": gpt_oss,
    "FP8 experts in stacks": stacked_fp8,
    "Mistral's FP8": mistral_fp8,
    "Mistral's own layout": mistral_own,
    "Fused layers in parts": in_parts,
    "Fused layers in unlike parts": in_unlike_parts,
    "Parts stored fused": stored_fused,
    "An MTP block": with_mtp,
}
