"""Damaged files and unsupported requests end in one line that names the place and the cause."""

import json
import re

import pytest
import torch

from tests import engines
from tests.models import quantize_folder, save_dense, tiny_model
from tests.vllm_plugin.folders import edited, quantized

pytestmark = pytest.mark.engine

BLOCK, NORM = "model.layers.1.", "input_layernorm.weight"


def without(prefix):
    def remove(tensors):
        for name in [name for name in tensors if name.startswith(prefix)]:
            del tensors[name]

    return {"tensors": remove}


def setting(**values):
    return {"config": lambda config: config.update(values)}


def adding(name, size):
    return {"tensors": lambda tensors: tensors.update({name: torch.ones(size)})}


def filling(name, value):
    return {"tensors": lambda tensors: tensors[BLOCK + name].view(-1)[3].fill_(value)}


def zeroing(name):
    return {"tensors": lambda tensors: tensors[BLOCK + name].zero_()}


def rewriting(file, change):
    return {"file": (file, change)}


INDEX = json.dumps({"weight_map": {"lm_head.weight": "../dense/model.safetensors"}}).encode()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
# The folder that is damaged, the damage, the engine's options, and the message.
BEFORE_ANY_WORKER = {
    "truncated": (
        "llama",
        rewriting("model.safetensors", lambda data: data[:-100]),
        {},
        "model.safetensors is truncated",
    ),
    "a download that stopped": (
        "llama",
        rewriting("model.safetensors", lambda data: data[: len(data) // 2].ljust(len(data), b"\0")),
        {},
        "zero bytes",
    ),
    "LFS pointer": ("llama", rewriting("model.safetensors", lambda _: POINTER), {}, "Git LFS"),
    "index points outside": (
        "llama",
        rewriting("model.safetensors.index.json", lambda _: INDEX),
        {},
        "points outside its folder",
    ),
    "configs disagree": (
        "llama",
        rewriting("quantize_config.json", lambda _: b'{"bits": 2}'),
        {},
        r"config.json says bits is 4, but \S+quantize_config.json says bits is 2",
    ),
    "no scales": ("llama", without(BLOCK + "mlp.up_proj.scales"), {}, "up_proj.scales is missing"),
    "g_idx": ("llama", filling("mlp.up_proj.g_idx", 99), {}, r"1\.mlp\.up_proj: g_idx"),
    "dense": ("dense", {}, {"quantization": "omniquant"}, "is not quantized"),
    "bits at load": (
        "dense",
        {},
        {"quantization": "rotorquant", "additional_config": {"rotorquant": {"bits": 5}}},
        "bits is 5",
    ),
    **{
        f"{settings} at load": (
            "dense",
            {},
            {"quantization": "rotorquant", "additional_config": {"rotorquant": settings}},
            "can destroy a model.*allow_damage",
        )
        for settings in ({"bits": 2}, {"bits": "3"}, {"bits": 3, "allow_damage": "no"})
    },
    "typo at load": (
        "dense",
        {},
        {"quantization": "rotorquant", "additional_config": {"rotorquant": {"bit": 3}}},
        "takes only bits, group_size and allow_damage",
    ),
    "another loader": ("llama", {}, {"load_format": "sharded_state"}, "sharded_state"),
    "overrides": ("llama", {}, {"hf_overrides": {"quantization_config": {"bits": 3}}}, "overrides"),
    "prefetching": ("llama", {}, {"offload_group_size": 2}, "use --cpu-offload-gb"),
    "no such files": ("llama", {}, {"load_format": "pt"}, r"expected \*\.pt files"),
}
WHILE_LOADING = {
    "NaN scale": ("llama", filling("mlp.up_proj.scales", torch.nan), {}, r"1\.mlp\.up_proj: .*NaN"),
    "zero scales": ("llama", zeroing("mlp.up_proj.scales"), {}, r"1\.mlp\.up_proj: .*zero"),
    **{
        f"NaN in a norm, {name}": (source, filling(NORM, torch.nan), options, f"{NORM}.*NaN")
        for name, source, options in [
            ("mapped", "llama", {}),
            ("streamed", "llama", {"safetensors_load_strategy": "eager"}),
            ("at load", "dense", {"quantization": "rotorquant"}),
        ]
    },
    "NaN at load": (
        "dense",
        filling("mlp.up_proj.weight", torch.nan),
        {"quantization": "rotorquant"},
        r"up_proj\.weight.*NaN",
    ),
    "a head that Gemma-2 would drop": (
        "gemma2",
        adding("lm_head.weight", (256, 128)),
        {},
        "differs from the embedding",
    ),
    "no layer": ("llama", without(BLOCK + "mlp.down_proj"), {}, r"gives \S+1\.mlp\.down_proj"),
    "no fused part": ("llama", without(BLOCK + "self_attn.k_proj"), {}, "qkv_proj .* output 128"),
    "no norm": ("llama", without(BLOCK + "input_layernorm"), {}, r"1\.input_layernorm\.weight"),
    "no head": ("llama", without("lm_head"), {}, "no tensor gives lm_head"),
    "no bias": ("llama", setting(mlp_bias=True), {}, r"bias of \S+_proj is missing"),
    "no block": ("llama", setting(num_hidden_layers=3), {}, r"gives model\.layers\.2\."),
    "no expert": ("mixtral", without(BLOCK + "block_sparse_moe.experts.2.w3"), {}, "w3 .*expert 2"),
    "no router": ("mixtral", without(BLOCK + "block_sparse_moe.gate"), {}, r"gives \S+moe\.gate"),
    "no part at load": (
        "dense",
        without(BLOCK + "mlp.up_proj"),
        {"quantization": "rotorquant"},
        r"gives \S+1\.mlp\.gate_up_proj",
    ),
    "real bias": ("llama", adding(BLOCK + "self_attn.v_proj.bias", 64), {}, "v_proj.bias is not z"),
    "real norm bias": ("llama", adding("model.norm.bias", 128), {}, "model.norm.bias is not zero"),
    "real expert bias": (
        "mixtral",
        adding(BLOCK + "block_sparse_moe.experts.0.w2.bias", 128),
        {},
        r"w2\.bias is not zero",
    ),
    "more heads": ("llama", setting(num_key_value_heads=4), {}, "k_proj has 64 outputs"),
    "fewer heads": ("llama", setting(num_key_value_heads=1), {}, "k_proj has 64 outputs"),
    "narrower": ("llama", setting(intermediate_size=128), {}, "down_proj has .* 256 inputs"),
    "LoRA on experts": (
        "mixtral",
        {},
        {"enable_lora": True, "fully_sharded_loras": True},
        "--lora-target-modules",
    ),
    "wider experts": ("mixtral", setting(intermediate_size=512), {}, r"experts\.0\.w"),
    "narrower experts": ("mixtral", setting(intermediate_size=128), {}, "128 inner ones"),
}


def failures(cases, load):
    """Engines that fail before they serve can share a process."""
    from vllm import EngineArgs
    from vllm.distributed import destroy_model_parallel

    from quantdock import QuantdockError

    found = {}
    for name, (folder, options) in cases.items():
        try:
            if load:
                engines.load(folder, **options)
            else:
                EngineArgs(str(folder), **options).create_engine_config()
            found[name] = "no error"
        except Exception as error:
            found[name] = (
                f"{'refused' if isinstance(error, QuantdockError) else 'crashed'}: {error}"
            )
        destroy_model_parallel()
    return found


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    root = tmp_path_factory.mktemp("refusals")
    dense = save_dense(tiny_model(), root / "dense")
    sources = {
        "dense": dense,
        "llama": quantize_folder(dense, root / "llama"),
        "gemma2": quantized(root / "gemma2", "gemma2"),
        "mixtral": quantized(root / "moe", "mixtral"),
    }

    def damaged(name, source, damage, options, _):
        file, change = damage.get("file", (None, None))
        edits = {key: value for key, value in damage.items() if key != "file"}
        folder = edited(sources[source], root / re.sub(r"\W", "_", f"case {name}"), **edits)
        if file:
            path = folder / file
            path.write_bytes(change(path.read_bytes() if path.exists() else b""))
        return folder, options

    found = {}
    for table in BEFORE_ANY_WORKER, WHILE_LOADING:
        cases = {name: damaged(name, *case) for name, case in table.items()}
        found |= engines.run(failures, cases, table is WHILE_LOADING).value
    return found


@pytest.mark.parametrize("name", BEFORE_ANY_WORKER | WHILE_LOADING)
def test_refused(messages, name):
    pattern = (BEFORE_ANY_WORKER | WHILE_LOADING)[name][-1]
    assert re.fullmatch(f"refused: .*{pattern}.*", messages[name]), messages[name]
