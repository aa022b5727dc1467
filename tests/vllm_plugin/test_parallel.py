"""Two ranks on vLLM's own executors, with the shapes that do not divide evenly."""

import functools
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests import engines
from tests.models import dequantized_model, save_dense, tiny_model
from tests.vllm_plugin.compare import (
    EXACT,
    FLOAT32_ERROR,
    assert_serves,
    measure,
    rounded_at_load,
    scores_of,
)
from tests.vllm_plugin.folders import MIXED_LAYERS, quantized

pytestmark = pytest.mark.engine
slow = pytest.mark.slow

# 896 inputs in groups of 128 put a group on both ranks, and one KV head is replicated.
AWKWARD = {"intermediate_size": 896, "num_key_value_heads": 1, "vocab_size": 288}
MARLIN = {"hidden_size": 256, "intermediate_size": 1792, "num_key_value_heads": 1, "head_dim": 256}
CHECKPOINTS = {
    "gptq": ("llama", AWKWARD, {"per_layer": MIXED_LAYERS, "lm_head": True, "embeddings": True}),
    "rotorquant": ("qwen2", AWKWARD, {"target": "rotorquant", "bits": 3}),
    "trellis": ("mixtral", AWKWARD, {"target": "rotorquant", "trellis": True, "lm_head": True}),
    "mixtral": ("mixtral", AWKWARD, {"bits": 3, "act_order": True}),
    "gptq_w3": ("opt", {"ffn_dim": 896}, {"bits": 3}),
    "gptq_v2_act_order": ("qwen2", AWKWARD, {"target": "gptq_v2", "bits": 2, "act_order": True}),
    "awq": ("qwen2", AWKWARD, {"target": "awq"}),
    "awq_channelwise": ("llama", AWKWARD, {"target": "awq", "group_size": -1}),
    "marlin": ("llama", MARLIN, {"target": "marlin"}),
    "marlin_channelwise": ("llama", MARLIN, {"target": "marlin", "group_size": -1}),
}
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
SPLITS = {"tensor": TENSOR, "pipeline": PIPELINE, "expert": EXPERT}
QUICK = {
    ("gptq", "tensor"),
    ("mixtral", "tensor"),
    ("mixtral", "expert"),
}
MATRIX = [(name, split) for name in CHECKPOINTS for split in ("tensor", "pipeline")]
MATRIX.append(("mixtral", "expert"))


def checkpoint(root, name):
    family, shape, settings = CHECKPOINTS[name]
    return quantized(root, family, shape, **{"group_size": 128, **settings})


@pytest.mark.parametrize(
    ("name", "split"),
    [pytest.param(*case, marks=[] if case in QUICK else slow) for case in MATRIX],
)
def test_multiprocessing(tmp_path, name, split):
    assert_serves(checkpoint(tmp_path, name), **SPLITS[split])


def experts_of_one_prefill_context(folder, rendezvous, rank, x):
    """vLLM's CPU runner has no prefill contexts, so its layer of experts runs without it."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(str(folder), dtype="float32").create_engine_config()
    vars(config.parallel_config).update(
        prefill_context_parallel_size=2, enable_expert_parallel=True
    )
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(2, rank, f"file://{rendezvous}", rank, "gloo")
        initialize_model_parallel(prefill_context_model_parallel_size=2)
        block = get_model(vllm_config=config).model.layers[0].block_sparse_moe
        with set_forward_context(None, config):
            return block(x)


def test_prefill_contexts_reach_each_others_experts(tmp_path):
    folder = quantized(tmp_path, "mixtral", {"num_hidden_layers": 1})
    tokens = torch.randn(2, 9, 128, generator=torch.Generator().manual_seed(0))
    run = functools.partial(
        engines.run, experts_of_one_prefill_context, folder, tmp_path / "rendezvous", env=EXACT
    )
    with ThreadPoolExecutor(2) as pool:
        found = torch.stack([each.value for each in pool.map(run, range(2), tokens)])
    wanted = dequantized_model(folder).model.layers[0].mlp(tokens)
    torch.testing.assert_close(found, wanted, rtol=0, atol=FLOAT32_ERROR)


def test_quantizing_at_load_gives_two_ranks_the_numbers_of_one_and_half_the_bytes(tmp_path):
    model = tiny_model(intermediate_size=896)
    folder = save_dense(model, tmp_path)
    one, two = (measure(folder, quantization="rotorquant", **split).value for split in ({}, TENSOR))
    assert two.error(rounded_at_load(model)) < FLOAT32_ERROR
    assert two.tokens == one.tokens and (two.logprobs - one.logprobs).abs().max() < FLOAT32_ERROR
    assert two.packed_bytes < 0.6 * one.packed_bytes


def keep_the_rendezvous_on_loopback():
    """Runs in each Ray worker: torch's store listens on every interface, whatever its host is."""
    import torch.distributed

    class LoopbackStore(torch.distributed.TCPStore):
        def __init__(self, host_name, port, **options):
            listener = socket.create_server((host_name, port))
            port = listener.getsockname()[1]
            super().__init__(host_name, port, master_listen_fd=listener.detach(), **options)

    torch.distributed.TCPStore = LoopbackStore


def scores_on_ray(folder, options):
    import psutil
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    # Even with the dashboard and usage reports off, this process asks cloud metadata addresses.
    Node.start_api_server = lambda *args, **kwargs: None
    # Ray read its environment when it was imported, which was before this process began.
    ray_constants.ENABLE_RAY_CLUSTER = False
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    with tempfile.TemporaryDirectory() as scratch:
        ray.init(
            address="local",
            num_cpus=1,
            num_gpus=2,
            include_dashboard=False,
            object_store_memory=100 << 20,
            runtime_env={
                "worker_process_setup_hook": f"{__name__}.keep_the_rendezvous_on_loopback"
            },
            _temp_dir=scratch,
        )
        try:
            llm = engines.load(
                folder, dtype="float32", distributed_executor_backend="ray", **options
            )
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            sockets = [each for process in family for each in process.net_connections()]
            return scores_of(llm), {each.laddr.ip.removeprefix("::ffff:") for each in sockets}
        finally:
            ray.shutdown()


@slow
@pytest.mark.parametrize(("name", "split"), [*sorted(QUICK), ("gptq", "pipeline")])
def test_ray(tmp_path, name, split):
    folder = checkpoint(tmp_path, name)
    workers = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback only
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    result = engines.run(scores_on_ray, folder, SPLITS[split], env=EXACT | workers)
    scores, addresses = result.value
    assert scores.error(dequantized_model(folder)) < FLOAT32_ERROR
    assert addresses <= {"127.0.0.1", "::1"}
