"""Who serves a model, judged by what vLLM's own loader makes of it. Its operators are faked."""

import re
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import MixtralConfig

from quantdock.checkpoint.read.reader import Checkpoint
from tests import engines
from tests.models import SMOL, dequantized_model, quantize_folder, save_dense, tiny_model
from tests.published.folders import FOLDERS
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, scores_of
from tests.vllm_plugin.folders import edited, relabelled

pytestmark = pytest.mark.engine

PLAIN = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
SYMMETRIC = {"group_size": 128, "sym": True}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}


def packed(settings=None, shape=WIDE, **packing):
    def build(root):
        dense = save_dense(tiny_model(num_hidden_layers=1, **shape), root / "dense")
        folder = quantize_folder(dense, root / "packed", **(SYMMETRIC | packing))
        return (
            relabelled(folder, root / "other", settings or None) if settings is not None else folder
        )

    return build


def dense(**settings):
    def build(root):
        return relabelled(
            save_dense(tiny_model(), root / "dense"), root / "other", settings or None
        )

    return build


def side_file_only(root):
    return edited(packed()(root), root / "side", config=lambda c: c.pop("quantization_config"))


def with_tensors(build, more):
    return lambda root: edited(build(root), root / "more", tensors=lambda t: t.update(more))


def with_leftovers(build):
    return with_tensors(build, {"model.layers.0.qkt_smooth_scale": torch.ones(4)})


ONES = torch.ones(256)
O_PROJ = "model.layers.0.self_attn.o_proj"
FP8 = {
    f"{O_PROJ}.weight": torch.ones(256, 256).to(torch.float8_e4m3fn),
    f"{O_PROJ}.weight_scale_inv": torch.ones(2, 2),
}


GPTQ = {
    "plain": packed(),
    "one dense layer": packed(per_layer={"o_proj": None}),
    "3 bits": packed(bits=3),
    "asymmetric": packed(sym=False),
    "act-order": packed(act_order=True),
    "3 bits in one layer": packed(per_layer={"o_proj": {"bits": 3}}),
    "fused parts differ": packed(per_layer={"k_proj": {"bits": 8}}),
    "packed embedding": packed(embeddings=True),
    "a short last group": packed(shape={"intermediate_size": 576}),
    "act-order that the config denies": packed(PLAIN, act_order=True),
    "asymmetry that the config denies": packed(PLAIN, sym=False),
    "leftover tensors": with_leftovers(packed()),
    "FP8 beside it": with_tensors(packed(per_layer={"o_proj": None}), FP8),
    "settings in tensors": with_tensors(packed(), {"gptq_bits": torch.tensor([4])}),
    "no config": packed({}),
    "only bits and group size": packed({"bits": 4, "group_size": 128}),
    "quoted numbers": packed(PLAIN | {"bits": "4"}),
    "labelled omniquant": packed(PLAIN | {"quant_method": "OmniQuant"}),
    "only a side file": side_file_only,
    "Marlin": packed(target="marlin"),
    "RotorQuant": packed(target="rotorquant"),
}
OURS = "quantdock", "omniquant", "rotorquant", "awq-ipex"


def fake_operators():
    torch.ops._C.cpu_gemm_wna16 = None


def chosen_methods(cases, has_operators=True):
    from vllm import EngineArgs

    if has_operators:
        fake_operators()
    chosen = {}
    for name, (folder, options) in cases.items():
        try:
            arguments = EngineArgs(str(folder), **{"dtype": "float16", **options})
            chosen[name] = arguments.create_model_config().quantization
        except Exception as error:
            chosen[name] = repr(error)
    return chosen


