"""``--target``, against the engines themselves. Real kernels are in ``tests/gpu``."""

import json

import pytest
import torch
from safetensors.torch import load_file

from quantdock import QuantdockError, load_model
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from quantdock.quantize import driver
from quantdock.quantize.recipe_file import load_recipe
from tests import engines
from tests.checkpoint.test_convert import in_stock_transformers
from tests.conformance.tiny import tiny
from tests.models import (
    dequantized_model,
    prompt_logprobs,
    quantize_folder,
    save_dense,
    save_tokenizer,
    tiny_model,
)
from tests.quantize.tiny import TOKENS, quantize, slow
from vllm_plugin.routing.vllm_alone import checkpoint_refusal, refusal

ODD = {"intermediate_size": 192, "num_hidden_layers": 1}  # no multiple of the usual group


def made(source, output, **settings):
    settings = {"method": "rtn", "group_size": None, "held_out": 1} | settings
    return quantize(source, output, calibration=__file__, **settings)


def weight_bytes(folder):
    return (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"size": 340_000}),
        ("mixtral", {"bits": 3}),
        *slow(
            ("gemma2", {"method": "omniquant", "bits": 2}),
            ("opt", {"method": "awq"}),
            ("mixtral", {"method": "omniquant", "bits": 3, "distill": 1024}),
            ("llama", {"method": "omniquant", "bits": 3, "distill": 1024}),
            ("qwen3", {"group_size": -1, "layers": [{"match": "o_proj", "skip": True}]}),
        ),
    ],
    ids=str,
)
def test_stock_transformers_gives_our_numbers(dense, tmp_path, family, settings):
    made(dense(family, **ODD), tmp_path, target="transformers", **settings)
    found = prompt_logprobs(in_stock_transformers(tmp_path), TOKENS)
    expected = prompt_logprobs(dequantized_model(tmp_path), TOKENS)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2)
    assert weight_bytes(tmp_path) <= settings.get("size", 1e9)


@pytest.mark.slow
def test_stacked_experts_are_split_only_for_families_that_read_them_so(tmp_path):
    for architecture in "Qwen3MoeForCausalLM", "GptOssForCausalLM":
        tiny(architecture).save_pretrained(tmp_path / architecture, save_original_format=False)
        save_tokenizer(tmp_path / architecture, 256)
    with pytest.raises(QuantdockError, match="experts stacked"):
        made(tmp_path / "GptOssForCausalLM", tmp_path / "out", target="transformers")
    made(tmp_path / "Qwen3MoeForCausalLM", tmp_path / "out", target="transformers")
    found = prompt_logprobs(in_stock_transformers(tmp_path / "out"), TOKENS)
    expected = prompt_logprobs(load_model(tmp_path / "out", dequantize=True), TOKENS)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2)


def test_one_scheme_is_the_largest_that_fits(dense, tmp_path):
    source = dense(**ODD)
    made(source, tmp_path / "wide", target="transformers", bits=4, group_size=64)
    made(
        source, tmp_path / "fitted", target="transformers", size=weight_bytes(tmp_path / "wide") - 1
    )
    assert {each[:2] for each in Checkpoint(tmp_path / "fitted").layers.values()} == {(3, 32)}


