"""The model's own tensors, from what llama.cpp's converter made of them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.store.gguf import rope
from quantdock.checkpoint.store.gguf.entries import Entry
from quantdock.checkpoint.store.gguf.header import Contents
from quantdock.checkpoint.store.gguf.metadata import Metadata
from quantdock.checkpoint.store.gguf.names import block_of, own_name
from quantdock.errors import DamagedFile, UnsupportedFormat

Config = Mapping[str, Any]

_ROTATES_NEIGHBOURS = "llama", "mixtral", "mistral", "ministral3"
_NORMS_FROM_ZERO = "gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"


def own_tensors(contents: Contents, config: Config) -> dict[str, Entry]:
    """Without the blocks for multi-token prediction, which follow the model's own."""
    keys = Metadata(contents, architecture := contents.metadata["general.architecture"])
    drafts = range(config["num_hidden_layers"], keys.count("block_count"))
    entries = {
        name: Entry.of(tensor)
        for name, tensor in contents.tensors.items()
        if name not in rope.TENSORS and (block_of(name)[0] or 0) not in drafts
    }
    found: dict[str, Entry] = {}
    for stored, entry in _joined(entries, config):
        name = own_name(stored, architecture, config["model_type"])
        if "{}" in name:
            entry.expect(keys.count("expert_count"), *entry.shape[-2:])
            made = _experts(name, entry.experts(), config)
        else:
            made = {name: _undone(block_of(stored)[1].partition(".")[0], entry, config)}
        if twice := made.keys() & found.keys():
            raise DamagedFile(f"{stored} and another tensor both hold {min(twice)}")
        found |= made
    return found


def _joined(entries: dict[str, Entry], config: Config) -> Iterator[tuple[str, Entry]]:
    """The converter cuts DeepSeek's kv_b_proj, and gpt-oss's gate_up_proj, in two."""
    is_oss = config["model_type"] == "gpt_oss"
    for name, entry in entries.items():
        if ".attn_k_b." in name:
            if name.replace("_k_b", "_kv_b") in entries:  # for a while, it kept the whole too
                continue
            values = _other(entries, name, "_k_b", "_v_b")
            yield name.replace("_k_b", "_kv_b"), _latent_projection(entry, values, config)
        elif is_oss and ".ffn_gate_up_exps." in name:
            raise UnsupportedFormat(f"{name} is not read in gpt-oss: convert it without fusing")
        elif is_oss and ".ffn_gate_exps." in name:
            both = entry.interleaved(_other(entries, name, "_gate", "_up"), 1)
            yield name.replace("_gate", "_gate_up"), both
        elif not (".attn_v_b." in name or (is_oss and ".ffn_up_exps." in name)):
            yield name, entry


def _other(entries: dict[str, Entry], name: str, own: str, others: str) -> Entry:
    if (name := name.replace(own, others)) not in entries:
        raise DamagedFile(f"the tensor {name} is missing")
    return entries[name]


def _experts(name: str, experts: list[Entry], config: Config) -> dict[str, Entry]:
    """gpt-oss's dense ones are known to hosts only as one stack, transposed."""
    if config["model_type"] != "gpt_oss" or experts[0].is_packed:
        return {name.format(i): each for i, each in enumerate(experts)}

    def stacked() -> Tensor:
        return torch.stack([each.load().T for each in experts])

    stack = replace(experts[0], shape=(len(experts), *experts[0].shape[::-1]), load=stacked)
    return {name.replace("{}.", "").removesuffix(".weight"): stack}


def _latent_projection(keys: Entry, values: Entry, config: Config) -> Entry:
    """The keys' blocks run along the outputs, so it is decoded, as vLLM would decode it anyway."""
    heads, rank = config["num_attention_heads"], config.get("kv_lora_rank", 0)
    keys.expect(heads, rank, key_size := config.get("qk_nope_head_dim", 0))
    values = values.expect(heads, value_size := config["v_head_dim"], rank).decoded()

    def joined(transposed: Tensor) -> Tensor:
        return torch.cat([transposed.mT.float(), values.load().float()], 1).flatten(0, 1)

    return replace(keys.changed(joined, heads * (key_size + value_size), rank), kind="F32")


def _undone(module: str, entry: Entry, config: Config) -> Entry:
    kind = config["model_type"]
    if module.endswith("norm") and module != "ssm_norm" and kind in _NORMS_FROM_ZERO:
        return entry.changed(lambda norm: norm - 1)
    if module == "ffn_gate_inp_shexp":
        return entry.changed(lambda gate: gate.view(1, -1), 1, entry.shape[-1])
    if module in ("attn_q", "attn_k", "attn_qkv") and kind in _ROTATES_NEIGHBOURS:
        heads, size = config["num_key_value_heads"], config["head_dim"]
        turned = config["num_attention_heads"] * (module != "attn_k") + heads * (module != "attn_q")
        plain = heads * size * (module == "attn_qkv")
        entry.expect(turned * size // 2 * 2 + plain, *entry.shape[1:])
        rows = torch.arange(entry.shape[0], device="cpu")
        halves = rows[: turned * size].view(turned, -1, 2).mT.flatten()
        return entry.with_rows(torch.cat([halves, rows[len(halves) :]]))
    if "linear_num_key_heads" in config and module != "ssm_norm":
        return _of_linear_attention(module, entry, config)
    return entry


def _of_linear_attention(module: str, entry: Entry, config: Config) -> Entry:
    """Qwen3.5's value heads go by key head and then repeat. The converter swaps the two."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    size, before = config["linear_value_head_dim"], 2 * keys * config["linear_key_head_dim"]

    def order(size: int, before: int = 0) -> Tensor:
        places = torch.arange(before + values * size, device="cpu")
        heads = places[before:].view(values // keys, keys, size).transpose(0, 1)
        return torch.cat([places[:before], heads.flatten()])

    def with_rows(size: int, before: int = 0) -> Entry:
        return entry.expect(before + values * size, *entry.shape[1:]).with_rows(order(size, before))

    if module == "ssm_out":
        entry.expect(entry.shape[0], values * size)
        return entry if keys == values else entry.with_inputs(order(size))
    if module == "ssm_a":
        return with_rows(1).changed(lambda decay: decay.neg().log())
    if module == "ssm_conv1d":
        shape = entry.shape[0], 1, *entry.shape[1:]
        return with_rows(size, before).changed(lambda taps: taps.view(shape), *shape)
    if module in ("ssm_alpha", "ssm_beta", "ssm_dt"):
        return with_rows(1)
    if module in ("attn_qkv", "attn_gate"):
        return with_rows(size, before * (module == "attn_qkv"))
    return entry
