import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantdock.errors import QuantdockError
from quantdock.hosting.plan import make_plan
from quantdock.hosting.plan.facts import Backend, Choices, Device, Engine, Model
from tests.plan.gemmas import GEMMA2_9B, GEMMA3_1B, LLAMA_8B
from vllm_plugin.planning.backends import IGNORING_BACKENDS, Setup, plan_for_vllm, vllm_engine

GLM4 = {"model_type": "glm4", "dtype": "bfloat16"}
T4, A100 = Device.nvidia(7.5), Device.nvidia(8.0)


def plan(config, device, setup=None, **choices):
    model = Model.from_config(config)
    return make_plan(
        model, device, vllm_engine(model, device, setup or Setup()), Choices(**choices)
    )


@pytest.mark.parametrize(
    ("config", "capability", "expected"),
    [
        (GEMMA2_9B, "7.0", ("float16", "TRITON_ATTN", True)),
        (GEMMA2_9B, "7.5", ("float16", "TRITON_ATTN", True)),
        (GEMMA2_9B, "8.0", ("bfloat16", "FLASHINFER", False)),
        (GEMMA2_9B | {"torch_dtype": "float16"}, "9.0", ("bfloat16", "FLASHINFER", False)),
        (GEMMA2_9B | {"head_dim": 96}, "9.0", ("bfloat16", "FLASH_ATTN", False)),
        (GEMMA3_1B, "7.5", ("float16", None, True)),
        (LLAMA_8B, "7.5", ("float16", None, False)),
        (LLAMA_8B, "10.0", ("bfloat16", None, False)),
        (LLAMA_8B | {"torch_dtype": "float16"}, "9.0", ("float16", None, False)),
        (LLAMA_8B | {"attn_logit_softcapping": 30}, "8.6", ("bfloat16", "FLASHINFER", False)),
        (GLM4, "7.5", ("float32", None, False)),
    ],
)
def test_plan_for_a_card(config, capability, expected):
    result = plan_for_vllm(config, capability)
    assert (result.dtype, result.attention, result.guard) == expected
    assert json.loads(json.dumps(vars(result)))["dtype_reason"] in str(result)


def test_volta_is_told_that_the_wheel_does_not_cover_it():
    assert "start at capability 7.5" in plan_for_vllm(GEMMA2_9B, 7.0).warnings[0]
    assert not plan_for_vllm(GEMMA2_9B, 7.5).warnings


def test_planning_needs_no_torch():
    code = "import sys, quantdock.hosting.plan; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "paligemma", "text_config": GEMMA2_9B}, ("gemma2", "bfloat16", 50, 256)),
        ({"a": {"llm_config": {"model_type": "gemma2"}}}, ("gemma2", None, 50, 256)),
        (GEMMA2_9B | {"attn_logit_softcapping": None}, ("gemma2", "bfloat16", None, 256)),
        (LLAMA_8B | {"_name_or_path": "gemma-2"}, ("llama", "bfloat16", None, 128)),
        (LLAMA_8B | {"final_logit_softcapping": 30}, ("llama", "bfloat16", None, 128)),
        (LLAMA_8B | {"vision_config": GEMMA2_9B}, ("llama", "bfloat16", None, 128)),
        ({}, ("", None, None, None)),
    ],
)
def test_facts_come_from_the_config(config, expected):
    assert Model.from_config(config) == Model(*expected)


@pytest.mark.parametrize("cap", ["50", -1, float("inf"), float("nan")])
def test_a_nonsensical_cap_is_refused(cap):
    with pytest.raises(QuantdockError, match="attn_logit_softcapping"):
        Model.from_config(GEMMA2_9B | {"attn_logit_softcapping": cap})


def test_capability_spellings():
    cards = Device.nvidia("7.5", 7.5, "sm_75", "75", 8, "10", "sm120").capabilities
    assert cards == ((7, 5),) * 4 + ((8, 0), (10, 0), (12, 0))


@pytest.mark.parametrize("text", ["T4", "", "7.55", "-7.5", "0"])
def test_what_is_not_a_capability_is_refused(text):
    with pytest.raises(QuantdockError, match="not a compute capability"):
        Device.nvidia(text)


