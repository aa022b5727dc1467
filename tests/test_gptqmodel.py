"""Real GPTQModel on real vLLM, and its torch backend on our OmniQuant output."""

import contextlib
import functools
import gc
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from tests import engines
from tests.models import dequantized_model, prompt_logprobs, quantize_folder, save_dense, tiny_model

pytestmark = pytest.mark.engine

PROMPT = "The quick brown fox jumps over the lazy dog."
TOKENS = [ord(character) for character in PROMPT]
SMALL = {"max_model_len": 128, "max_num_seqs": 2}
STOCK = {
    "gptq-2": {"bits": 2},
    "gptq-3": {"bits": 3},
    "act-order": {"act_order": True},
    "awq": {"target": "awq"},
}
EXTENDED = {
    "rotorquant": {"target": "rotorquant"},
    "marlin": {"target": "marlin", "group_size": 128},
    "gptq_v2": {"target": "gptq_v2", "bits": 3},
    "omniquant-label": {},
    "no-label": {},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("gptqmodel")
    shape = {"hidden_size": 256, "num_key_value_heads": 4, "num_hidden_layers": 1}
    dense = save_dense(tiny_model("llama", **shape), root / "dense")

    @functools.cache
    def make(name):
        if name == "omniquant":
            return omniquant(dense, root / name, "--bits", "3")
        if name == "omniquant-symmetric":
            return omniquant(dense, root / name, "--symmetric")
        made = quantize_folder(dense, root / name, **(STOCK | EXTENDED)[name])
        if name.endswith("-label"):
            config = json.loads((made / "config.json").read_text())
            config["quantization_config"]["quant_method"] = "omniquant"
            if name == "no-label":
                del config["quantization_config"]
            (made / "config.json").write_text(json.dumps(config))
            (made / "quantize_config.json").unlink(missing_ok=True)
        return made

    return make


def omniquant(dense, output, *more):
    from quantdock.cli import main

    text = output.with_suffix(".txt")
    text.write_text(PROMPT * 40)
    flags = f"--method omniquant --group-size 64 --calibration {text} --samples 4"
    recipe = output.with_suffix(".yaml")
    recipe.write_text("sequence_length: 64\nepochs: 1\n")
    flags += f" --recipe {recipe}"
    with pytest.raises(SystemExit) as stop:
        main(["quantize", str(dense), "-o", str(output), *flags.split(), *more])
    assert not stop.value.code
    return output


def use(folders, extended, entry="from_quantized", **options):
    """Load each folder in turn, as a caller of GPTQModel would."""
    from gptqmodel import BACKEND, GPTQModel

    if extended:
        import quantdock.gptqmodel  # noqa: F401
    results = {}
    for name, path in folders.items():
        gc.freeze()  # or collections take four fifths of each start
        model = getattr(GPTQModel, entry)(str(path), backend=BACKEND.VLLM, **SMALL, **options)
        results[name] = SimpleNamespace(
            tokens=model.generate(PROMPT, max_new_tokens=8, ignore_eos=True)[0].tolist(),
            logprobs=engines.prompt_logprobs(model.model, TOKENS),
            dtype=model.model.model_config.dtype,
        )
        model.model.llm_engine.engine_core.shutdown()
    assert extended == ("quantdock.gptqmodel" in sys.modules)
    return results


@pytest.fixture(scope="module")
def stock(folder):
    return engines.run(use, {name: folder(name) for name in [*STOCK, "omniquant"]}, False).value


@pytest.fixture(scope="module")
def extended(folder):
    folders = {name: folder(name) for name in [*EXTENDED, "awq"]}
    return engines.run(lambda: use(folders, True, "load", dtype=torch.float16)).value


def check(result, path):
    reference = dequantized_model(path)
    assert (result.logprobs - prompt_logprobs(reference, TOKENS)).abs().mean() < 0.05
    assert result.tokens[: len(TOKENS)] == TOKENS
    assert len(result.tokens) == len(TOKENS) + 8
    # Each generated token is the reference's first choice, or all but tied with it.
    logits = reference(torch.tensor([result.tokens])).logits[0, len(TOKENS) - 1 : -1].detach()
    chosen = logits.gather(1, torch.tensor(result.tokens[len(TOKENS) :])[:, None])[:, 0]
    assert (logits.amax(1) - chosen).max() < 0.2


@pytest.mark.parametrize("name", [*STOCK, "omniquant"])
def test_unchanged_code_generates(stock, folder, name):
    check(stock[name], folder(name))


@pytest.mark.parametrize("name", [*EXTENDED, "awq"])
def test_the_import_adds_formats_and_passes_dtype_on(extended, folder, name):
    check(extended[name], folder(name))
    assert extended[name].dtype == torch.float16


def torch_backend_weights(path):
    from gptqmodel import BACKEND, GPTQModel

    model = GPTQModel.from_quantized(str(path), backend=BACKEND.TORCH, dtype=torch.float16).model
    layers = [(name, layer) for name, layer in model.named_modules() if hasattr(layer, "qweight")]
    return {name: layer.dequantize_weight().T for name, layer in layers}


def test_the_torch_backend_reads_omniquant_to_the_same_weights(folder, tmp_path):
    asymmetric, symmetric = folder("omniquant"), folder("omniquant-symmetric")
    foreign, as_v2 = folder("gptq-3"), tmp_path / "v2"
    convert(Checkpoint(asymmetric), "gptq_v2", as_v2)

    def read():
        found = [torch_backend_weights(path) for path in (symmetric, as_v2)]
        with pytest.raises(ValueError, match="sym=False"):
            torch_backend_weights(asymmetric)

        import quantdock.gptqmodel  # noqa: F401

        with pytest.raises(ValueError, match="sym=False"):  # it names no writer
            torch_backend_weights(foreign)
        return [*found, torch_backend_weights(asymmetric)]

    found = engines.run(read, env={"TORCHDYNAMO_DISABLE": "1"}).value
    for weights, path in zip(found, (symmetric, asymmetric, asymmetric), strict=True):
        checkpoint = Checkpoint(path)
        assert weights.keys() == checkpoint.layers.keys()
        for name, weight in weights.items():
            assert torch.equal(weight, checkpoint.weight(name).dequantize().half()), name


def test_gptqmodel_alone_refuses_what_the_import_adds(folder):
    def attempt(paths):
        from gptqmodel import BACKEND, GPTQModel

        for path in paths:
            with pytest.raises(
                (ValueError, KeyError), match=r"only supports|Unknown quant|_config"
            ):
                GPTQModel.from_quantized(str(path), backend=BACKEND.VLLM)

    engines.run(attempt, [folder(name) for name in EXTENDED])


SCRIPT = """
from gptqmodel import BACKEND, GPTQModel

if __name__ == "__main__":
    model = GPTQModel.from_quantized({path!r}, backend=BACKEND.VLLM, enforce_eager=True)
    print("Answered:", model.generate("Hello", max_new_tokens=4, ignore_eos=True).shape)
"""


@pytest.mark.slow
def test_a_script_ends_by_itself_and_leaves_no_process(folder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(path=str(folder("gptq-3"))))
    script = subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        output, _ = script.communicate(timeout=300)  # until no process holds its output open
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
    assert script.returncode == 0 and b"Answered: torch.Size([1, 9])" in output


def test_the_older_call_needs_no_import(folder):
    def call(path):
        from gptqmodel import BACKEND, GPTQModel

        model = GPTQModel.from_quantized(str(path), backend=BACKEND.VLLM, **SMALL)
        older = {"temperature": 0.95, "max_length": 16, "ignore_eos": True}
        results = [model.generate(prompts=each, **older) for each in (PROMPT, [PROMPT, PROMPT])]
        answers = [output.outputs[0] for outputs in results for output in outputs]
        current = model.generate(prompts=PROMPT, max_new_tokens=2, ignore_eos=True)
        return [(len(each.token_ids), each.text) for each in answers], current.shape

    answers, shape = engines.run(call, folder("gptq-3")).value
    assert [length for length, _ in answers] == [16] * 3 and len(set(answers)) == 3
    assert shape == (1, len(TOKENS) + 2)


def test_the_documented_example(folder):
    page = (Path(__file__).parents[1] / "docs/gptqmodel.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    code = code.replace("my-model", str(folder("rotorquant")))

    def run_example():
        names = {}
        exec(code, names)
        return names["text"], names["outputs"][0].outputs[0].text

    text, request_text = engines.run(run_example).value
    assert text.startswith("The capital of France is")
    assert len(text) > len("The capital of France is")
    assert request_text
