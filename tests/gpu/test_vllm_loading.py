"""Loading in real vLLM on a GPU: offloading, GPU-side loaders, reloading and published formats."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from tests import engines
from tests.models import dequantized_model
from tests.published.folders import FOLDERS
from tests.vllm_plugin import drafts
from tests.vllm_plugin.compare import scores_in_turn, scores_of
from tests.vllm_plugin.folders import pair, quantized

pytestmark = [pytest.mark.gpu, pytest.mark.engine]

SMALL = {
    "dtype": "float16",
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "gpu_memory_utilization": 0.03,
    "kv_cache_memory_bytes": 64 << 20,
}
GRAPHS = {"compilation_config": {"mode": 3, "cudagraph_capture_sizes": [1, 64]}}
CASES = {  # the family, and the engine's options
    "offload": ("llama", GRAPHS | {"cpu_offload_gb": 1}),
    "offloaded experts": ("mixtral", GRAPHS | {"cpu_offload_gb": 1}),
    "graphs": ("llama", GRAPHS),
    "fastsafetensors": ("llama", {"enforce_eager": True, "load_format": "fastsafetensors"}),
    "instanttensor": ("llama", {"enforce_eager": True, "load_format": "instanttensor"}),
}
EXPORTED = ({"bits": 4}, {"bits": 8, "sym": True, "per_layer": {"o_proj": None}}, {"bits": 3})
PROCESSES = 3  # for the published folders


def offloaded_bytes(model):
    return sum(t.nbytes for t in model.buffers() if hasattr(t, "_vllm_is_uva_offloaded"))


def before_and_after_a_reload(first, second, options):
    llm = engines.load(first, **SMALL, **options)
    before = scores_of(llm)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
    llm.reset_prefix_cache()
    return before, scores_of(llm), llm.apply_model(offloaded_bytes)[0]


def speculating(folder, draft):
    return scores_of(engines.load(folder, **SMALL, enforce_eager=True, speculative_config=draft))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An engine takes a minute or more to start, so they all start at once."""
    if not find_spec("vllm"):
        pytest.skip("needs vLLM")
    started, folders = {}, list(FOLDERS.values())
    with ThreadPoolExecutor(len(CASES) + PROCESSES + 3) as pool:
        options = SMALL | {"quantization": "quantdock", "enforce_eager": True}
        for share in (folders[i::PROCESSES] for i in range(PROCESSES)):
            future = pool.submit(engines.run, scores_in_turn, share, options)
            started |= dict.fromkeys(share, future)
        exported, stock = exports(tmp_path_factory.mktemp("exports")), {"VLLM_PLUGINS": ""}
        options = SMALL | {"enforce_eager": True}
        future = pool.submit(engines.run, scores_in_turn, list(exported), options, env=stock)
        started["exports"] = future, exported
        for build in drafts.eagle, drafts.mtp:
            (folder, draft), _ = build(tmp_path_factory.mktemp("draft"))
            started[build] = pool.submit(engines.run, speculating, folder, draft), folder
        for name, (family, options) in CASES.items():
            both = pair(tmp_path_factory.mktemp("loading"), family, {"hidden_size": 256}, bits=3)
            started[name] = (
                pool.submit(engines.run, before_and_after_a_reload, *both, options),
                both,
            )
        yield started


def exports(root):
    """Each packed folder, by its compressed-tensors form."""
    found = {}
    for i, settings in enumerate(EXPORTED):
        folder = quantized(root / str(i), shape={"hidden_size": 256}, group_size=128, **settings)
        convert(Checkpoint(folder), "compressed-tensors", folder.parent / "export")
        found[folder.parent / "export"] = folder
    return found


def test_our_export_serves_with_the_plugin_off(runs):
    future, folders = runs["exports"]
    result = future.result()
    assert "quantdock:" not in result.log
    for export, folder in folders.items():
        scores = result.value[export]
        assert not isinstance(scores, str), scores
        print(f"export: error {(error := scores.error(dequantized_model(folder))):.4f}")
        assert error < 0.02 and scores.packed_bytes == 0


@pytest.mark.parametrize("name", CASES)
def test_before_and_after_a_reload(runs, name):
    if (loader := CASES[name][1].get("load_format")) and not find_spec(loader):
        pytest.skip(f"needs {loader}")
    future, folders = runs[name]
    *scores, offloaded = future.result().value
    errors = [s.error(dequantized_model(f)) for s, f in zip(scores, folders, strict=True)]
    print(
        f"{name}: errors {torch.tensor(errors)}; {offloaded} of {scores[0].packed_bytes} offloaded"
    )
    assert max(errors) < 0.05
    assert (offloaded > scores[0].packed_bytes / 2) == ("offload" in name)


@pytest.mark.parametrize("build", [drafts.eagle, drafts.mtp])
def test_speculative_decoding(runs, build):
    future, folder = runs[build]
    error = future.result().value.error(dequantized_model(folder))
    print(f"{build.__name__}: error {error:.4f}")
    assert error < 0.05


@pytest.mark.parametrize("name", FOLDERS)
def test_a_published_folder(runs, name):
    result = runs[FOLDERS[name]].result()
    scores = result.value[FOLDERS[name]]
    assert not isinstance(scores, str), scores
    print(f"{name}: error {(error := scores.error(dequantized_model(FOLDERS[name]))):.4f}")
    assert error < 0.02
    assert "kernel cuda" in result.log and "reference" not in result.log
