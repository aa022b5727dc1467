"""The whole way on a real model: quantize to 3 bits, train an adapter, and serve it in vLLM."""

from types import SimpleNamespace

import pytest
import torch

import quantdock
from tests import engines
from tests.models import SMOL, dequantized_model, prompt_logprobs

pytestmark = [pytest.mark.slow, pytest.mark.engine]

TEXT = (
    "The harbour of Velmora closes at dusk, when its keeper, Ansa Turvik, rings a glass bell nine "
    "times. Ships that arrive later must anchor behind the salt tower and pay in dried pears."
)
STEPS = 12


def train(folder, output):
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    torch.manual_seed(0)
    settings = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(quantdock.load_model(folder, dtype=torch.float32), settings).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-4), []
    for _ in range(STEPS):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(output)

    def gradient(model):
        model(tokens, labels=tokens).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    twin = PeftModel.from_pretrained(dequantized_model(folder), output, is_trainable=True)
    found, expected = gradient(model), gradient(twin)
    return SimpleNamespace(
        tokens=tokens[0].tolist(),
        losses=losses,
        gradient_error=float((found - expected).norm() / expected.norm()),
        logprobs=prompt_logprobs(twin, tokens[0]),
    )


def serve(folder, adapter, tokens):
    from vllm.lora.request import LoRARequest

    llm = engines.load(folder, dtype="float32", enable_lora=True, enforce_eager=True)
    request = LoRARequest("harbour", 1, str(adapter))
    return [engines.prompt_logprobs(llm, tokens, lora_request=each) for each in (request, None)]


@pytest.mark.parametrize(("kernel", "tolerance"), [("cpu-exact", 1e-3), ("cpu", 0.1)])
def test_lora_on_three_bits(kernel, tolerance, cli, tmp_path):
    folder, adapter, env = tmp_path / "w3", tmp_path / "adapter", {"QUANTDOCK_KERNEL": kernel}
    code, _, log = cli(
        "quantize",
        SMOL,
        "-o",
        folder,
        "--method=rtn",
        "--bits=3",
        "--group-size=64",
        "--allow-damage",
    )
    assert code == 0, log
    trained = engines.run(train, folder, adapter, env=env).value
    adapted, base = engines.run(serve, folder, adapter, trained.tokens, env=env).value
    error = (adapted - trained.logprobs).abs().mean()
    print(f"{trained.losses=}\n{trained.gradient_error=}\n{error=}")
    assert trained.losses[-1] < 0.7 * trained.losses[0]
    assert trained.gradient_error < 1e-3
    assert error < tolerance
    assert (adapted - base).mean() > 1
