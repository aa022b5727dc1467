"""Files in their makers' layouts, against dense twins that none of our readers made."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from quantdock import QuantdockError, load_model
from quantdock.checkpoint.read.architecture import check_against_model
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.read.stream import Assembler, PackedLayer
from quantdock.errors import CheckpointWarning
from tests import vendor_files
from tests.models import dequantized_model, prompt_logprobs
from tests.vendor_files import BUILDERS, PARAMS, change_config, save, twin_of

pytestmark = pytest.mark.filterwarnings("ignore:.*the config asks for")
TOKENS = list(range(3, 43))


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")


@pytest.fixture(scope="module", params=BUILDERS)
def folder(request, tmp_path_factory):
    return BUILDERS[request.param](tmp_path_factory.mktemp("vendor"))


def assert_is_the_twin(model, folder):
    expected = prompt_logprobs(AutoModelForCausalLM.from_pretrained(twin_of(folder)), TOKENS)
    torch.testing.assert_close(prompt_logprobs(model, TOKENS), expected, rtol=0, atol=1e-4)


def edit(folder, change, file="model.safetensors"):
    change(tensors := load_file(folder / file))
    save(tensors, folder, file)
    return folder


@pytest.mark.filterwarnings("error:.*(does not know|no place)")
def test_it_runs_packed_in_transformers(folder):
    model = load_model(folder, dtype="float32")
    assert_is_the_twin(model, folder)
    packed = check_against_model(Checkpoint(folder)).layers
    dense = {name.removesuffix(".weight") for name, _ in model.named_parameters()}
    assert packed and dense.isdisjoint(packed)
    assert not [name for name, each in model.named_parameters() if each.ndim == 3]


def test_it_converts_to_its_twin(folder):
    assert_is_the_twin(dequantized_model(folder), folder)


@pytest.mark.slow
def test_the_commands_take_it(folder, cli, tmp_path):
    assert cli("inspect", folder)[0] == 0
    (tmp_path / "text.txt").write_text(" ".join(str(n * 7919) for n in range(12)))
    arguments = "--baseline", twin_of(folder), "--text", tmp_path / "text.txt", "--json"
    code, output, error = cli("eval", folder, *arguments, "--dtype=float32")
    assert code == 0 and json.loads(output)["kl_divergence"] < 1e-6, error
    target = "--to=compressed-tensors", "--mixed-widths", "--verify"
    code, _, error = cli("convert", folder, *target, "-o", tmp_path / "out")
    if "dynamic" in Checkpoint(folder).config.get("quantization_config", ()):
        assert code and "in parts that are packed differently" in error
    else:
        assert code == 0, error
        assert_is_the_twin(load_model(tmp_path / "out", dtype="float32"), folder)


def test_a_stream_in_any_order_gives_each_layer_once(folder):
    checkpoint = check_against_model(Checkpoint(folder))
    (path,) = checkpoint.files.paths
    stored = list(load_file(path).items())
    order = torch.randperm(len(stored), generator=torch.Generator())
    assembler = Assembler(checkpoint, [path])
    items = list(assembler(stored[i] for i in order))
    assembler.check_nothing_is_half_read()
    assert sorted(name for name, _ in items) == sorted(
        [*checkpoint.layers, *checkpoint.dense_names]
    )
    for name, item in items:
        if isinstance(item, PackedLayer):
            decoded = torch.cat([weight.dequantize() for weight in item.weights()])
            assert torch.equal(decoded, checkpoint.dequantized(name))
        else:
            assert torch.equal(item, checkpoint.tensor(name))


@pytest.mark.parametrize("build", [vendor_files.gpt_oss, vendor_files.mistral_fp8])
def test_stock_transformers_reads_the_same_weights(build, tmp_path):
    """It decodes both on a CPU, to bfloat16."""
    from quantdock.modeling.loader import stock_from_pretrained

    ours = load_model(folder := build(tmp_path), dtype=torch.bfloat16, dequantize=True)
    theirs = stock_from_pretrained(type(ours), folder, dtype=torch.bfloat16).state_dict()
    for name, tensor in ours.state_dict().items():
        assert torch.equal(tensor, theirs[name].bfloat16()), name


@pytest.mark.parametrize("build", [vendor_files.in_parts, vendor_files.stored_fused])
@pytest.mark.parametrize("dense", ["proj", "k_proj"])
def test_some_or_all_of_the_layers_may_be_dense(build, dense, tmp_path):
    def pack(layer, weight):
        if layer.endswith(dense):
            return {f"{layer}.weight": weight}, weight
        return vendor_files.fp8("weight_scale")(layer, weight)

    folder = build(tmp_path, pack, None)
    assert_is_the_twin(load_model(folder), folder)


def test_gpt_oss_needs_no_label(tmp_path):
    change_config(folder := vendor_files.gpt_oss(tmp_path), quantization_config=None)
    assert_is_the_twin(load_model(folder), folder)


@pytest.mark.parametrize("build", [vendor_files.modelopt_fp8, vendor_files.fp8_without_config])
def test_from_pretrained_does_not_drop_the_scales(build, tmp_path):
    import quantdock.hf  # noqa: F401

    assert_is_the_twin(AutoModelForCausalLM.from_pretrained(folder := build(tmp_path)), folder)


def test_modelopts_file_does_not_overrule_a_later_quantizer(tmp_path):
    side_file = vendor_files.modelopt_fp8(tmp_path / "first") / "hf_quant_config.json"
    shutil.copy(side_file, folder := vendor_files.in_parts(tmp_path / "second"))
    assert Checkpoint(folder).spec.format == "gptq"


def test_a_vision_encoder_in_mistrals_layout_is_left_out_with_a_warning(tmp_path):
    tower = {"vision_encoder.ln_pre.weight": torch.ones(8)}
    folder = vendor_files.mistral_own(tmp_path)
    edit(folder, lambda tensors: tensors.update(tower), "consolidated.safetensors")
    with pytest.warns(CheckpointWarning, match="leaves out vision_encoder"):
        assert_is_the_twin(load_model(folder, dtype="float32"), folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"moe": {"num_experts": 8}}, "only vLLM reads moe"),
        ({"softmax_tanh_gating": 30.0}, "only vLLM reads softmax_tanh_gating"),
        ({"yarn": None}, "only vLLM reads llama_4_scaling"),
        ({"yarn": 3}, r"params\.json has a missing or invalid setting"),
        ({"n_kv_heads": 4}, r"shape of layer layers\.0\.attention\.wk"),
        ({"quantization": {"qformat_weight": "fp8_e5m2"}}, "fmt 'e5m2' is not supported"),
    ],
)
def test_params_that_would_be_misread_are_refused(changes, cause, tmp_path):
    folder = vendor_files.mistral_own(tmp_path)
    (folder / "params.json").write_text(json.dumps(PARAMS | changes))
    with pytest.raises(QuantdockError, match=cause):
        load_model(folder)


STACK, ATTENTION = "model.layers.1.mlp.experts.down_proj", "model.layers.0.self_attn"


def lose(start):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(start)]


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name])})


def swap_q_and_k(tensors):
    for name in [name for name in tensors if name.startswith(f"{ATTENTION}.q_proj")]:
        other = name.replace("q_proj", "k_proj")
        tensors[name], tensors[other] = tensors[other], tensors[name]


@pytest.mark.parametrize(
    ("build", "damage", "cause"),
    [
        (vendor_files.gpt_oss, lose(f"{STACK}_scales"), "down_proj_scales is missing"),
        (vendor_files.gpt_oss, lose(f"{STACK}_blocks"), "down_proj_scales"),
        (vendor_files.gpt_oss, change(f"{STACK}_scales", lambda t: t[:3]), "one scale for each"),
        (vendor_files.gpt_oss, change(f"{STACK}_scales", lambda t: t | 255), "NaN or infinity"),
        (vendor_files.stacked_fp8, lose(f"{STACK}_scale_inv"), "no weight_scale"),
        (vendor_files.stacked_fp8, change(f"{STACK}_scale_inv", lambda t: t[:3]), "4 experts"),
        (vendor_files.in_parts, lose(f"{ATTENTION}.v_proj"), r"qkv_proj\.weight is missing"),
        (vendor_files.in_parts, swap_q_and_k, r"shape of layer .*q_proj"),
        (vendor_files.stored_fused, lose(f"{ATTENTION}.qkv_proj.bias"), r"k_proj\.bias .*missing"),
        (
            vendor_files.stored_fused,
            change(f"{ATTENTION}.qkv_proj.scales", lambda t: t[:, :128]),
            "qkv_proj",
        ),
        (vendor_files.fp8_without_config, lose(f"{ATTENTION}.o_proj.weight_"), "no weight_scale"),
    ],
)
def test_damage_is_refused_by_name(build, damage, cause, tmp_path):
    with pytest.raises(QuantdockError, match=cause):
        load_model(edit(build(tmp_path), damage))


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_algo": "W4A16_AWQ", "group_size": 128},
        {"quant_algo": "NVFP4_AWQ"},
        {"quant_algo": "NVFP4", "group_size": 32},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}}},
    ],
)
def test_modelopts_other_algorithms_are_refused_by_name(stated, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    with pytest.raises(QuantdockError, match=r"(W4A16_AWQ|NVFP4\w*) .*is not supported"):
        Checkpoint(tmp_path)
