"""What ExLlamaV3's real quantizer wrote, through GPTQModel (make_exl3.py) or its converter."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import quantdock
from quantdock.checkpoint.read.reader import Checkpoint
from tests import engines
from tests.exl3_files import oracle
from tests.models import dequantized_model, prompt_logprobs
from tests.published import convert_exl3
from tests.published.folders import with_tokenizer
from tests.published.make_exl3 import SIZE, VARIANTS, original
from tests.vllm_plugin.compare import scores_in_turn

ROOT = Path(__file__).parent / "exl3"
CONVERTED = ROOT / "converted"  # see convert_exl3.py
each_variant = pytest.mark.parametrize("name", VARIANTS)


def converted(root):
    folder = with_tokenizer(CONVERTED, root / "converted")
    (folder / "exllama.safetensors").unlink()
    return folder


def twin(name):
    """Stock Transformers, on what GPTQModel decodes."""
    model, stored = original().float(), load_file(ROOT / name / "model.safetensors")
    model.load_state_dict(stored, strict=False)
    for layer in (key.removesuffix(".trellis") for key in stored if key.endswith(".trellis")):
        own = {key.rpartition(".")[2]: t for key, t in stored.items() if key.startswith(layer)}
        model.get_submodule(layer).weight.data = oracle(own).float()
    return model


@each_variant
def test_layers_decode_as_the_oracle_does_and_near_their_originals(name):
    checkpoint, decoded, dense = Checkpoint(ROOT / name), twin(name), original().float()
    assert len(checkpoint.layers) == 7
    for layer, info in checkpoint.layers.items():
        ours, true = checkpoint.weight(layer).dequantize(), dense.get_submodule(layer).weight
        torch.testing.assert_close(ours, decoded.get_submodule(layer).weight, atol=2e-4, rtol=0)
        assert (ours - true).norm() / true.norm() < 2 * 0.5**info.bits, layer


@each_variant
def test_transformers(tmp_path, name):
    model = quantdock.load_model(with_tokenizer(ROOT / name, tmp_path / name), dtype=torch.float32)
    ours, theirs = (prompt_logprobs(each, list(range(3, SIZE))) for each in (model, twin(name)))
    assert (ours - theirs).abs().mean() < 2e-3  # the oracle rounds to float16


@pytest.mark.filterwarnings("error::quantdock.CheckpointWarning")
def test_the_converters_gemma_2_gives_exllamas_own_logits(tmp_path):
    folder, wanted = converted(tmp_path), load_file(CONVERTED / "exllama.safetensors")["logits"]
    assert Checkpoint(folder).describe() == "EXL3 1.5/2.5/3/3.5-bit"
    packed = quantdock.load_model(folder, dtype=torch.float32, attn_implementation="eager")
    assert all(each.ndim == 1 for each in packed.parameters())
    for model in packed, dequantized_model(folder):
        with torch.no_grad():
            logits = model(convert_exl3.TOKENS).logits[0, -len(wanted) :]
        assert convert_exl3.error(logits, wanted) < 2e-3  # ExLlamaV3 computes in float16


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        pytest.param("float32", 2e-3, marks=pytest.mark.engine, id="cpu"),
        pytest.param("float16", 1e-2, marks=pytest.mark.gpu, id="gpu"),
    ],
)
def test_vllm(tmp_path, dtype, tolerance):
    folders = [with_tokenizer(ROOT / name, tmp_path / name) for name in VARIANTS]
    options = {"dtype": dtype, "max_model_len": 64, "kv_cache_memory_bytes": 64 << 20}
    if dtype == "float16":
        options |= {"enforce_eager": True, "gpu_memory_utilization": 0.03}
    twins = {folder: twin(folder.name) for folder in folders}
    gemma = converted(tmp_path)
    twins[gemma] = dequantized_model(gemma)
    scores = engines.run(scores_in_turn, list(twins), options).value
    errors = [scores[folder].error(model) for folder, model in twins.items()]
    print(f"mean errors of the log-probabilities: {errors}")
    assert max(errors) < tolerance
