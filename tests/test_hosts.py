"""Each format in each real host, against stock Transformers on the decoded weights."""

import copy
import math
from importlib.util import find_spec

import pytest
import torch

import quantdock
from tests import awq_layouts, engines, exl3_files, vendor_files
from tests.golden_layers import GOLDEN
from tests.models import dequantized_model, prompt_logprobs
from tests.published.folders import FOLDERS, with_tokenizer
from tests.tgi_layers import real
from tests.vllm_plugin.compare import EXACT, TOKENS, assert_serves, scores_in_turn
from tests.vllm_plugin.folders import edited, quantized

pytestmark = pytest.mark.filterwarnings("ignore:.*the config asks for")
needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")

WIDE = {"hidden_size": 256, "num_key_value_heads": 4}


def packed(**settings):
    return lambda root: quantized(root, shape=WIDE, group_size=128, **settings)


def kept(folder):
    return lambda root: with_tokenizer(folder, root / "copy")


def published(name):
    """With its one block twice, because TGI cannot run a Llama of one."""

    def second(tensors):
        return {n.replace("layers.0.", "layers.1."): copy.deepcopy(t) for n, t in tensors.items()}

    def lengthen(config):
        config["num_hidden_layers"] = 2
        by_layer = config["quantization_config"].get("extra_config", {})
        by_layer |= second(by_layer)

    def build(root):
        changes = {"tensors": lambda tensors: tensors.update(second(tensors)), "config": lengthen}
        folder = edited(kept(FOLDERS[name])(root), root / "longer", **changes)
        (folder / "quantization_config.json").unlink(missing_ok=True)
        return folder

    return build


FORMATS = {
    "GPTQ, symmetric": packed(sym=True),
    "GPTQ, 3-bit act-order": packed(bits=3, act_order=True),
    "OmniQuant, upstream's files": kept(min((GOLDEN / "checkpoints").iterdir())),
    "AWQ GEMM": packed(target="awq"),
    "AWQ GEMV": lambda root: awq_layouts.model_and_twin(root, "gemv")[0],
    "Marlin": packed(target="marlin"),
    "RotorQuant": packed(target="rotorquant"),
    "RotorQuant, trellis": packed(target="rotorquant", trellis=True),
    "compressed-tensors, 4-bit": published("ct-w4"),
    "compressed-tensors, 2 to 8 bits": published("ct-widths"),
    "compressed-tensors, `actorder: group`": published("ct-old-actorder"),
    "AutoRound, mixed widths": published("ar-widths"),
    "AutoRound, asymmetric": published("ar-w3-asymmetric"),
    "FP8 by block": published("fp8-block"),
    "NVFP4": published("ct-nvfp4"),
    "MXFP4": published("ct-mxfp4"),
    "Floats and integers in one file": published("ct-mixed"),
    "ModelOpt, FP8 and NVFP4": published("mo-mixed"),
    **vendor_files.BUILDERS,
    "EXL3": exl3_files.folder,
    "EXL3, half bits and a packed embedding": lambda root: exl3_files.folder(
        root, "gemma2", widths=exl3_files.HALF_WIDTHS, embedding_bits=4
    ),
}
# TGI has no class for these models.
NOT_IN_TGI = vendor_files.BUILDERS.keys() - {
    "ModelOpt NVFP4",
    "ModelOpt FP8, only in its side file",
    "FP8 without a config",
    "Fused layers in parts",
    "Parts stored fused",
}
# In parts that can run side by side. FlashAttention 3 takes gpt-oss's sinks only in bfloat16.
_ON_TRITON = ["gpt-oss", "An MTP block"]
_OTHERS = [name for name in FORMATS if name not in _ON_TRITON]
ON_THE_GPU = {str(i): (_OTHERS[i::3], {}) for i in range(3)}
ON_THE_GPU["triton"] = _ON_TRITON, {"attention_backend": "TRITON_ATTN"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [build(tmp_path_factory.mktemp("format")) for build in FORMATS.values()]


def check_served(host, errors, tolerance, names=FORMATS):
    by_format = dict(zip(names, errors, strict=True))
    print(f"{host}: largest mean error {max(errors):.5f}")
    assert not {name: error for name, error in by_format.items() if not error < tolerance}


def errors_in_vllm(folders, env, **options):
    options |= {"quantization": "quantdock", "max_model_len": 64, "kv_cache_memory_bytes": 64 << 20}
    scores = engines.run(scores_in_turn, folders, options, env=env).value

    def error(folder):
        if isinstance(found := scores[folder], str) or not found.packed_bytes:
            print(found)
            return math.inf
        return found.error(dequantized_model(folder))

    return list(map(error, folders))


@needs_vllm
@pytest.mark.slow
def test_vllm_on_the_cpu(folders):
    check_served("vLLM, CPU", errors_in_vllm(folders, EXACT, dtype="float32"), 1e-3)


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_vllm_on_two_ranks(name, tmp_path):
    assert assert_serves(FORMATS[name](tmp_path), tensor_parallel_size=2).value.packed_bytes


@needs_vllm
@pytest.mark.gpu
@pytest.mark.parametrize("part", ON_THE_GPU)
def test_vllm_on_the_gpu(part, tmp_path_factory):
    names, options = ON_THE_GPU[part]
    folders = [FORMATS[name](tmp_path_factory.mktemp("format")) for name in names]
    options = {"dtype": "float16", "enforce_eager": True, "gpu_memory_utilization": 0.03, **options}
    check_served("vLLM, GPU", errors_in_vllm(folders, {}, **options), 0.02, names)


@real.needs_server
def test_tgi(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
    served = [name for name in FORMATS if name not in NOT_IN_TGI]
    folders = [FORMATS[name](tmp_path_factory.mktemp("format")) for name in served]
    runs = (
        real.run(real.load(each, "quantdock"), prompt="12 + 34 = (56) - 7.") for each in folders
    )
    errors = [run.error(dequantized_model(each)) for run, each in zip(runs, folders, strict=True)]
    check_served("TGI, CPU", errors, 0.02, served)


def test_transformers(folders, monkeypatch):
    monkeypatch.setenv("QUANTDOCK_KERNEL", "cpu-exact")

    def error(folder):
        both = quantdock.load_model(folder, dtype=torch.float32), dequantized_model(folder)
        return float(torch.sub(*(prompt_logprobs(each, TOKENS) for each in both)).abs().mean())

    check_served("Transformers", list(map(error, folders)), 1e-3)
