import pytest
import torch

from quantdock.quantize import driver, passes
from quantdock.quantize.distillation import training
from quantdock.quantize.distillation.graph import captured
from quantdock.quantize.rounding.data_free import quantize_uncalibrated
from tests import engines
from tests.conformance import quantized
from tests.conformance.tiny import tiny
from tests.models import dequantized_model, prompt_logprobs, save_dense, tiny_model
from tests.quantize.tiny import TOKENS, quantize, with_outliers

pytestmark = pytest.mark.gpu


@pytest.fixture
def text(tmp_path):
    characters = torch.randint(32, 127, (2000,), generator=torch.Generator().manual_seed(0))
    (tmp_path / "text.txt").write_text("".join(map(chr, characters.tolist())))
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("llama", method) for method in driver.METHODS),
        ("mixtral", "omniquant"),
        ("gemma2", "omniquant"),
    ],
)
def test_the_gpu_quantizes_as_well_as_the_cpu(tmp_path, text, family, method):
    source = save_dense(with_outliers(tiny_model(family)), tmp_path / "dense")
    settings = {"method": method, "calibration": text, "held_out": 8}
    cpu, gpu = (
        quantize(source, tmp_path / device, device=device, **settings).by_text["text.txt"]
        for device in ("cpu", "cuda")
    )
    assert gpu.baseline_perplexity == pytest.approx(cpu.baseline_perplexity, rel=0.02)
    assert gpu.kl_divergence == pytest.approx(cpu.kl_divergence, rel=0.3)


def test_hidden_states_kept_on_the_host_give_the_same_bytes(tmp_path, monkeypatch):
    source = save_dense(with_outliers(tiny_model()), tmp_path / "dense")
    settings = {"device": "cuda", "epochs": 1, "tuning_epochs": 1}
    quantize(source, tmp_path / "roomy", **settings)
    monkeypatch.setattr(passes, "free_bytes", lambda _: 0)
    quantize(source, tmp_path / "tight", **settings)
    roomy, tight = ((tmp_path / n / "model.safetensors").read_bytes() for n in ("roomy", "tight"))
    assert roomy == tight


@pytest.mark.parametrize(
    "architecture",
    ["Qwen3NextForCausalLM", "GptOssForCausalLM", "Gemma4ForCausalLM", "NemotronHForCausalLM"],
)
def test_the_gpu_plans_and_quantizes_newer_kinds_of_block(tmp_path, text, architecture):
    source = save_dense(quantized.with_outliers(tiny(architecture)), tmp_path / "dense")
    cpu, gpu = (
        quantize(source, tmp_path / each, device=each, calibration=text, bits=3.5, held_out=8)
        for each in ("cpu", "cuda")
    )
    assert gpu.kl_divergence == pytest.approx(cpu.kl_divergence, rel=0.35)


@pytest.mark.engine
@pytest.mark.parametrize(("family", "method"), [("llama", "omniquant"), ("gemma2", "rotorquant")])
def test_vllm_serves_a_packed_table_that_is_the_head_too(tmp_path, text, family, method):
    source = save_dense(tiny_model(family, tie_word_embeddings=True), tmp_path / "dense")
    quantize(source, tmp_path / "out", method=method, head_bits=4, calibration=text)
    options = {"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 64 << 20}
    served = engines.score(tmp_path / "out", TOKENS, dtype="bfloat16", **options)
    expected = prompt_logprobs(dequantized_model(tmp_path / "out"), TOKENS)
    assert "kernel cuda\n" in served.log and (served.value - expected).abs().mean() < 0.06


def test_uncalibrated_rotorquant_is_the_same_on_both_devices():
    weight = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0)).half()
    cpu, gpu = quantize_uncalibrated(weight, 4, 128), quantize_uncalibrated(weight.cuda(), 4, 128)
    assert gpu.codes.is_cuda and gpu.rotation.to("cpu").equals(cpu.rotation)
    assert (gpu.codes.cpu() == cpu.codes).float().mean() > 0.99


def test_the_gpu_distils_by_default(tmp_path):
    source = save_dense(with_outliers(tiny_model()).bfloat16(), tmp_path / "dense")
    distilled = quantize(source, tmp_path / "out", device="cuda", distill=None).distilled
    assert distilled.tokens == 1_000_000
    before, after = (
        sum(each.kl_divergence for each in by_text.values())
        for by_text in (distilled.before, distilled.after)
    )
    assert after <= before


@pytest.mark.parametrize(("family", "is_replayed"), [("llama", True), ("mixtral", False)])
def test_a_replayed_step_trains_as_a_plain_one(tmp_path, monkeypatch, family, is_replayed):
    source, graphs = save_dense(tiny_model(family).bfloat16(), tmp_path / "dense"), []
    settings = {"device": "cuda", "method": "rtn", "bits": 2, "distill": 16384, "held_out": 8}

    def gain(name, capture):
        monkeypatch.setattr(training, "captured", capture)
        distilled = quantize(source, tmp_path / name, **settings).distilled
        before, after = (each["standard prose"] for each in (distilled.before, distilled.after))
        return 1 - after.kl_divergence / before.kl_divergence

    plain = gain("plain", lambda *_: None)
    replayed = gain("replayed", lambda *each: graphs.append(captured(*each)) or graphs[0])
    assert [graph is not None for graph in graphs] == [is_replayed]
    assert plain > 0.1 and replayed == pytest.approx(plain, rel=0.3)
