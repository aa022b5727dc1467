"""Imported once by the process that ``engines.run`` forks from, so that no engine need do it."""

import gc
import importlib

import torch
from vllm.model_executor.models import registry

for module in (
    "tests.engines",
    "transformers.models.llama.modeling_llama",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.llm",
    "vllm.model_executor.layers.fused_moe",
    "vllm.model_executor.models.transformers",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.gpu_worker",
):
    importlib.import_module(module)
importlib.import_module("vllm.model_executor.layers.quantization").get_quantization_config("gptq")

# vLLM starts a fresh interpreter in both cases, to protect a CUDA context that there is none of.
registry._run_in_subprocess = lambda function: function()
torch.cuda._is_in_bad_fork = lambda: False
torch.compile(torch.neg, backend="eager")(torch.zeros(1))  # its first use imports much
gc.freeze()
