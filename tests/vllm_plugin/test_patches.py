"""Whatever a later vLLM changes, dense models work, and packed ones are right or refused."""

import contextlib
import re

import pytest
import torch

from quantdock.hosting.patching import locate
from tests import engines
from tests.models import dequantized_model
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, scores_of
from tests.vllm_plugin.folders import quantized
from tests.vllm_plugin.releases import A_COMMENT, rewrite

pytestmark = pytest.mark.engine
slow = pytest.mark.slow

HOOK = "vllm.model_executor.layers.quantization:register_quantization_config"
REFUSAL = r"is off, because this vLLM .* supports vLLM 0\.35 and 0\.36"


def every_patch():
    from vllm_plugin import monitoring
    from vllm_plugin.cpu.patches import CPU_PATCHES
    from vllm_plugin.patches import PATCHES

    return *PATCHES, *CPU_PATCHES, *monitoring.PATCHES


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

    from vllm_plugin import patches

    rows = every_patch()
    with removed(target):
        load_general_plugins()
        patches.install(*(row for row in rows if row.target == target))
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


def is_served_without(target, folders):
    result = engines.run(serve_without, target, *folders, env=EXACT)
    (packed, dense), (packed_twin, dense_twin) = result.value, folders.values()
    assert dense.error(dense_twin) < FLOAT32_ERROR, target
    assert re.search(f"{REFUSAL}. Without it, ", result.log), target
    if isinstance(packed, str):
        assert re.search(REFUSAL, packed), target
        return False
    assert packed.error(packed_twin) < FLOAT32_ERROR, target
    return True


@pytest.mark.parametrize(
    ("target", "is_served"),
    [
        (HOOK, False),
        ("vllm.engine.arg_utils:EngineArgs.create_engine_config", False),  # for its soft cap
        ("vllm.config.model:ModelConfig._verify_quantization", True),
    ],
)
def test_without_one_target(folders, target, is_served):
    assert is_served_without(target, folders) == is_served


@slow
def test_without_each_target(folders):
    targets = engines.run(lambda: {patch.target for patch in every_patch()}).value
    needed = [target for target in sorted(targets) if not is_served_without(target, folders)]
    assert [target.partition(":")[2] for target in needed] == [
        "ModelConfig.maybe_untie_word_embeddings",
        "EngineArgs.create_engine_config",
        "BaseModelLoader.create_model",
        "DefaultModelLoader.get_all_weights",
    ]


def test_every_probe_passes_on_this_vllm():
    def lost():
        from vllm_plugin import features, patches
        from vllm_plugin.cpu.worker import supply_layers

        patches.install(*patches.PATCHES)
        supply_layers()
        return features.FEATURES.lost

    assert engines.run(lost).value == {}


GEMMA = "vllm.model_executor.models.gemma2:Gemma2"
QWEN = "transformers.models.qwen2.modeling_qwen2:Qwen2DecoderLayer.forward"
TOP_P = "vllm.v1.worker.cpu.sampler:apply_top_k_top_p"
CACHE = "vllm.v1.worker.utils:_allocate_kv_cache_buffer"
POSITIONS = "vllm._cpu_ops:prepare_pos_seq_lens_cpu"
SCAN = "vllm._cpu_ops:mamba_chunk_scan_fwd_cpu"


def after_edits(folder, edits, **options):
    def serve():
        for edit in edits:
            rewrite(*edit)
        return scores_of(engines.load(folder, dtype="float32", max_model_len=64, **options))

    return engines.run(serve, env=EXACT)


def test_new_comments_and_names_turn_nothing_off(folders):
    (packed, twin), _ = folders.items()
    methods = [f"{GEMMA}{part}.forward" for part in ("DecoderLayer", "Attention", "MLP")]
    edits = [(target, *A_COMMENT) for target in (*methods, TOP_P, CACHE, POSITIONS)]
    result = after_edits(packed, [*edits, (SCAN, r"(?s)\bdt(:.*?\s)dt,", r"steps\1steps,")])
    assert "is off" not in result.log and "1 decoder layers fused" in result.log
    assert result.value.error(twin) < FLOAT32_ERROR


@pytest.mark.parametrize(
    ("family", "edit", "weight"),
    [
        ("gemma2", (f"{GEMMA}Attention.forward", r"attn\(q,", "attn(q * 2,"), "q_proj.weight"),
        pytest.param(
            "qwen2", (QWEN, r"self.mlp\(\w+\)", r"\g<0> * 2"), "down_proj.weight", marks=slow
        ),
    ],
)
def test_a_layer_that_computes_something_else_is_not_fused(tmp_path, family, edit, weight):
    """Each edit does what doubling a weight would."""
    folder = quantized(tmp_path, family)
    twin, result = dequantized_model(folder), after_edits(folder, [edit])
    for name, parameter in twin.named_parameters():
        parameter.data *= 1 + name.endswith(weight)
    assert re.search("one call on the CPU is off, .* a third slower", result.log)
    assert result.value.error(twin) < FLOAT32_ERROR


def test_each_failed_probe_costs_only_its_own_feature(folders):
    (packed, twin), _ = folders.items()
    edits = [
        (TOP_P, r"pytorch\(logits, k, p", "pytorch(logits, k + 1, p"),
        (CACHE, r"zeros\(buf_size", "zeros(buf_size + (raw_size < 4096)"),
        (SCAN, r"(?s)(_C.*?)B,(\s+)C,", r"\1C,\2B,"),
    ]
    result = after_edits(packed, edits)
    lost = re.findall("quantdock: (.*) is off", result.log)
    assert len(lost) == 3 and all(map(" ".join(lost).count, ["sampling", "cache", "recurrent"]))
    assert "1 decoder layers fused" in result.log and result.value.error(twin) < FLOAT32_ERROR


def test_an_operator_whose_arguments_have_moved_is_never_called(folders):
    edit = POSITIONS, r"(?s)(_C.*?)pos,(\s+)seq_lens", r"\1seq_lens,\2pos"
    with pytest.raises(engines.EngineError, match=r"serving on the CPU is off.*pos_seq_lens"):
        after_edits(next(iter(folders)), [edit])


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
