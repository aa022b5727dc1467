"""The real TGI for tests, where it is installed. In one process, a test is its router."""

import asyncio
import os
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from tests.models import prompt_logprobs

needs_server = pytest.mark.skipif(
    not (find_spec("text_generation_server") and find_spec("loguru")),
    reason="TGI's Python server is not installed (it is not on PyPI)",
)
needs_launcher = pytest.mark.skipif(
    shutil.which("text-generation-launcher") is None,
    reason="text-generation-launcher is not on PATH",
)
needs_router = pytest.mark.skipif(
    not (shutil.which("text-generation-launcher") and shutil.which("text-generation-router")),
    reason="text-generation-launcher and text-generation-router are not both on PATH",
)

PROMPT = "The quick brown fox jumps over the lazy dog, twice."
CACHE_BYTES = 256 << 20  # on a CPU, TGI would take 95% of the free memory
ENVIRONMENT = {
    "ATTENTION": "flashinfer" if torch.cuda.is_available() else "flashdecoding-ipex",
    "PREFIX_CACHING": "0",
    "REQUEST_LOGPROBS": "1",
}
EXACT = {} if torch.cuda.is_available() else {"QUANTDOCK_KERNEL": "cpu-exact"}


@dataclass
class Generation:
    tokens: list[int]  # the prompt, then the new ones
    logprobs: torch.Tensor  # of each token after the first
    text: str

    def error(self, reference):
        """The mean distance from the log-probabilities of a Transformers model."""
        return float((self.logprobs - prompt_logprobs(reference, self.tokens)).abs().mean())


def generate(call, prompt=PROMPT, new_tokens=6, adapter=None):
    """Warm up, prefill and decode through ``call(method, request)``, as the router does."""
    from text_generation_server.pb import generate_pb2 as pb

    greedy = dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty"), 1.0)
    request = pb.Request(
        inputs=prompt,
        input_chunks=pb.Input(chunks=[pb.InputChunk(text=prompt)]),
        truncate=200,
        parameters=pb.NextTokenChooserParameters(**greedy),
        stopping_parameters=pb.StoppingCriteriaParameters(
            max_new_tokens=new_tokens, ignore_eos_token=True
        ),
        prefill_logprobs=True,
        adapter_id=adapter,
    )
    batch = pb.Batch(requests=[request], size=1)
    call("Warmup", pb.WarmupRequest(batch=batch, max_prefill_tokens=256, max_total_tokens=256))
    answer = call("Prefill", pb.PrefillRequest(batch=batch))
    steps = list(answer.generations)
    while answer.HasField("batch"):
        answer = call("Decode", pb.DecodeRequest(batches=[answer.batch]))
        steps += answer.generations
    if not steps:  # only the first shard reports the first request
        return None
    parts = [steps[0].prefill_tokens, *(step.tokens for step in steps)]
    logprobs = torch.tensor([value for part in parts for value in part.logprobs][1:])
    tokens = [token for part in parts for token in part.ids]
    return Generation(tokens, logprobs, steps[-1].generated_text.text)


def import_models():
    from tgi_layers import hook

    hook.install()
    with mock.patch.dict(os.environ, ENVIRONMENT), torch.enable_grad():  # TGI switches it off
        import text_generation_server.models as models
    return models


@torch.no_grad()
def load(folder, quantize=None, dtype="float16", adapters=None, sharded=False):
    """A model from TGI's own factory, in this process."""
    models = import_models()
    from text_generation_server.models.globals import set_adapter_to_index
    from text_generation_server.utils.adapter import parse_lora_adapters

    indexes = {}
    adapters = parse_lora_adapters(adapters)
    arguments = adapters, None, sharded, quantize, None, dtype, None, False, None, indexes
    model = models.get_model_with_lora_adapters(str(folder), *arguments)
    set_adapter_to_index(indexes)
    return model


@torch.no_grad()
def run(model, **options):
    """``generate`` through TGI's gRPC service, without the socket."""
    from text_generation_server.cache import Cache
    from text_generation_server.server import TextGenerationService

    service = TextGenerationService(model, Cache(), [])
    free_memory = "text_generation_server.models.flash_causal_lm.get_free_memory"
    with mock.patch(free_memory, return_value=CACHE_BYTES):
        return generate(
            lambda name, request: asyncio.run(getattr(service, name)(request, None)), **options
        )
