"""Tiny models in the real TGI, in this process, against Transformers on the dequantized weights."""

import json
import multiprocessing.connection
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from quantdock.errors import QuantdockError
from quantdock.layers.embedding import QuantEmbedding
from quantdock.layers.linear import QuantLinear
from tests import awq_layouts, models
from tests.golden_layers import GOLDEN
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.plan.gemmas import overflowing
from tests.quantize.tiny import quantize
from tests.tgi_layers import real
from tests.tgi_layers.layers import (
    LAYERS,
    edit_config,
    edit_tensors,
    inputs,
    open_layer,
    relative_error,
)
from tgi_layers import patches, planning
from tgi_layers.models import OWN_MODEL_TYPES

pytestmark = [pytest.mark.engine, real.needs_server]

TOLERANCE = 0.02  # float16; one wrong layer costs these models about 0.5
LAYER = "model.layers.1.mlp.up_proj"
GATED = {"intermediate_size": 256, "num_key_value_heads": 2}
NO_WINDOW = {"sliding_window": 256}  # TGI's windows are one token wider than Transformers'
MORE_FAMILIES = {
    "cohere": GATED,
    "gemma": GATED | {"head_dim": 32, "tie_word_embeddings": True},
    "gpt2": {"tie_word_embeddings": True},
    "gpt_neox": {"intermediate_size": 256},
    "granite": GATED | {"logits_scaling": 0.5, "attention_multiplier": 0.3},
    "olmo2": GATED,
    "phi3": GATED,
    "stablelm": GATED,
    "starcoder2": GATED | {"mlp_type": "default", "norm_type": "layer_norm"},
}


@pytest.fixture(autouse=True)
def exact_arithmetic(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
    with mock.patch.dict(models._FAMILIES, MORE_FAMILIES):
        yield


def quantized(scratch, family="llama", config=None, **options):
    dense = save_dense(tiny_model(family, **(config or {})), scratch / "dense")
    return quantize_folder(dense, scratch / "packed", **options)


def error_of(folder, quantize=None):
    """With the number of packed modules in the model, which shows who loaded it."""
    model = real.load(folder, quantize)
    packed = sum(isinstance(module, QuantLinear) for module in model.model.modules())
    return real.run(model).error(dequantized_model(folder)), packed


def test_we_know_tgis_own_model_types():
    listed = {entry.value["type"] for entry in real.import_models().ModelType}
    assert listed - {"llama4"} == set(OWN_MODEL_TYPES)  # TGI hands that one to Transformers


@pytest.mark.parametrize("case", LAYERS)
def test_the_four_cuts_match_the_whole_layer_on_two_ranks(case, tmp_path):
    real.import_models()
    from text_generation_server.layers import get_linear
    from text_generation_server.utils.dist import FakeGroup
    from text_generation_server.utils.weights import Weights

    from tgi_layers.loader import Loader

    checkpoint, name = open_layer(case, tmp_path)
    dense = checkpoint.weight(name).dequantize()
    x, row_shares = inputs(dense.shape[1]), []
    whole = x @ dense.T
    for rank in 0, 1:
        loader = Loader(checkpoint)
        weights = Weights([], torch.device("cpu"), torch.float32, FakeGroup(rank, 2), loader)
        loader.attach(weights)
        half, quarters = whole.chunk(2, 1)[rank], whole.chunk(4, 1)
        for cut, expected in [
            (weights.get_weights(name), whole),
            (weights.get_weights_col_packed_gate_up(name), torch.cat(quarters[rank::2], 1)),
            (weights.get_multi_weights_col([name, name], 0), torch.cat([half, half], 1)),
        ]:
            assert relative_error(get_linear(cut, None)(x), expected) < 1e-4
        row_shares.append(get_linear(weights.get_weights_row(name), None)(x.chunk(2, 1)[rank]))
    assert relative_error(sum(row_shares), whole) < 1e-4


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("cohere", {}),
        ("gemma", {}),
        ("gemma2", NO_WINDOW),
        ("gemma3", NO_WINDOW),
        ("gpt_neox", {}),
        ("granite", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {}),
        ("opt", {}),
        ("phi3", {}),
        ("qwen2", {}),
        ("starcoder2", {}),
    ],
)
def test_tgis_own_models(family, config, tmp_path):
    error, packed = error_of(quantized(tmp_path, family, config, bits=3))
    assert error < TOLERANCE
    assert packed == (12 if family == "opt" else 8)


@pytest.mark.parametrize("family", ["olmo2", "qwen3", "stablelm"])
def test_models_that_tgi_runs_on_transformers(family, tmp_path):
    error, packed = error_of(quantized(tmp_path, family, target="rotorquant"))
    assert error < TOLERANCE
    assert packed == 14