def held_by_vllm_alone(folders, rendezvous):
    """The weight of each model's last projection as vLLM's kernels take it, or why it has none."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.layers.quantization.utils.quant_utils import (
        unpack_quantized_values_into_int32,
    )
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from vllm_plugin.cpu import platform

    def held(folder):
        config = EngineArgs(str(folder), dtype="float16").create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(torch.float16):
            if not torch.distributed.is_initialized():
                init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
                initialize_model_parallel(1, 1)
            model = initialize_model(config)
            get_model_loader(config.load_config).load_weights(model, config.model_config)
        layer = model.model.layers[0].mlp.down_proj
        kind = layer.quant_method.quant_config.quant_type
        codes = unpack_quantized_values_into_int32(layer.qweight.data, kind) - kind.bias
        return (codes * layer.scales.data.float().repeat_interleave(128, 0)).T

    platform._check_supported = lambda config: None
    found = {}
    for name, folder in folders.items():
        try:
            found[name] = held(folder)
        except Exception as error:
            found[name] = repr(error)
    return found


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    return {name: build(tmp_path_factory.mktemp("gptq")) for name, build in GPTQ.items()}


def test_vllm_keeps_exactly_the_checkpoints_that_it_reads_rightly(gptq, tmp_path):
    without_us = {"VLLM_PLUGINS": "quantdock_cpu"}
    alone = engines.run(held_by_vllm_alone, gptq, tmp_path / "rendezvous", env=without_us).value
    chosen = engines.run(chosen_methods, {name: (gptq[name], {}) for name in gptq}).value

    def is_right(name):
        wanted = Checkpoint(gptq[name]).weight("model.layers.0.mlp.down_proj").dequantize()
        return not isinstance(alone[name], str) and torch.allclose(alone[name], wanted, atol=1e-3)

    assert all(method in (*OURS, "auto_gptq") for method in chosen.values()), chosen
    kept = {name for name in gptq if chosen[name] == "auto_gptq"}
    assert kept == set(filter(is_right, gptq)) and "plain" in kept, alone


def test_flags_and_platforms(gptq, tmp_path_factory):
    """As docs/vllm.md describes them."""
    awq, plain = packed(target="awq", sym=False)(tmp_path_factory.mktemp("awq")), gptq["plain"]
    odd = packed(shape={"hidden_size": 256, "intermediate_size": 896})
    odd = odd(tmp_path_factory.mktemp("odd"))
    stale, tidy = (dense(**s)(tmp_path_factory.mktemp("dense")) for s in ({"bits": 4}, {}))
    leftovers = with_leftovers(dense())(tmp_path_factory.mktemp("leftovers"))
    two, dummy = {"tensor_parallel_size": 2}, {"load_format": "dummy"}
    rows = [  # the method with vLLM's quantized operators, and without them
        (tidy, {}, None, None),
        (stale, {}, None, None),
        (SMOL, {"revision": "main"}, None, None),
        (tidy, {"quantization": "fp8_per_tensor"}, "fp8_per_tensor", "fp8_per_tensor"),
        (leftovers, {}, "omniquant", "omniquant"),
        (plain, {"quantization": "gptq", **two}, "auto_gptq", "omniquant"),
        (plain, {"quantization": "quantdock"}, "quantdock", "quantdock"),
        (plain, {"dtype": "float32"}, "omniquant", "omniquant"),
        (packed(bits=8)(tmp_path_factory.mktemp("wide")), {}, "auto_gptq", "omniquant"),
        (odd, {}, "auto_gptq", "omniquant"),
        (odd, two, "omniquant", "omniquant"),
        (gptq["3 bits"], {"quantization": "gptq"}, "omniquant", "omniquant"),
        (gptq["3 bits"], {"quantization": "humming"}, "humming", "humming"),
        (gptq["only a side file"], dummy, "omniquant", "omniquant"),
        (awq, {}, "awq", "awq-ipex"),
        (awq, {"quantization": "awq_ipex"}, "awq_ipex", "awq_ipex"),
        (FOLDERS["ct-w4"], {}, "compressed-tensors", "quantdock"),
        (FOLDERS["ct-fp8-static"], {}, "compressed-tensors", "quantdock"),
        (FOLDERS["ar-w4-gptq"], {}, "inc", "quantdock"),
        *(
            (FOLDERS[name], {}, "quantdock", "quantdock")
            for name in ("ct-old-actorder", "ct-old-widths", "ct-old-packed-widths")
        ),
    ]
    cases = {f"{row[0]} {row[1]}": row[:2] for row in rows}
    for column, has_operators in (2, True), (3, False):
        expected = dict(zip(cases, (row[column] for row in rows), strict=True))
        assert engines.run(chosen_methods, cases, has_operators).value == expected


def test_a_start_opens_the_checkpoint_once_to_decide_and_once_to_load(gptq):
    def openings():
        fake_operators()
        spy = patch.object(Checkpoint, "__init__", autospec=True, side_effect=Checkpoint.__init__)
        with spy as opened:
            engines.load(gptq["act-order that the config denies"], dtype="float16")
        return opened.call_count

    assert engines.run(openings).value == 2


def test_a_config_file_asks_every_layer_for_eight_bit_activations(tmp_path):
    folder = quantize_folder(save_dense(tiny_model("mixtral"), tmp_path / "a"), tmp_path / "b")
    (path := tmp_path / "serve.yaml").write_text("quantization: quantdock-8bit\n")

    def asked():
        from quantdock.layers import experts, linear
        from tests.vllm_plugin.planning.simulated import _serve_parser

        parsed = _serve_parser().parse_args(["serve", str(folder), "--config", str(path)])
        with (
            patch.object(linear, "choose_kernel", wraps=linear.choose_kernel) as of_layers,
            patch.object(experts, "choose_kernel", wraps=experts.choose_kernel) as of_experts,
        ):
            engines.load(folder, quantization=parsed.quantization)
        return [{call.kwargs["rounds"] for call in s.mock_calls} for s in (of_layers, of_experts)]

    assert engines.run(asked).value == [{True}, {True}]


def test_a_draft_is_judged_by_its_files_too(gptq):
    def method():
        from vllm.config import ModelConfig
        from vllm.plugins import load_general_plugins

        fake_operators()
        load_general_plugins()
        draft = gptq["act-order that the config denies"]
        return ModelConfig(str(draft), runner="draft", dtype="float16").quantization

    assert engines.run(method).value == "omniquant"


def test_what_would_load_and_be_wrong_is_refused(gptq, tmp_path_factory):
    def built(build):
        return build(tmp_path_factory.mktemp("case"))

    def damaged(source, suffix, value):
        def fill(tensors):
            tensors[next(name for name in tensors if name.endswith(suffix))].fill_(value)

        return built(lambda root: edited(source, root / "damaged", tensors=fill))

    v2, humming = built(packed(target="gptq_v2", sym=False)), {"quantization": "humming"}
    cases = {  # by what the message says
        "hadamard": (built(packed(PLAIN | {"rotation": "hadamard"})), {}),
        "input_shift": (built(with_tensors(packed(), {f"{O_PROJ}.input_shift": ONES})), {}),
        "are v1, not v2": (gptq["asymmetric"], humming),
        "are v2, not v1": (v2, {"quantization": "moe_wna16"}),
        "g_idx": (gptq["act-order that the config denies"], humming),
        "labelled symmetric": (gptq["asymmetry that the config denies"], humming),
        "layout is marlin": (gptq["Marlin"], humming),
        "NaN": (damaged(gptq["plain"], "norm.weight", torch.nan), {}),
        "zero": (damaged(FOLDERS["ct-w4"], "weight_scale", 0), {}),
        "download that stopped": (built(half_downloaded), {}),
        "only vLLM's own fp8": (built(fused_fp8_of_mimo), {"quantization": "quantdock"}),
    }
    chosen = engines.run(chosen_methods, cases | {"right": (v2, humming)}).value
    assert chosen.pop("right") == "humming"
    for words, outcome in chosen.items():
        assert re.match(f"[A-Z]\\w+\\(.*{words}", outcome.replace("\\'", "'")), outcome


def half_downloaded(root):
    folder = edited(FOLDERS["ct-w4"], root / "copy")
    data = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    return folder


def fused_fp8_of_mimo(root):
    """vLLM's loader sees a view in the model's dtype, and would take its rows for Q, K, V."""

    def fuse(tensors):
        block = "model.layers.0.self_attn"
        rows = torch.cat([tensors.pop(f"{block}.{x}_proj.weight") for x in "qkv"])
        tensors[f"{block}.qkv_proj.weight"] = rows.to(torch.float8_e4m3fn)
        tensors[f"{block}.qkv_proj.weight_scale_inv"] = torch.ones(6, 2)

    def relabel(config):
        settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        del config["rope_parameters"]
        config.update(model_type="mimo_v2_flash", quantization_config=settings)
        config.update(architectures=["MiMoV2FlashForCausalLM"])

    source = save_dense(tiny_model(num_hidden_layers=1, **WIDE), root / "dense")
    return edited(source, root / "mimo", tensors=fuse, config=relabel)


def test_no_other_loader_of_vllms_asks_whether_a_weight_is_fp8():
    """Such a loader takes the wrong branch for a view: see ``row_order.py``."""
    root = Path(find_spec("vllm").origin).parent / "model_executor" / "models"
    asks = re.compile(r"\b(loaded_weight|tensor)\.dtype (==|is|in) \(?torch\.float8_e4m3")
    found = {path.stem for path in root.rglob("*.py") if asks.search(path.read_text())}
    assert found <= {"mimo_v2", "mimo_v2_mtp", "llama4"}  # Llama 4 asks it of scales


def test_a_hub_model_that_its_config_leaves_to_vllm_is_not_fetched(tmp_path):
    """A rank's part of an expert may be one group, which only its tensors confirm."""
    cases = [(FOLDERS["ct-w4"], 1)]
    settings = Checkpoint(FOLDERS["ct-w4"]).config["quantization_config"]
    for inner, ranks in (512, 1), (512, 2), (512, 4), (128, 1):
        folder = tmp_path / f"{inner}-{ranks}"
        sizes = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": inner}
        MixtralConfig(
            architectures=["MixtralForCausalLM"], quantization_config=settings, **sizes
        ).save_pretrained(folder)
        cases.append((folder, ranks))

    def is_fetched(folder, ranks):
        from vllm import EngineArgs
        from vllm.config import ModelConfig

        from vllm_plugin.loading import sources
        from vllm_plugin.routing import decision

        fake_operators()
        with patch.object(decision, "route"):
            model = ModelConfig(str(folder), dtype="float16", skip_tokenizer_init=True)
        arguments = EngineArgs(str(folder), tensor_parallel_size=ranks)
        model.model, model.quantization = "someone/tiny", None
        with patch.object(sources, "checkpoint", return_value=None) as opened:
            decision.route(model, arguments)
        assert opened.called or model.quantization is None
        return opened.called

    fetched = engines.run(lambda: [is_fetched(*case) for case in cases]).value
    assert fetched == [False, False, False, True, True]


def test_a_hub_name_at_a_revision(tmp_path):
    """From a hub cache made here, with other weights at each of two revisions."""
    repository = tmp_path / "hub" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "snapshots").mkdir()
    for seed, revision in enumerate(["main", "3-bit"]):
        commit = str(seed) * 40
        (repository / "refs" / revision).write_text(commit)
        source = save_dense(tiny_model(seed=seed), tmp_path / revision)
        folder = quantize_folder(source, repository / "snapshots" / commit, bits=4 - seed)
    environment = EXACT | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}

    def use_that_cache():
        from huggingface_hub import constants

        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = environment["HF_HUB_CACHE"], True
        return scores_of(engines.load("someone/tiny", revision="3-bit", dtype="float32"))

    scores = engines.run(use_that_cache, env=environment).value
    assert scores.error(dequantized_model(folder)) < FLOAT32_ERROR
