"""Tiny random models, inflated so that faults show, and their quantized and dense twins."""

import re
import tempfile
import zlib
from pathlib import Path

import torch

from quantdock.checkpoint.formats import quantization_config
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.writer import CheckpointWriter
from quantdock.modeling.conversion import convert_model
from quantdock.quantize.rounding.trellis import round_streams
from quantdock.weight import Weight, gaussian_codebook
from quantdock.weight.rotation import Rotation
from quantdock.weight.trellis import STREAM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHAPE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GATED = {"intermediate_size": 256, "num_key_value_heads": 2}
_GEMMA = _GATED | {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 16,
    "tie_word_embeddings": True,
}
_FAMILIES = {
    "llama": _GATED,
    "qwen2": _GATED,
    "qwen3": _GATED | {"head_dim": 32},
    "mistral": _GATED,
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "opt": {"ffn_dim": 256, "tie_word_embeddings": True},
    "phi3": _GATED,
    "mixtral": _GATED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def tiny_model(family="llama", seed=0, **overrides):
    """Every layer keeps its input's size, so each one matters to the output."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type = "gemma3_text" if family == "gemma3" else family
    config = AutoConfig.for_model(model_type, **(_SHAPE | _FAMILIES[family] | overrides))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            gain = 2 if "embed_tokens" in name or "lm_head" in name else 1
            parameter.data = noise * gain / parameter.shape[-1] ** 0.5
        else:
            parameter.data += 0.1 * noise
    return model.requires_grad_(False)


def save_dense(model, folder):
    model.save_pretrained(folder)
    return save_tokenizer(folder, getattr(model.config.get_text_config(), "vocab_size", 256))


def save_tokenizer(folder, size):
    """One token for each of the first 256 characters, or as many as fit."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    special = ["<pad>", "<s>", "</s>"]
    characters = map(chr, range(len(special), min(256, size)))
    vocabulary = {token: i for i, token in enumerate([*special, *characters])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<pad>"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    )
    tokenizer.save_pretrained(folder)
    return Path(folder)


def round_affine(dense, bits, group_size, *, sym=False, order=None):
    """Min-max rounding, with zero points that every format can hold."""
    inputs, top = dense.shape[1], (1 << bits) - 1
    size = inputs if group_size == -1 else min(group_size, inputs)
    dense = dense.float() if order is None else dense.float()[:, order]
    groups = torch.nn.functional.pad(dense, (0, -inputs % size)).unflatten(1, (-1, size))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    if sym:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).clamp(min=1e-5).half()
    zeros = torch.full_like(low, 1 << (bits - 1)) if sym else (-low / scales).round().clamp(1, top)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    gather = None if order is None else order.int()
    return Weight(
        bits,
        size,
        inputs,
        codes.flatten(1)[:, :inputs].byte(),
        scales,
        zeros.short(),
        gather=gather,
    )


def round_rotated(dense, bits, group_size, kind, generator, trellis=False):
    inputs = dense.shape[1]
    size = min(group_size, inputs & -inputs)
    input_scales = 0.75 + 0.5 * torch.rand(inputs, generator=generator)
    rotation, codebook = (
        Rotation.random(kind, size, input_scales, generator),
        gaussian_codebook(bits),
    )
    if trellis and size >= STREAM:
        return round_streams(rotation.to_rotated_basis(dense), torch.eye(inputs), bits, rotation)
    groups = rotation.to_rotated_basis(dense).unflatten(1, (-1, size))
    scales = (groups.abs().amax(2) / codebook[-1]).clamp(min=1e-6).half()
    codes = torch.bucketize(groups / scales[..., None], (codebook[1:].float() + codebook[:-1]) / 2)
    return Weight(
        bits, size, inputs, codes.flatten(1).byte(), scales, codebook=codebook, rotation=rotation
    )


def _shared_generator(name):
    """Layers that read the same input get the same transform, as real quantizers give them."""
    reader = re.sub(r"[qkv]_proj$|(gate|up)_proj$|w[13]$", "fused", name)
    return torch.Generator().manual_seed(zlib.crc32(reader.encode()))


def quantize_folder(
    dense_folder,
    output,
    target="gptq",
    bits=4,
    group_size=32,
    act_order=False,
    sym=False,
    rotation="butterfly",
    per_layer=None,
    lm_head=False,
    embeddings=False,
    trellis=False,
):
    """Round the blocks' matrices, routers excepted.

    ``per_layer`` maps a pattern to None (stay dense) or to other ``bits``, ``group_size`` or
    ``act_order``; a pattern can also pack a router. An embedding is packed as GPTQModel does it,
    transposed: its inputs are the vocabulary.
    """
    source, sym = Checkpoint(dense_folder), sym or target == "marlin"
    dynamic, skipped = {}, []
    with CheckpointWriter(output, source=source.folder) as writer:
        for tensor_name in source.dense_names:
            tensor, name = source.tensor(tensor_name), tensor_name.removesuffix(".weight")
            in_block = tensor.ndim == 2 and ".layers." in name
            is_embedding = embeddings and name.endswith("embed_tokens")
            wanted = (
                (in_block and not name.endswith(".gate"))
                or is_embedding
                or (lm_head and name == "lm_head")
            )
            matches = [
                each for pattern, each in (per_layer or {}).items() if re.search(pattern, name)
            ]
            own = matches[0] if matches and tensor.ndim == 2 else {} if wanted else None
            if own is None:
                writer.add(tensor_name, tensor)
                skipped += [name] * in_block
                continue
            width, size = own.get("bits", bits), own.get("group_size", group_size)
            if (width, size) != (bits, group_size):
                dynamic[f"+:{re.escape(name)}$"] = {"bits": width, "group_size": size}
            tensor, generator = tensor.T if is_embedding else tensor, _shared_generator(name)
            if target == "rotorquant":
                weight = round_rotated(tensor, width, size, rotation, generator, trellis)
            else:
                shuffled = own.get("act_order", act_order)
                order = torch.randperm(tensor.shape[1], generator=generator) if shuffled else None
                weight = round_affine(tensor, width, size, sym=sym, order=order)
            writer.add_layer(name, target, weight)
        dynamic |= {f"-:{re.escape(name)}$": {} for name in skipped}
        extra = {"modules_to_not_convert": skipped} if target == "awq" else {"dynamic": dynamic}
        extra = {key: value for key, value in (extra | {"lm_head": lm_head}).items() if value}
        if target == "rotorquant":
            extra |= {"rotation": rotation, "version": 1 + trellis}
        config = quantization_config(target, bits, group_size, sym=sym, desc_act=act_order, **extra)
        writer.write_config(source.config, config)
    return Path(output)


def dequantized_model(folder):
    """Stock Transformers in float32 on the decoded weights."""
    from transformers import AutoModelForCausalLM

    source = Checkpoint(folder)
    with tempfile.TemporaryDirectory() as scratch:
        if source.layers:
            folder = Path(scratch) / "dense"
            convert_model(source, "dense", folder, dtype=torch.float32)
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
    assert not report["missing_keys"]
    return model.float().eval()


def prompt_logprobs(model, token_ids):
    """The log-probability of each token after the first."""
    tokens = torch.as_tensor(token_ids, device=model.device)
    with torch.no_grad():
        logits = model(tokens[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].cpu()