def test_transformers_attention_scale_reaches_tgis_attention(tmp_path):
    folder = quantized(tmp_path, "granite", bits=3)
    with mock.patch.object(real.import_models(), "FLASH_ATTENTION", False):
        assert error_of(folder)[0] < TOLERANCE


def test_a_model_that_tgi_runs_on_transformers_is_never_sharded_or_random(tmp_path, monkeypatch):
    folder = quantized(tmp_path, "qwen3", target="rotorquant")
    rows = [row for row in patches.WHILE_WE_LOAD if "from_pretrained" not in row.target]
    unpatched = mock.patch.object(patches, "WHILE_WE_LOAD", rows)
    with unpatched, pytest.raises(QuantdockError, match="without its packed weights"):
        real.load(folder)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(QuantdockError, match=r"qwen3 on Transformers.*--num-shard 1"):
        real.load(folder)


@pytest.mark.parametrize("family", ["llama4", "m2m_100"])
def test_fallbacks_that_we_cannot_serve_are_refused_by_name(family, tmp_path):
    folder = quantized(tmp_path, bits=3)
    edit_config(folder, {"model_type": family})
    with pytest.raises(QuantdockError, match=f"no way to load a quantized {family}"):
        real.load(folder)


def test_gpt2_whose_matrices_tgi_would_transpose(tmp_path):
    dense = save_dense(tiny_model("gpt2"), tmp_path / "dense")

    def as_linear(tensors):
        tensors.update(
            {k: v.T.contiguous() for k, v in tensors.items() if ".c_" in k and v.ndim == 2}
        )

    edit_tensors(dense, as_linear)
    error, packed = error_of(quantize_folder(dense, tmp_path / "q", per_layer={r"\.c_": {}}))
    assert error < TOLERANCE
    assert packed == 8


@pytest.mark.parametrize(
    ("options", "quantize"),
    [
        ({"bits": 2, "target": "gptq_v2"}, None),
        ({"bits": 8, "group_size": -1}, "gptq"),
        ({"act_order": True}, "omniquant"),
        ({"target": "awq"}, "awq-ipex"),
        ({"sym": True}, "quantdock"),
        ({"target": "rotorquant", "bits": 3, "rotation": "rotor"}, "rotorquant"),
        ({"per_layer": {"k_proj": None, "v_proj": {"bits": 8}, "up": {"act_order": True}}}, None),
        ({"lm_head": True, "embeddings": True}, None),
    ],
)
def test_formats_and_mixed_layers(options, quantize, tmp_path):
    folder = quantized(tmp_path, "qwen2", **options)
    assert error_of(folder, quantize)[0] < TOLERANCE


def test_marlin_on_any_device(tmp_path):
    wide = {"hidden_size": 256, "num_key_value_heads": 4}
    folder = quantized(tmp_path, config=wide, target="marlin", group_size=128)
    assert error_of(folder, "omniquant")[0] < TOLERANCE


@pytest.mark.parametrize("version", awq_layouts.VERSIONS)
def test_other_awq_layouts(version, tmp_path):
    folder, twin = awq_layouts.model_and_twin(tmp_path, version)
    assert real.run(real.load(folder, None)).error(dequantized_model(twin)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", NO_WINDOW),
        ("granite", {"embedding_multiplier": 3.0}),
        ("opt", {}),
    ],
)
def test_an_embedding_stays_packed_even_where_tgi_scales_it(family, config, tmp_path):
    folder = quantized(tmp_path, family, config, embeddings=True)
    model = real.load(folder)
    assert sum(isinstance(module, QuantEmbedding) for module in model.model.modules()) == 1
    assert real.run(model).error(dequantized_model(folder)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "tied", "method"),
    [
        ("llama", True, "omniquant"),
        ("qwen2", False, "rotorquant"),
        ("gemma", True, "omniquant"),
        ("olmo2", True, "rtn"),  # on Transformers
        ("mixtral", False, "omniquant"),
    ],
)
def test_our_own_packed_tables_stay_packed(family, tied, method, tmp_path):
    dense = save_dense(tiny_model(family, tie_word_embeddings=tied), tmp_path / "dense")
    quantize(dense, tmp_path / "out", method=method, head_bits=4, embedding_bits=4, samples=4)
    model = real.load(tmp_path / "out")
    assert not [name for name, p in model.model.named_parameters() if p.shape == (256, 128)]
    assert real.run(model).error(dequantized_model(tmp_path / "out")) < TOLERANCE


def speculating(folder):
    """TGI fixes its attention at import. IPEX 2.7's default one crashes on any speculation."""
    real.ENVIRONMENT["ATTENTION"] = "paged"
    model = real.load(folder)
    return model.speculate, real.run(model)


