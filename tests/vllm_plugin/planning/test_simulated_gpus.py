"""vLLM's real configuration code and Triton's real compiler, with only the driver faked."""

import itertools
import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import yaml

from quantdock.hosting.plan import Device, Model
from quantdock.hosting.plan.facts import OVERFLOWING_FAMILIES
from quantdock.quantize.recipe import Recipe
from quantdock.quantize.sizing.stock import GROUP_SIZES, stock_of
from tests.models import quantize_folder, save_dense, tiny_model
from tests.plan.gemmas import GEMMA2_9B
from tests.vllm_plugin.planning import fake_gpu, simulated
from vllm_plugin.planning.backends import Setup, vllm_engine

pytestmark = pytest.mark.engine

V100, T4, A100, H100 = (7, 0), (7, 5), (8, 0), (9, 0)
SERVE_FILES = sorted((Path(__file__).parents[3] / "configs/serve").glob("*.yaml"))
PLANS = [
    ("gemma2", V100, "float16", "TRITON_ATTN", "on"),
    ("gemma2", T4, "float16", "TRITON_ATTN", "on"),
    ("gemma2", A100, "bfloat16", "FLASHINFER", "off"),
    ("gemma2", H100, "bfloat16", "FLASHINFER", "off"),
    *(("gemma3", card, "float16", None, "on") for card in (V100, T4)),
    *(("llama", card, "float16", None, "off") for card in (V100, T4)),
    *(
        (name, card, "bfloat16", None, "off")
        for name in ("gemma3", "llama")
        for card in (A100, H100)
    ),
]


@pytest.fixture(scope="module")
def call():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, fake_gpu.install) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """4-bit GPTQ with act-order and a bfloat16 config, and Gemma-2 unquantized as well."""
    root, made = tmp_path_factory.mktemp("configs"), {}
    for family in "gemma2", "gemma3", "llama":
        model = tiny_model(family, head_dim=256, max_position_embeddings=8192).bfloat16()
        made[f"dense-{family}"] = dense = save_dense(model, root / f"dense-{family}")
        made[family] = quantize_folder(dense, root / family, act_order=True)
    return made


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    """An environment in which nvcc and ninja are found. Configuration never runs them."""
    home = tmp_path_factory.mktemp("cuda")
    (home / "bin").mkdir()
    for name in "nvcc", "ninja":
        (home / "bin" / name).symlink_to(shutil.which("false"))
    return {"CUDA_HOME": str(home), "PATH": f"{home / 'bin'}:/usr/bin:/bin"}


@pytest.fixture
def serve(call, folders, toolkit):
    def configure(name, cards, *flags, **env):
        return call(simulated.serve, [folders.get(name, name), *flags], cards, toolkit | env)

    return configure


def test_installing_is_repeatable_and_does_not_start_cuda(call):
    state = call(simulated.after_plugins_load)
    assert not state.wrapped_again
    assert not state.cuda_started


def check(config, dtype, attention, guard):
    assert (config.dtype, config.attention) == (dtype, attention)
    (line,) = [line for line in config.log if line.startswith("quantdock plan:")]
    assert f"dtype {dtype}:" in line
    assert f"overflow guard {guard}:" in line


@pytest.mark.parametrize(("family", "card", "dtype", "attention", "guard"), PLANS)
@pytest.mark.parametrize("prefix", ["", "dense-"])
def test_vllm_serve(serve, prefix, family, card, dtype, attention, guard):
    check(serve(prefix + family, [card]), dtype, attention, guard)


@pytest.mark.parametrize(("family", "card", "dtype", "attention", "guard"), PLANS)
def test_gptqmodel(call, folders, toolkit, family, card, dtype, attention, guard):
    check(call(simulated.from_quantized, folders[family], [card], toolkit), dtype, attention, guard)


def test_asked_for_dtypes(serve):
    check(serve("gemma2", [T4], "--dtype", "bfloat16"), "float16", "TRITON_ATTN", "on")
    check(serve("gemma2", [H100], "--dtype", "half"), "float16", "FLASHINFER", "on")
    check(serve("dense-gemma2", [H100], "--dtype", "float32"), "float32", "TRITON_ATTN", "off")


def test_the_oldest_gpu_in_use_decides(serve):
    check(serve("gemma2", [H100, T4], "-tp", "2"), "float16", "TRITON_ATTN", "on")
    check(serve("llama", [H100, T4], "-pp", "2"), "float16", "TRITON_ATTN", "off")
    check(serve("gemma2", [H100, T4], "--device-ids", "1"), "float16", "TRITON_ATTN", "on")
    check(serve("gemma2", [H100, T4]), "bfloat16", "FLASHINFER", "off")


def test_volta_is_told_what_cannot_run_on_it(serve):
    log = "\n".join(serve("gemma2", [V100]).log)
    assert "cannot run on capability 7.0" in log
    assert "GPU kernels start at capability 7.5" in log
    assert len(serve("gemma2", [T4]).log) == 1


def test_flashinfer_needs_a_compiler_and_warns_of_the_wait(serve, tmp_path):
    assert "several minutes" in serve("gemma2", [A100]).log[1]
    assert serve("gemma2", [A100], CUDA_HOME=str(tmp_path)).attention == "FLASH_ATTN"


def test_flashinfer_is_kept_from_its_kernels_that_drop_the_cap(serve):
    for flags in (), ("--attention-backend", "FLASHINFER"):
        config = serve("gemma2", [H100], *flags)
        assert config.use_trtllm is False
        assert not config.quantizes_queries
    assert serve("llama", [H100], "--attention-backend", "FLASHINFER").use_trtllm is None


