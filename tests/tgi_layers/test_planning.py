"""The plan as TGI gets it, for GPUs that are only described."""

import pytest
import torch

from quantdock.errors import QuantdockError
from quantdock.hosting.plan import Choices, Device
from tgi_layers.routing import Launch
from tgi_layers.shard import planning

GEMMA2 = {"model_type": "gemma2", "torch_dtype": "bfloat16", "head_dim": 256}
LLAMA = {"model_type": "llama", "torch_dtype": "bfloat16", "head_dim": 128}
T4, A100, CPU = Device.nvidia("7.5"), Device.nvidia("8.0"), Device("cpu")


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    packages = {"flashinfer", "flash_attn_2_cuda", "intel_extension_for_pytorch"}
    monkeypatch.setattr(planning, "find_spec", packages.__contains__)
    monkeypatch.setattr(planning.defaults, "_is_ampere_or_later", lambda: False)
    monkeypatch.delenv("QUANTDOCK_PLAN", raising=False)
    return packages


def settled(config, device, attention=None, caching="true", discarded=False, **others):
    environment = {"ATTENTION": attention, "PREFIX_CACHING": caching} if attention else {}
    environment |= others
    planning.settle_attention(config, discarded, device, environment)
    return f"{environment['ATTENTION']} {environment['PREFIX_CACHING']}"


def test_a_capped_model_gets_flashinfer_where_it_runs(installed):
    assert settled(GEMMA2, A100, "flashinfer") == "flashinfer true"
    assert settled(GEMMA2, T4, "flashinfer") == "flashinfer true"
    assert settled(GEMMA2 | {"head_dim": 96}, A100, "paged", "0") == "flashdecoding 0"
    assert settled(GEMMA2, CPU) == "flashdecoding-ipex true"
    installed.remove("flashinfer")
    assert settled(GEMMA2, A100, "flashinfer") == "flashdecoding true"


def test_a_cap_is_never_dropped(installed):
    with pytest.raises(QuantdockError, match="paged does not apply the soft cap of 50"):
        settled(GEMMA2, A100, "paged", "0")
    with pytest.raises(QuantdockError, match=r"no attention on capability 7\.0 that applies"):
        settled(GEMMA2, Device.nvidia("7.0"), "flashinfer")
    with pytest.raises(QuantdockError, match="sdpa would ignore the cap"):
        planning.make_plan(
            GEMMA2, A100, Launch(has_flash=False), Choices(backend="flashinfer"), True
        )


def test_the_users_attention_wins_and_other_models_keep_the_launchers():
    assert settled(GEMMA2, A100, "flashdecoding") == "flashdecoding true"
    assert settled(LLAMA, T4, "flashinfer") == "flashinfer true"
    assert settled(LLAMA, A100, "paged", "0") == "paged 0"


def test_the_shard_corrects_what_the_stock_launcher_set_without_the_config():
    assert settled(LLAMA | {"head_dim": 80}, T4, "flashinfer", discarded=True) == "paged 0"
    assert settled(LLAMA, A100, "flashinfer", discarded=True, LORA_ADAPTERS="a") == "flashinfer 0"
    assert settled(LLAMA, A100, "flashinfer", "1", True, LORA_ADAPTERS="a") == "flashinfer 1"


@pytest.mark.parametrize(
    ("config", "device", "method", "asked", "is_ours", "dtype", "guard"),
    [
        (LLAMA, A100, "omniquant", None, True, "bfloat16", False),
        (LLAMA, T4, "omniquant", None, True, "float16", False),
        (LLAMA, Device.nvidia("9.0", "7.5"), None, "bfloat16", False, "float16", False),
        (LLAMA, A100, None, None, False, None, False),
        (LLAMA, Device("rocm"), None, "bfloat16", False, "bfloat16", False),
        (LLAMA, CPU, "awq-ipex", None, True, "bfloat16", False),
        (GEMMA2, A100, None, None, False, None, False),
        (GEMMA2, T4, None, None, False, "float16", True),
        (GEMMA2, T4, "rotorquant", None, True, "float16", True),
        (GEMMA2, A100, "gptq", None, False, None, True),  # TGI's own GPTQ always runs in float16
    ],
)
def test_dtype_and_guard(config, device, method, asked, is_ours, dtype, guard):
    plan, passed = planning.make_plan(config, device, Launch(method), Choices(asked), is_ours)
    assert (passed, plan.guard) == (dtype, guard)


def test_a_gemma_that_cannot_be_guarded_is_refused():
    with pytest.raises(QuantdockError, match="not one that we can guard"):
        planning.apply_overflow_guard(torch.nn.Linear(2, 2))


def test_one_variable_switches_the_plan_off(monkeypatch):
    monkeypatch.setenv("QUANTDOCK_PLAN", "0")
    assert settled(GEMMA2, A100, "paged", "0") == "paged 0"
    assert planning.make_plan(GEMMA2, T4, Launch(), Choices(), True) == (None, None)