def test_a_medusa_speculator_drafts_for_a_packed_model(tmp_path):
    folder, medusa = quantized(tmp_path, bits=3, lm_head=True), tmp_path / "medusa"
    config = {"medusa_num_heads": 1, "medusa_num_layers": 1, "base_model_name_or_path": str(folder)}
    shapes = {"0.0.linear.weight": (128, 128), "0.0.linear.bias": (128,), "0.1.weight": (256, 128)}
    medusa.mkdir()
    (medusa / "config.json").write_text(json.dumps(config))
    heads = {name: torch.full(shape, 0.01) for name, shape in shapes.items()}
    save_file(heads, medusa / "medusa_lm_head.safetensors")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        speculated, generation = pool.submit(speculating, medusa).result()
    assert speculated == 1 and generation.error(dequantized_model(folder)) < TOLERANCE


@pytest.mark.parametrize("name", sorted(os.listdir(GOLDEN / "checkpoints")))
def test_folders_as_omniquant_itself_saves_them(name, tmp_path):
    folder = shutil.copytree(GOLDEN / "checkpoints" / name, tmp_path / name)
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    for file in save_dense(tiny_model(vocab_size=vocabulary), tmp_path / "dense").glob("*token*"):
        shutil.copy(file, folder)
    error, packed = error_of(folder)
    assert error < TOLERANCE
    assert packed


@pytest.mark.skipif(torch.cuda.is_available(), reason="IPEX runs on the CPU")
def test_awq_on_ipex_adds_each_bias_once(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "ipex")
    folder = quantized(tmp_path, "qwen2", target="awq")
    edit_tensors(folder, lambda all_: [t.mul_(5) for k, t in all_.items() if k.endswith("bias")])
    model = real.load(folder, "awq-ipex", "bfloat16")
    assert {m.kernel for m in model.model.modules() if isinstance(m, QuantLinear)} == {"ipex"}
    assert real.run(model).error(dequantized_model(folder)) < 0.05


def test_tgi_loads_its_own_checkpoints_as_before(tmp_path):
    folder = quantized(tmp_path, bits=3)
    real.load(folder)
    assert error_of(tmp_path / "dense")[1] == 0
    plain = real.load(quantize_folder(tmp_path / "dense", tmp_path / "plain"), dtype=None)
    assert plain.quantize == "gptq"


def test_a_byte_order_mark_a_null_a_stray_file_and_an_odd_path(tmp_path):
    folder = quantized(tmp_path)
    reference = dequantized_model(folder)
    shutil.copy(tmp_path / "dense" / "model.safetensors", folder / "backup.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert (
        real.run(real.load(folder.rename(tmp_path / "modèle 4 bits"))).error(reference) < TOLERANCE
    )


def drop_layer(tensors):
    for name in [name for name in tensors if name.startswith(LAYER)]:
        del tensors[name]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_layer, f"layer {LAYER} is missing"),
        (lambda all_: all_.pop(f"{LAYER}.qzeros"), f"{LAYER}.qzeros is missing"),
        (lambda all_: all_.pop("model.norm.weight"), "model.norm.weight does not exist"),
        (lambda all_: all_[f"{LAYER}.scales"][0].fill_(torch.nan), f"{LAYER}: .*(NaN|finite)"),
        (lambda all_: all_[f"{LAYER}.g_idx"].fill_(-1), f"{LAYER}: .*g_idx"),
        (lambda all_: all_.update({f"{LAYER}.bias": torch.ones(256)}), f"{LAYER}.bias is not zero"),
        (lambda all_: all_["model.norm.weight"].fill_(1e5), "norm.weight is beyond float16"),
        ({"intermediate_size": 512}, r"_proj.weight is \[.*config.json says \[.*512"),
        ({"num_hidden_layers": 1, "model_type": "mistral"}, "no place for model.layers.1"),
    ],
)
def test_damage_is_refused_at_load_by_name(damage, message, tmp_path):
    folder = quantized(tmp_path)
    if callable(damage):
        edit_tensors(folder, damage)
    else:
        edit_config(folder, damage)
    with pytest.raises((QuantdockError, RuntimeError), match=message):
        real.load(folder, "omniquant")


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 3},
        {"target": "awq"},
        {"target": "rotorquant"},
        {"per_layer": {r"\.gate$": {"bits": 8}}},
    ],
)
def test_mixtral_keeps_its_experts_packed(options, tmp_path):
    from quantdock.layers.experts import QuantExperts

    folder = quantized(tmp_path, "mixtral", **options)
    model = real.load(folder)
    assert sum(isinstance(module, QuantExperts) for module in model.model.modules()) == 2
    assert real.run(model).error(dequantized_model(folder)) < TOLERANCE


