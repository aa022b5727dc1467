"""Whatever a later vLLM moves, dense models work, and packed ones are right or refused."""

import contextlib
import re

import pytest
import torch

from quantdock.hosting.patching import locate
from tests import engines
from tests.models import dequantized_model
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, scores_of
from tests.vllm_plugin.folders import quantized

pytestmark = pytest.mark.engine

LOADERS = "vllm.model_executor.model_loader"
HOOK = "vllm.model_executor.layers.quantization:register_quantization_config"
REFUSED = "serving packed weights"
# Each target, and the feature without which a packed Gemma-2 is refused.
TARGETS = {
    "vllm.engine.arg_utils:EngineArgs.create_model_config": None,
    "vllm.engine.arg_utils:EngineArgs.create_engine_config": "attention that keeps a soft cap",
    "vllm.config.model:_get_and_verify_dtype": None,
    f"{LOADERS}.utils:record_metadata_for_reloading": None,
    "vllm.config.model:ModelConfig.maybe_untie_word_embeddings": REFUSED,
    "transformers:PreTrainedConfig._dict_from_json_file": None,
    f"{LOADERS}.base_loader:BaseModelLoader.create_model": REFUSED,
    f"{LOADERS}.default_loader:DefaultModelLoader.get_all_weights": REFUSED,
    f"{LOADERS}.runai_streamer_loader:RunaiModelStreamerLoader.get_all_weights": None,
    "vllm.model_executor.layers.mamba.abstract:_get_mamba_checkpoint_alignment_info": None,
    "vllm.v1.attention.ops.triton_unified_attention:_get_tile_size": None,
    "torch._inductor.codegen.triton:TritonKernel._filter_pdl": None,
    "vllm.compilation.backends:VllmBackend.__call__": None,
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs": None,
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample": None,
    "vllm.v1.worker.cpu.sampler:apply_top_k_top_p": None,
    "vllm.v1.worker.utils:_allocate_kv_cache_buffer": None,
    "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention:register_cpu_gdn_attention_ops": None,
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig.__post_init__": None,
    HOOK: REFUSED,
}


@contextlib.contextmanager
def removed(target):
    """vLLM itself needs its code, so a target is gone whenever the plugin looks for it."""
    owner, name = locate(target)
    value, bases = vars(owner)[name], getattr(owner, "__mro__", ())[1:]
    inherited = [(base, vars(base)[name]) for base in bases if name in vars(base)]
    for holder, _ in (owner, value), *inherited:
        delattr(holder, name)
    try:
        yield
    finally:
        for holder, held in (owner, value), *inherited:
            setattr(holder, name, held)


def serve_without(target, *folders):
    from vllm.distributed import destroy_model_parallel
    from vllm.plugins import load_general_plugins

    with removed(target):
        load_general_plugins()
        from vllm_plugin import patches

        patches.install(*patches.PATCHES)
    install = patches.install
    patches.install = lambda *rows: removed(target)(install)(*rows)
    results = []
    for folder in folders:
        try:
            results.append(scores_of(engines.load(folder, dtype="float32", max_model_len=64)))
        except ValueError as error:
            results.append(str(error))
        destroy_model_parallel()
    return results


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("patches")
    packed = quantized(root, "gemma2", {"num_hidden_layers": 1}, bits=3)
    return {folder: dequantized_model(folder) for folder in (packed, root / "dense")}


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, marks=[] if refusal or i == 0 else pytest.mark.slow)
        for i, (target, refusal) in enumerate(TARGETS.items())
    ],
)
def test_without_one_target(folders, target):
    result = engines.run(serve_without, target, *folders, env=EXACT)
    (packed, dense), (packed_twin, dense_twin) = result.value, folders.values()
    assert dense.error(dense_twin) < FLOAT32_ERROR
    assert "is off, because this vLLM" in result.log
    if feature := TARGETS[target]:
        assert re.search(f"{feature} is off, .* supports vLLM 0.35 and 0.36", packed), packed
    else:
        assert packed.error(packed_twin) < FLOAT32_ERROR


def test_every_patch_is_tried_above_and_fits_this_vllm():
    def probed():
        from vllm_plugin.patches import PATCHES

        return {patch.target: patch.probe() for patch in PATCHES}

    found = engines.run(probed).value
    assert found == dict.fromkeys(set(TARGETS) - {HOOK}) and len(found) <= 20


def test_a_surprise_in_planning_leaves_a_dense_model_working(folders):
    def with_a_moved_helper():
        from vllm_plugin.planning import host

        del host.device
        return scores_of(engines.load(dense, dtype="float32", max_model_len=64))

    _, (dense, twin) = folders.items()
    result = engines.run(with_a_moved_helper)
    assert result.value.error(twin) < FLOAT32_ERROR and "soft cap is off" in result.log


def test_registering_twice_patches_once_and_starts_no_cuda():
    def patched_after_each_call():
        from transformers import PreTrainedConfig
        from vllm import EngineArgs

        import vllm_plugin

        seen = []
        for _ in range(3):
            seen.append((EngineArgs.create_model_config, PreTrainedConfig._dict_from_json_file))
            vllm_plugin.register()
        ours = [bool(function.quantdock_patches) for function in seen[1]]
        return ours, seen[1] == seen[2], torch.cuda.is_initialized()

    assert engines.run(patched_after_each_call).value == ([True, True], True, False)