@pytest.mark.parametrize(
    "flags",
    [
        ["--attention-backend", "FLEX_ATTENTION"],
        ["--attention-config", '{"backend": "TURBOQUANT"}'],
        ["--attention-config", '{"backend_per_kind": {"sliding_window": "FLEX_ATTENTION"}}'],
        ["--attention-config", '{"use_trtllm_attention": true}'],
    ],
)
def test_a_choice_that_drops_the_cap_is_an_error(serve, flags):
    assert "does not apply the soft cap" in serve("gemma2", [H100], *flags).error


def test_an_explicit_backend_wins(serve):
    flags, env = ("--attention-backend", "FLASH_ATTN"), {"VLLM_ATTENTION_BACKEND": "TRITON_ATTN"}
    assert serve("gemma2", [H100], *flags, **env).attention == "FLASH_ATTN"
    composite = serve("gemma2", [H100], "--attention-backend", "TRITON_FLASH_ATTN")
    assert composite.attention == "TRITON_FLASH_ATTN" and "cannot tell" not in str(composite.log)


@pytest.mark.parametrize(
    ("name", "card", "preferred", "expected"),
    [
        ("gemma2", T4, "FLASHINFER", "TRITON_ATTN"),
        ("gemma2", H100, "triton_attn_vllm_v1", "TRITON_ATTN"),
        ("gemma2", H100, "XFORMERS", "FLASHINFER"),
        ("gemma2", H100, "FLEX_ATTENTION", "FLASHINFER"),
        ("llama", H100, "FLASHINFER", None),
    ],
)
def test_the_retired_variable_is_a_preference(serve, name, card, preferred, expected):
    assert serve(name, [card], VLLM_ATTENTION_BACKEND=preferred).attention == expected


def test_overrides_count(serve):
    override = json.dumps({"attn_logit_softcapping": None})
    assert serve("gemma2", [H100], "--hf-overrides", override).attention is None


def test_an_unguarded_family_stays_banned(serve, folders, tmp_path):
    config = json.loads((folders["dense-llama"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "glm4"}))
    error = serve(str(tmp_path), [T4], "--dtype", "half").error
    assert error.startswith("QuantdockError: capability 7.5 has no bfloat16, glm4 can overflow")
    assert "\n" not in error
    assert serve(str(tmp_path), [T4]).dtype == "float32"


def test_one_variable_switches_it_off(serve):
    config = serve("dense-gemma2", [T4], QUANTDOCK_PLAN="0")
    assert (config.dtype, config.attention, config.log) == ("float32", None, [])
    banned = serve("dense-gemma2", [T4], "--dtype", "half", QUANTDOCK_PLAN="0")
    assert "does not support float16" in banned.error


@pytest.mark.parametrize("path", SERVE_FILES, ids=lambda path: path.name)
def test_each_serve_file_loads(serve, path):
    settings = yaml.safe_load(path.read_text())
    family = "gemma3" if "gemma-3" in path.name else "gemma2"
    card, dtype = (T4, "float16") if "t4" in path.name else (A100, "bfloat16")
    config = serve(family, [card, card], "--config", path)
    assert (config.dtype, config.max_model_len) == (dtype, settings["max-model-len"])
    assert config.tensor_parallel_size == settings.get("tensor-parallel-size", 1)


@pytest.mark.parametrize("card", [T4, A100, H100])
def test_vllm_has_a_kernel_for_all_that_a_target_may_choose(call, card):
    widths = stock_of(Recipe(target="vllm")).widths
    schemes = list(itertools.product(widths, (*GROUP_SIZES, -1), (False, True)))
    kernels = call(simulated.stock_kernels, card, schemes)
    assert all(kernels.values()), kernels


def test_our_tables_agree_with_vllm(call):
    banned, known = call(simulated.vllm_tables)
    assert banned == OVERFLOWING_FAMILIES
    for platform in "cuda", "rocm":
        offered = vllm_engine(Model.from_config(GEMMA2_9B), Device(platform), Setup()).backends
        assert {backend.name for backend in offered} <= known

    questions = list(
        itertools.product(
            ["FLASHINFER", "TRITON_ATTN"],
            [V100, T4, A100, H100, (12, 1), (13, 0)],
            [64, 96, 128, 256, 512],
            ["float16", "float32"],
            ["auto", "fp8", "int8_per_token_head", "turboquant_k8v4"],
        )
    )
    for question, accepted in zip(questions, call(simulated.vllm_accepts, questions), strict=True):
        name, card, head_size, dtype, cache_dtype = question
        model, device = Model(head_size=head_size), Device.nvidia(card)
        offered = vllm_engine(model, device, Setup(kv_cache_dtype=cache_dtype)).backends
        (backend,) = [backend for backend in offered if backend.name == name]
        assert (backend.refusal(model, device, dtype) is None) == accepted, question


@pytest.mark.parametrize(
    ("head_size", "queries", "window", "cap", "image_prefix"),
    [
        pytest.param(256, 64, 4096, 50.0, False, id="gemma2-prefill"),
        pytest.param(256, 1, 0, 50.0, False, id="gemma2-decode"),
        pytest.param(256, 64, 1024, 0.0, True, id="gemma3-images"),
        pytest.param(512, 64, 0, 0.0, False, id="gemma4-prefill"),
    ],
)
def test_triton_attention_fits_a_t4(call, head_size, queries, window, cap, image_prefix):
    needed = call(simulated.attention_shared_bytes, head_size, queries, window, cap, image_prefix)
    assert 0 < needed <= 64 * 1024


def test_a_low_bit_cache_needs_nothing_of_flashinfer(serve):
    config = serve("gemma2", [A100], "--kv-cache-dtype", "rotorquant4")
    assert "attention ROTORQUANT" in str(config.log) and "FlashInfer" not in str(config.log)
