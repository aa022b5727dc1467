"""Which method vLLM ends up with. Only the presence of its quantized operators is simulated."""

import pytest
import torch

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


def gemv_config(root):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    return dense(**settings, version="gemv")(root)


O_PROJ = "model.layers.0.self_attn.o_proj"
FP8 = {
    f"{O_PROJ}.weight": torch.ones(256, 256).to(torch.float8_e4m3fn),
    f"{O_PROJ}.weight_scale_inv": torch.ones(2, 2),
}


def published(name):
    return lambda root: FOLDERS[name]


AWQ = packed(target="awq", sym=False)
CASES = {  # the folder, the engine's options, and the method that should result
    "dense": (dense(), {}, None),
    "dense on the hub": (lambda root: SMOL, {"revision": "main"}, None),
    "dense with a stale config": (dense(bits=4, group_size=128), {}, None),
    "another method": (dense(quant_method="fp8", activation_scheme="dynamic"), {}, "fp8"),
    "plain GPTQ": (packed(), {}, "auto_gptq"),
    "plain GPTQ, 8 bits": (packed(bits=8), {"quantization": "gptq"}, "auto_gptq"),
    "plain GPTQ, one dense layer": (packed(per_layer={"o_proj": None}), {}, "auto_gptq"),
    "plain GPTQ on two ranks": (packed(), {"tensor_parallel_size": 2}, "auto_gptq"),
    "plain AWQ": (AWQ, {}, "awq"),
    "a rival by name": (packed(bits=3), {"quantization": "humming"}, "humming"),
    "ours by name": (packed(), {"quantization": "omniquant"}, "omniquant"),
    "awq_ipex by name": (AWQ, {"quantization": "awq_ipex"}, "awq_ipex"),
    "3 bits": (packed(bits=3), {}, "omniquant"),
    "2 bits, asked for as gptq": (packed(bits=2), {"quantization": "gptq"}, "omniquant"),
    "asymmetric": (packed(sym=False), {}, "omniquant"),
    "act-order": (packed(act_order=True), {}, "omniquant"),
    "v2": (packed(target="gptq_v2"), {}, "omniquant"),
    "3 bits in one layer": (packed(per_layer={"o_proj": {"bits": 3}}), {}, "omniquant"),
    "fused parts differ": (packed(per_layer={"k_proj": {"bits": 8}}), {}, "omniquant"),
    "packed embedding": (packed(embeddings=True), {}, "omniquant"),
    "a short last group": (packed(shape={"intermediate_size": 576}), {}, "omniquant"),
    "a group on two ranks": (
        packed(shape={"hidden_size": 256, "intermediate_size": 896}),
        {"tensor_parallel_size": 2},
        "omniquant",
    ),
    "float32": (packed(), {"dtype": "float32"}, "omniquant"),
    "act-order that the config denies": (packed(PLAIN, act_order=True), {}, "omniquant"),
    "asymmetry that the config denies": (packed(PLAIN, sym=False), {}, "omniquant"),
    "leftover tensors": (with_leftovers(packed()), {}, "omniquant"),
    "leftover tensors, dense": (with_leftovers(dense()), {}, "omniquant"),
    "FP8 beside it": (with_tensors(packed(per_layer={"o_proj": None}), FP8), {}, "omniquant"),
    "settings in tensors": (
        with_tensors(packed(), {"gptq_bits": torch.tensor([4])}),
        {},
        "omniquant",
    ),
    "gptq_p": (packed(PLAIN | {"checkpoint_format": "gptq_p"}, target="gptq_v2"), {}, "omniquant"),
    "no config": (packed({}), {}, "omniquant"),
    "only bits and group size": (packed({"bits": 4, "group_size": 128}), {}, "omniquant"),
    "quoted numbers": (packed(PLAIN | {"bits": "4"}), {}, "omniquant"),
    "labelled omniquant": (packed(PLAIN | {"quant_method": "OmniQuant"}), {}, "omniquant"),
    "only a side file": (side_file_only, {}, "omniquant"),
    "only a side file, dummy": (side_file_only, {"load_format": "dummy"}, "omniquant"),
    "Marlin": (packed(target="marlin"), {}, "omniquant"),
    "Marlin's own label": (
        packed({"quant_method": "marlin", "group_size": 128}, target="marlin"),
        {"quantization": "marlin"},
        "omniquant",
    ),
    "GEMV": (gemv_config, {"load_format": "dummy"}, "awq-ipex"),
    "RotorQuant": (packed(target="rotorquant"), {}, "rotorquant"),
    "compressed-tensors": (published("ct-w4"), {}, "compressed-tensors"),
    "the same, by our flag": (published("ct-w4"), {"quantization": "quantdock"}, "quantdock"),
    "plain GPTQ, by our flag": (packed(), {"quantization": "quantdock"}, "quantdock"),
    "quantized activations": (published("ct-fp8-static"), {}, "compressed-tensors"),
    "actorder: group": (published("ct-old-actorder"), {}, "quantdock"),
    "a byte for each weight": (published("ct-old-widths"), {}, "quantdock"),
    "an older packing": (published("ct-old-packed-widths"), {}, "quantdock"),
    "AutoRound": (published("ar-w4-gptq"), {}, "inc"),
    "asymmetric AutoRound": (published("ar-w3-asymmetric"), {}, "quantdock"),
}
WITHOUT_OPERATORS = {
    "dense": None,
    "plain GPTQ": "omniquant",
    "plain AWQ": "awq-ipex",
    **dict.fromkeys(["compressed-tensors", "quantized activations", "AutoRound"], "quantdock"),
}


def chosen_methods(cases, has_operators):
    from vllm import EngineArgs

    if has_operators:
        torch.ops._C.cpu_gemm_wna16 = None
    chosen = {}
    for name, (folder, options) in cases.items():
        try:
            arguments = EngineArgs(str(folder), **{"dtype": "float16", **options})
            chosen[name] = arguments.create_model_config().quantization
        except Exception as error:
            chosen[name] = repr(error)
    return chosen


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {
        name: (build(tmp_path_factory.mktemp("claim")), options)
        for name, (build, options, _) in CASES.items()
    }


def test_claims_exactly_what_vllm_would_refuse_or_misread(cases):
    expected = {name: method for name, (_, _, method) in CASES.items()}
    assert engines.run(chosen_methods, cases, True).value == expected


def test_claims_every_format_where_vllm_has_no_operators(cases):
    some = {name: cases[name] for name in WITHOUT_OPERATORS}
    assert engines.run(chosen_methods, some, False).value == WITHOUT_OPERATORS


def test_what_vllm_would_misread_and_we_cannot_read_is_refused(tmp_path_factory):
    builds = {
        "hadamard": packed(PLAIN | {"rotation": "hadamard"}),
        "input_shift": with_tensors(packed(), {f"{O_PROJ}.input_shift": torch.ones(256)}),
    }
    cases = {name: (build(tmp_path_factory.mktemp("claim")), {}) for name, build in builds.items()}
    for name, outcome in engines.run(chosen_methods, cases, True).value.items():
        assert outcome.startswith(("MisreadFormat", "QuantdockError")) and name in outcome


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