def test_mixtral_with_a_dense_expert(tmp_path):
    folder = quantized(tmp_path, "mixtral", per_layer={r"experts\.1\.": None})
    assert error_of(folder)[0] < TOLERANCE


def test_deepseek_v3_routing_is_refused_by_name():
    real.import_models()
    from tgi_layers.moe import RoutedLayer

    with pytest.raises(QuantdockError, match=r"mlp\.experts: sigmoid routing"):
        RoutedLayer(prefix="mlp.experts", weights=None, n_experts=8, scoring_func="sigmoid")


def with_adapter(base, folder, targets):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=16, target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(dequantized_model(base), config).eval()
    adapted.save_pretrained(folder)
    return adapted


def test_a_lora_adapter_matches_peft(tmp_path):
    folder = quantized(tmp_path, bits=3)
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    adapted = with_adapter(folder, tmp_path / "adapter", targets)
    adapters = f"tuned={tmp_path / 'adapter'}"
    if torch.__version__ < "2.8" and not torch.cuda.is_available():
        with pytest.raises(QuantdockError, match=r"LoRA needs IPEX 2\.8"):
            real.load(folder, adapters=adapters)
        pytest.skip("TGI's LoRA needs IPEX 2.8 on a CPU")
    model = real.load(folder, adapters=adapters)
    tuned, base = real.run(model, adapter="tuned"), dequantized_model(folder)
    assert tuned.error(adapted) < TOLERANCE
    assert tuned.error(base) > 10 * TOLERANCE
    assert real.run(model).error(base) < TOLERANCE


@pytest.mark.parametrize("family", ["mixtral", "qwen3"])
def test_lora_is_refused_where_tgi_has_none(family, tmp_path):
    with pytest.raises(QuantdockError, match=f"no LoRA for {family}"):
        real.load(quantized(tmp_path, family, bits=3), adapters=f"tuned={tmp_path}")


def test_the_soft_cap_is_applied(tmp_path):
    config = NO_WINDOW | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}
    folder = quantized(tmp_path, "gemma2", config, bits=3)
    generation = real.run(real.load(folder))
    assert generation.error(dequantized_model(folder)) < TOLERANCE
    edit_config(folder, {"attn_logit_softcapping": None})
    assert generation.error(dequantized_model(folder)) > 10 * TOLERANCE


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_gemma_that_overflows_float16_is_guarded(family, packed, tmp_path):
    folder = save_dense(overflowing(family, **NO_WINDOW), tmp_path / "dense")
    folder = quantize_folder(folder, tmp_path / "packed", bits=3) if packed else folder
    reference = dequantized_model(folder)
    with mock.patch.object(planning, "apply_overflow_guard"):
        assert real.run(real.load(folder)).logprobs.isnan().any()
    in_bfloat16 = real.run(real.load(folder, dtype="bfloat16")).error(reference)
    assert real.run(real.load(folder)).error(reference) < min(in_bfloat16, TOLERANCE)


def generate_on_rank(rank, folders, scratch):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    # TGI asks for oneCCL on a CPU, unless a process group is already there.
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    results = [real.run(real.load(folder, sharded=True)) for folder in folders]
    torch.save(results, Path(scratch, f"rank{rank}"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="joins the ranks through Gloo")
def test_two_shards_match_transformers(tmp_path):
    # With groups of 128, one lies on both ranks. Gloo cannot gather a dense head in TGI's way,
    # and TGI does not split one whose size is odd.
    uneven = {"intermediate_size": 896, "vocab_size": 255}
    wide = uneven | {"hidden_size": 256, "num_key_value_heads": 4, "intermediate_size": 768}
    cases = [
        (
            "llama",
            uneven | {"vocab_size": 256},
            {"bits": 3, "group_size": 128, "act_order": True, "lm_head": True},
        ),
        ("qwen2", uneven, {"target": "awq", "group_size": 128}),
        ("phi3", uneven, {"target": "rotorquant", "group_size": 128}),
        ("llama", wide, {"target": "marlin", "group_size": 128}),
        ("gpt_neox", uneven, {"bits": 2}),
        ("mixtral", uneven, {"bits": 3, "group_size": 128}),
    ]
    folders = [
        quantized(tmp_path / str(i), family, config, **options)
        for i, (family, config, options) in enumerate(cases)
    ]
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=generate_on_rank, args=(i, folders, tmp_path)) for i in (0, 1)]
    for process in ranks:
        process.start()
    multiprocessing.connection.wait([process.sentinel for process in ranks], 900)
    for process in ranks:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    for folder, generation in zip(
        folders, torch.load(tmp_path / "rank0", weights_only=False), strict=True
    ):
        assert generation.error(dequantized_model(folder)) < TOLERANCE, folder