@pytest.mark.parametrize("device", [Device("cpu"), Device("rocm", ((7, 5),))])
def test_other_platforms_are_not_old_cards(device):
    assert plan(GEMMA2_9B, device).dtype == "bfloat16"


def test_rocm_does_not_get_its_own_attention_which_drops_the_cap():
    assert plan(GEMMA2_9B, Device("rocm")).attention == "TRITON_ATTN"


@pytest.mark.parametrize(
    ("setup", "expected", "warns"),
    [
        (Setup(), "FLASHINFER", True),
        (Setup(has_prebuilt_kernels=True, has_compiler=False), "FLASHINFER", False),
        (Setup(has_compiler=False), "FLASH_ATTN", False),
        (Setup(has_flashinfer=False), "FLASH_ATTN", False),
        (Setup(batch_invariant=True), "FLASH_ATTN", False),
        (Setup(encoder=True), "FLASH_ATTN", False),
        (Setup(prefix_lm=True), "TRITON_ATTN", False),
        (Setup(kv_cache_dtype="int8_per_token_head"), "TRITON_ATTN", False),
    ],
)
def test_flashinfer_only_where_it_can_run(setup, expected, warns):
    result = plan(GEMMA2_9B, A100, setup)
    assert result.attention == expected
    assert any("several minutes" in warning for warning in result.warnings) == warns


@pytest.mark.parametrize("setup", [Setup(encoder=True), Setup(kv_cache_dtype="turboquant_k8v4")])
def test_no_backend_with_a_cap_is_an_error(setup):
    with pytest.raises(QuantdockError, match=r"no attention on capability 7\.5 that applies"):
        plan(GEMMA2_9B, T4, setup)


def test_an_explicit_backend_wins_unless_it_may_drop_the_cap():
    result = plan(GEMMA2_9B, T4, backend="FLASHINFER")
    assert result.attention == "FLASHINFER" and "needs capability 8.0" in result.warnings[0]
    with pytest.raises(QuantdockError, match="cannot tell whether attention backend CUSTOM"):
        plan(GEMMA2_9B, T4, backend="CUSTOM")


@pytest.mark.parametrize("dtype", ["half", "bfloat16"])
def test_an_unguarded_family_stays_banned(dtype):
    with pytest.raises(QuantdockError, match=r"glm4 can overflow float16.*--dtype float32"):
        plan(GLM4, T4, dtype=dtype)


def test_an_engine_without_a_guard_never_gets_float16_for_gemma():
    engine = Engine("TGI", (Backend("paged"),), ("bfloat16", "float16"), default_dtype="float16")
    model = Model.from_config(GEMMA3_1B)
    assert make_plan(model, A100, engine).dtype == "bfloat16"
    with pytest.raises(QuantdockError, match=r"8\.0 or later, or serve it with vLLM"):
        make_plan(model, T4, engine)


NAMES = st.sampled_from([None, "FLASHINFER", "FLASH_ATTN", "TRITON_ATTN", *IGNORING_BACKENDS[:3]])


@given(
    config=st.sampled_from([GEMMA2_9B, GEMMA3_1B, LLAMA_8B, GLM4]),
    cards=st.lists(st.sampled_from([7.0, 7.5, 8.0, 9.0, 12.0]), min_size=1, max_size=3),
    setup=st.builds(Setup, st.booleans(), st.booleans(), st.booleans()),
    dtype=st.sampled_from([None, "auto", "half", "bfloat16", "float32"]),
    backend=NAMES,
    preferred=NAMES,
)
def test_no_plan_is_unsafe(config, cards, setup, dtype, backend, preferred):
    choices = {"dtype": dtype, "backend": backend, "preferred_backend": preferred}
    try:
        result = plan(config, Device.nvidia(*cards), setup, **choices)
    except QuantdockError:
        assert (config is GLM4 and dtype) or (config is GEMMA2_9B and backend in IGNORING_BACKENDS)
        return
    assert result.dtype != "bfloat16" or min(cards) >= 8
    assert result.guard == (result.dtype == "float16" and config is not LLAMA_8B)
    assert backend in (None, result.attention)
    if config is GEMMA2_9B:
        assert result.attention not in (None, *IGNORING_BACKENDS)
        assert backend or min(cards) >= 8 or result.attention == "TRITON_ATTN"
