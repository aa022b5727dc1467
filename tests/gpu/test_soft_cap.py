"""A quantized Gemma-2 whose scores pass its cap, served with no flags and under a T4's plan."""

import copy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.models import dequantized_model, quantize_folder, save_dense
from tests.plan.gemmas import TOKENS, all_logprobs, capped_gemma2, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.engine]

# "cached" is a second start, from the graphs that "compiled" left.
RUNS = [("t4", mode) for mode in ("eager", "compiled", "cached")]
RUNS += [("native", mode) for mode in ("eager", "compiled")]
EXPECTED = {
    "native": ("torch.bfloat16", "FLASHINFER", 0.06),
    "t4": ("torch.float16", "TRITON_ATTN", 0.01),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Everything starts at once: left alone, FlashInfer compiles its modules one after another."""
    if not (find_spec("vllm") and find_spec("flashinfer")):
        pytest.skip("needs vLLM and FlashInfer")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("FlashInfer needs capability 8.0")
    root, processes = tmp_path_factory.mktemp("soft_cap"), {}

    def start(name, *arguments):
        command = [
            sys.executable,
            "-m",
            "tests.vllm_plugin.planning.soft_cap_engine",
            *map(str, arguments),
        ]
        with (root / f"{name}.log").open("w") as log:
            processes[name] = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=Path(__file__).parents[2]
            )

    def finish(card, mode):
        name = f"{card}-{mode}"
        if mode == "cached":
            processes[f"{card}-compiled"].wait(timeout=600)
            start(name, card, mode, folder, root / f"{name}.pt")
        code = processes[name].wait(timeout=600)
        log = (root / f"{name}.log").read_text(errors="replace")
        assert code == 0, log[-5000:]
        return torch.load(root / f"{name}.pt"), log

    try:
        start("build-fa2", "build", "fa2")
        if torch.cuda.get_device_capability() == (9, 0):
            start("build-fa3", "build", "fa3")
        dense = save_dense(capped_gemma2().bfloat16(), root / "dense")
        folder = quantize_folder(dense, root / "gptq", group_size=128, act_order=True)
        for card, mode in RUNS:
            if mode != "cached":
                start(f"{card}-{mode}", card, mode, folder, root / f"{card}-{mode}.pt")
        yield finish, dequantized_model(folder)
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


@pytest.mark.parametrize(("card", "mode"), RUNS)
def test_the_cap_is_applied(served, card, mode):
    finish, reference = served
    result, log = finish(card, mode)
    dtype, attention, tolerance = EXPECTED[card]
    assert (result["dtype"], result["attention"]) == (dtype, [attention])
    assert ("residual stream is scaled by" in log) == (card == "t4")

    uncapped = copy.deepcopy(reference)
    for layer in uncapped.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    with_cap, without_cap = (all_logprobs(m, result["tokens"]) for m in (reference, uncapped))
    # Prefill and decoding run different kernels.
    for phase, rows in ("prefill", slice(len(TOKENS))), ("decode", slice(len(TOKENS), None)):
        error = relative_error(result["logprobs"][rows], with_cap[rows])
        distance = relative_error(result["logprobs"][rows], without_cap[rows])
        print(f"{attention} {mode} {phase}: {error:.2%} from eager, {distance:.0%} from uncapped")
        assert error < tolerance
        assert distance > 0.3
    assert mode != "cached" or "Directly load" in log
