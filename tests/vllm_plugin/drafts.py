"""Draft models for speculative decoding."""

import re

import torch
from safetensors.torch import load_file

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from tests.conformance.tiny import tiny
from tests.conformance.twins import write_twins
from tests.models import quantize_folder, save_dense, tiny_model
from tests.vllm_plugin.folders import edited, quantized


def eagle(root):
    """A packed draft with neither an embedding nor a head, beside a packed model; and its twin."""

    def as_a_draft(tensors):
        layers = {n[6:]: t for n, t in tensors.items() if n.startswith("model.layers.")}
        del layers["layers.0.input_layernorm.weight"]
        tensors.clear()
        tensors |= layers | {
            "fc.weight": torch.randn(128, 256, generator=torch.manual_seed(0)) / 16
        }

    target = quantized(root / "target", bits=3)
    packed = quantized(root / "draft", shape={"num_hidden_layers": 1}, bits=3)
    convert(Checkpoint(packed), "dense", root / "twin", dtype=torch.float32)
    drafts = (
        edited(each, root / f"{each.name}-draft", tensors=as_a_draft)
        for each in (packed, root / "twin")
    )
    return [
        (target, {"method": "eagle", "model": str(each), "num_speculative_tokens": 2})
        for each in drafts
    ]


def mtp(root, is_packed=False):
    """Most quantizers leave the MTP block dense, with its experts. A model, and its twin."""
    model = tiny("Qwen3NextForCausalLM")
    dense, packed = write_twins(model, root)
    block = f"model.layers.{model.config.layer_types.index('full_attention')}."

    def add_block(stored):
        source = stored if is_packed else load_file(dense / "model.safetensors")
        own = [name for name in source if name.startswith(block)]
        stored |= {name.replace(block, "mtp.layers.0."): source[name].clone() for name in own}
        for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
            stored[f"mtp.{norm}.weight"] = stored["model.norm.weight"].clone()
        stored["mtp.fc.weight"] = torch.randn(128, 256, generator=torch.manual_seed(0)) / 16

    return _with_a_block(root, (packed, dense), add_block, 1)


def _with_a_block(root, twins, add_block, drafts):
    changes = {"tensors": add_block, "config": lambda c: c.update(num_nextn_predict_layers=1)}
    folders = (edited(each, root / f"{each.name}-mtp", **changes) for each in twins)
    return [(folder, {"method": "mtp", "num_speculative_tokens": drafts}) for folder in folders]


def mtp_after_the_layers(root, architecture):
    """DeepSeek and GLM store the block as one more layer. A packed model, and its twin."""
    model = tiny(architecture)
    layers, same = model.config.num_hidden_layers, torch.eye(model.config.hidden_size)
    for layer in model.model.layers:  # the token alone then says much of the next one
        layer.self_attn.o_proj.weight.data /= 8
    model.model.embed_tokens.weight.data /= model.model.embed_tokens.weight.std() / 4
    last, block = f"model.layers.{layers - 1}.", f"model.layers.{layers}."

    def add_block(stored):
        added = {n.removeprefix(last): t for n, t in stored.items() if n.startswith(last)}
        norm = stored["model.norm.weight"]
        added |= {f"{name}.weight": torch.ones_like(norm) for name in ("enorm", "hnorm")}
        added |= {
            "eh_proj.weight": torch.cat([4 * same, same / 8], 1),
            "shared_head.norm.weight": norm,
            "shared_head.head.weight": stored["lm_head.weight"],
            "embed_tokens.weight": stored["model.embed_tokens.weight"],
        }
        stored |= {block + name: tensor.clone() for name, tensor in added.items()}

    return _with_a_block(root, reversed(write_twins(model, root)), add_block, 2)


def every_kind(root, **shape):
    """For each kind of speculation, the same packed model and a packed draft that is often right.

    The model is a Qwen2, or with an MTP block a MiMo. Its later layers say little, so that a copy
    of its first one can stand for it, and its head prefers a few tokens, so that it repeats.
    """
    model = tiny_model("qwen2", **{"vocab_size": 4096, "num_hidden_layers": 3} | shape)
    width = model.config.hidden_size
    model.model.embed_tokens.weight *= width**0.5 / 2
    model.lm_head.weight[40:] /= 3
    for layer in model.model.layers[1:]:
        layer.self_attn.o_proj.weight /= 4
        layer.mlp.down_proj.weight /= 4
    plain, stored = save_dense(model, root / "plain"), model.state_dict()
    block = {n[15:]: t for n, t in stored.items() if n.startswith("model.layers.0.")}
    same, norm = torch.eye(width), stored["model.norm.weight"]

    def packed(name, tensors, kept=(), **settings):
        def fill(found):
            for each in set(found) - set(kept):
                del found[each]
            found.update({key: tensor.clone() for key, tensor in tensors.items()})

        def configure(config):
            config.update(settings)
            del config["layer_types"]

        dense = edited(plain, root / f"dense-{name}", tensors=fill, config=configure)
        return quantize_folder(dense, root / name, per_layer={r"_proj\b|^fc": {}}, group_size=64)

    mtp = block | {
        "input_proj.weight": torch.cat([same / 8, same], 1),
        "token_layernorm.weight": torch.ones(width),
        "hidden_layernorm.weight": torch.ones(width),
        "final_layernorm.weight": norm,
    }
    mtp = {f"model.mtp_layers.0.{name}": tensor for name, tensor in mtp.items()}
    mimo = {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    target, with_mtp = packed("target", {}, stored), packed("mimo", mtp, stored, **mimo)

    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    block = {f"layers.0.{name}": t for name, t in block.items() if not name.endswith("bias")}
    first = {n: t for n, t in block.items() if "input_layernorm" not in n}
    first["fc.weight"] = torch.cat([same, same / 8], 1)
    # EAGLE-3 attends to the token and the state side by side, and adds to the state.
    third = {
        n: torch.cat([t, t / 8], 1) if re.search("[qkv]_proj", n) else t for n, t in block.items()
    }
    third |= {
        "layers.0.hidden_norm.weight": torch.ones(width),
        "fc.weight": torch.cat([same / 8] * 3, 1),
        "norm.weight": norm,
        "lm_head.weight": stored["lm_head.weight"],
    }
    inner = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    settings = {
        "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 3},
        "draft_model": {"model": str(quantize_folder(plain, root / "small", bits=3))},
        "eagle": {"model": str(packed("first", first, **llama))},
        "eagle3": {"model": str(packed("third", third, **llama, **inner))},
        "mtp": {},
    }
    count = {"num_speculative_tokens": 3}
    return {"none": (target, None)} | {
        kind: (with_mtp if kind == "mtp" else target, {"method": kind} | count | own)
        for kind, own in settings.items()
    }