def without_our_loader(folder):
    """vLLM's own config, layers and loaders. Only the GPU's kernel is stood in for."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from vllm.model_executor.kernels import linear
    from vllm.platforms import PlatformEnum

    from vllm_plugin.cpu import platform
    from vllm_plugin.routing import decision

    class Plain(linear.MPLinearKernel):
        get_min_capability = classmethod(lambda cls: 0)
        can_implement = classmethod(lambda cls, config: (True, None))

        def process_weights_after_loading(self, layer):
            words, scales, zeros = self._get_weight_params(layer)
            bits, (inputs, _) = self.config.weight_type.size_bits, self.config.full_weight_shape
            levels = unpack_from_int32(words.data, bits, (len(words), inputs)).float()
            levels = levels.unflatten(1, (scales.shape[1], -1))
            if zeros is not None:
                levels -= unpack_from_int32(zeros.data, bits, scales.shape, packed_dim=0)[..., None]
            self.matrix = (levels * scales.data[..., None]).flatten(1)

        def apply_weights(self, layer, x, bias=None):
            return torch.nn.functional.linear(x, self.matrix, bias)

    linear._POSSIBLE_KERNELS[PlatformEnum.CPU] = linear._POSSIBLE_KERNELS[PlatformEnum.OOT] = [
        Plain
    ]
    decision.route = platform._check_supported = lambda *_: None
    llm = engines.load(folder, dtype="float32")
    assert llm.model_config.quantization == "compressed-tensors"
    return engines.prompt_logprobs(llm, TOKENS)


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("family", ["llama", "mistral", "phi3", "qwen2", "qwen3", "gemma2"])
def test_vllms_own_loader_gives_our_numbers(dense, tmp_path, family):
    size, has_head = 340_000, family != "gemma2"
    made(dense(family, intermediate_size=192), tmp_path, target="vllm", size=size)
    layers = Checkpoint(tmp_path).layers
    assert len({layer.bits for layer in layers.values()}) > 1
    assert ("lm_head" in layers) == has_head and 0.97 * size < weight_bytes(tmp_path) <= size
    found = engines.run(without_our_loader, tmp_path).value
    expected = prompt_logprobs(dequantized_model(tmp_path), TOKENS)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2)


def test_for_vllm_a_blocks_experts_share_one_scheme(dense, tmp_path):
    made(dense("mixtral", **ODD), tmp_path, target="vllm", size=700_000)
    layers = Checkpoint(tmp_path).layers
    # There is room for 8 bits, which vLLM's experts take only without zero points.
    assert {layer[:2] for name, layer in layers.items() if "experts" in name} == {(4, 32)}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"bits": 8}, "zero points"), ({"per_layer": {"w2": {"bits": 3}}}, "one width")],
)
def test_an_export_with_other_experts_is_not_left_to_vllm(dense, tmp_path, settings, reason):
    packed = quantize_folder(dense("mixtral", **ODD), tmp_path / "packed", **settings)
    convert(Checkpoint(packed), "compressed-tensors", tmp_path / "out", mixed_widths=True)
    assert reason in checkpoint_refusal(Checkpoint(tmp_path / "out"))


def test_experts_of_one_group_are_neither_written_for_vllm_nor_left_to_it(dense, tmp_path):
    source = dense("mixtral", hidden_size=256, intermediate_size=128, num_hidden_layers=1)
    report = made(source, tmp_path / "out", target="vllm", held_out=0)
    assert report.refusals_of_engines_alone["vLLM"] is None
    written = Checkpoint(tmp_path / "out")
    assert written.group_sizes == [64]
    assert "one group" in refusal(written.config["quantization_config"], written, expert_ranks=2)
    other = quantize_folder(source, tmp_path / "other", group_size=128, sym=True)
    assert "one group" in checkpoint_refusal(Checkpoint(other))


def test_scales_are_stored_as_the_engine_will_hold_them(tmp_path):
    source = save_dense(tiny_model("mixtral", **ODD).bfloat16(), tmp_path / "dense")
    made(source, tmp_path / "out", target="vllm", bits=8, held_out=0)
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert {t.dtype for name, t in tensors.items() if name.endswith("_scale")} == {torch.bfloat16}
    assert not [name for name in tensors if name.endswith("zero_point")]


@pytest.mark.parametrize(
    ("family", "settings", "description"),
    [
        ("llama", {}, "4-bit, group 64"),
        ("llama", {"size": 500_000}, "8-bit, group 32"),
        ("mixtral", {}, "4-bit, group 64"),
    ],
)
def test_tgis_own_rules_pass_it(dense, tmp_path, family, settings, description):
    report = made(dense(family, **ODD), tmp_path, target="tgi", **settings)
    assert report.refusals_of_engines_alone["TGI"] is None
    assert description in Checkpoint(tmp_path).describe()


def test_the_cards_recipe_makes_the_same_model(dense, tmp_path):
    made(dense(**ODD), tmp_path / "first", target="vllm")
    recipe = json.loads((tmp_path / "first/config.json").read_text())["quantization_config"]
    made(dense(**ODD), tmp_path / "again", **recipe["meta"]["recipe"])
    first, again = (tmp_path / name / "model.safetensors" for name in ("first", "again"))
    assert first.read_bytes() == again.read_bytes()


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("llama", "--target sglang", "'vllm', 'transformers' or 'tgi'"),
        ("llama", "--target vLLM --method rotorquant", "cannot read RotorQuant"),
        ("llama", "--target vllm --embedding-bits 4", "drop --embedding-bits"),
        ("llama", "--target vllm --group-size 96", "groups of 96"),
        ("llama", "--target transformers --bits 3.5", "one width"),
        ("llama", "--target transformers --recipe mixed", "one width"),
        ("llama", "--target tgi --bits 3", "--bits 4 or 8"),
        ("llama", "--target tgi --head-bits 4", "drop --head-bits"),
        ("gemma2", "--target vllm --head-bits 4", "drop --head-bits"),
        ("mixtral", "--target vllm --group-size -1", "groups in experts"),
        ("qwen3", "--target tgi", "cannot load a quantized qwen3"),
        ("gpt2", "--target vllm", "transposed"),
    ],
)
def test_refused_before_the_weights_are_needed(cli, tmp_path, kind, flags, message):
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | sizes))
    code, printed, error = cli("quantize", tmp_path, "--dry-run", *flags.split())
    assert (code, printed) == (1, "") and message in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "vllm", "group_size": 128}, "give --group-size 64"),
        ({"target": "vllm", "layers": [{"match": "q_proj", "bits": 8}]}, "q_proj and .*k_proj"),
        ({"target": "vllm", "layers": [{"match": "w.$", "group_size": 128}]}, "give it 64"),
        ({"target": "tgi", "layers": [{"match": "o_proj", "skip": True}]}, "o_proj dense"),
        ({"target": "transformers", "layers": [{"match": "w.$", "skip": True}]}, "w1 dense"),
        ({"target": "vllm", "layers": [{"match": "w.$", "bits": 8}]}, "add --symmetric"),
        ({"target": "tgi", "size": 300_000}, r"the smallest is .*--size \d+"),
    ],
)
def test_refused_before_calibration(dense, settings, message):
    with pytest.raises(QuantdockError, match=message):
        driver.Run(dense("mixtral", **ODD), load_recipe(**settings), device="cpu").dry_run()
