"""One server, started as a user starts it, doing what users do every day."""

import contextlib
import json
import re
import socket
import time

import psutil
import pytest
import torch

from benchmarks import load
from quantdock import __version__
from tests import engines
from tests.models import dequantized_model, prompt_logprobs
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, TOKENS
from tests.vllm_plugin.folders import MIXED_LAYERS, quantized

pytestmark = pytest.mark.engine

LONG = torch.randint(3, 256, (200,), generator=torch.Generator().manual_seed(1)).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("server")
    return quantized(root, bits=3, per_layer=MIXED_LAYERS, lm_head=True, embeddings=True)


@pytest.fixture(scope="module")
def adapted(folder):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    with pytest.MonkeyPatch.context() as patch:
        # Beside GPTQModel, PEFT insists on Optimum even for a dense model.
        for module in (
            "tuners.lora.awq",
            "tuners.lora.gptq",
            "utils.other",
            "utils.quantization_utils",
        ):
            patch.setattr(f"peft.{module}.is_gptqmodel_available", lambda: False)
        model = get_peft_model(dequantized_model(folder), config).eval()
    model.save_pretrained(folder.parent / "adapter", save_embedding_layers=False)
    return model


@pytest.fixture(scope="module")
def server(folder, adapted):
    flags = ["--dtype", "float32", "--max-num-batched-tokens", "64", "--enable-lora"]
    flags += ["--lora-modules", f"adapter={folder.parent / 'adapter'}"]
    flags += ["--worker-extension-cls", "tests.vllm_plugin.publishing_worker.Extension"]
    with engines.serve(folder, *flags, env=EXACT | {"QUANTDOCK_PLAN": "0"}, fresh=True) as started:
        yield started


def engine_of(server):
    return psutil.Process(int(re.search(r"EngineCore\w* pid=(\d+)", server.log)[1]))


def is_forked(server):
    """A new process would have torch at another address."""
    both = psutil.Process(server.pid), engine_of(server)
    maps = (each.memory_maps(grouped=False) for each in both)
    return len({next(m.addr for m in each if "libtorch_cpu" in m.path) for each in maps}) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="on our CPU platform")
def test_the_engine_imports_nothing_twice_and_keeps_its_threads(server):
    assert is_forked(server)
    assert f" {torch.get_num_threads()} threads" in server.log


@pytest.mark.slow
def test_a_chosen_start_method_stands_and_an_empty_cache_takes_no_memory(folder):
    flags = "--kv-cache-memory-bytes", 4 << 30
    with engines.serve(folder, *flags, env={engines.START_METHOD: "spawn"}, fresh=True) as server:
        assert not is_forked(server)
        assert torch.cuda.is_available() or engine_of(server).memory_info().rss < 3 << 30


def test_lora_matches_peft_and_leaves_the_base_alone(server, folder, adapted):
    expected, base = (prompt_logprobs(m, TOKENS) for m in (adapted, dequantized_model(folder)))
    assert (expected - base).abs().mean() > 0.2
    error = (server.prompt_logprobs(TOKENS, model="adapter") - expected).abs().mean()
    print(f"mean log-probability error {error:.6f}")
    assert error < FLOAT32_ERROR
    assert (server.prompt_logprobs(TOKENS) - base).abs().max() < FLOAT32_ERROR


def test_a_chunked_prompt_and_then_its_cached_prefix(server, folder):
    logits = dequantized_model(folder)(torch.tensor([LONG])).logits[0, -1]
    hits = []
    for _ in range(2):
        answer = server.post(
            "/v1/completions", prompt=LONG, max_tokens=1, temperature=0, logprobs=0
        )
        found = answer["choices"][0]["logprobs"]["token_logprobs"][0]
        assert abs(found - logits.log_softmax(-1).max()) < FLOAT32_ERROR
        hits.append(load.metric(server, "prefix_cache_hits_total"))
    assert hits[1] - hits[0] >= 128


def test_a_stream_adds_up_to_the_whole_answer(server):
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "seed": 3}
    whole = server.post("/v1/chat/completions", **request)["choices"][0]["message"]["content"]
    with server.open("/v1/chat/completions", stream=True, **request) as response:
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == whole
    assert len(set(whole)) > 5


def test_the_log_and_the_metrics_say_what_is_running(server):
    from prometheus_client.parser import text_string_to_metric_families

    def scrape():
        with server.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {family.name: family.samples for family in families}

    earlier, found = scrape(), scrape()
    assert found["quantdock:scrapes"][0].value == earlier["quantdock:scrapes"][0].value + 1
    assert server.log.count("made it fail with ZeroDivisionError") == 1
    assert server.log.count(f"quantdock {__version__}\n") == 1
    assert found["quantdock:info"][0].labels["version"] == __version__
    kernels = found["quantdock:kernel_layers"]
    assert {sample.labels["kernel"] for sample in kernels} <= {"cpu-exact", "cuda"}
    assert "3" in {sample.labels["bits"] for sample in kernels}
    off = [sample.labels["feature"] for sample in found["quantdock:feature_on"] if not sample.value]
    assert len(off) < 5 and "the safe choice of float16" in off


def test_concurrent_and_cancelled_requests_leave_no_trace(server):
    before = server.prompt_logprobs(TOKENS)
    assert load.send_all(server, range(48), clients=16) == dict.fromkeys(load.KINDS, 8)
    assert load.drains(server)
    assert torch.equal(server.prompt_logprobs(TOKENS), before)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on our CPU platform")
def test_a_killed_server_leaves_no_engine_and_frees_its_port(server):
    """The last test here, since it ends the server."""
    engine, port = engine_of(server), int(server.url.rpartition(":")[2])
    engine.suspend()  # so that the port cannot come free merely by its end
    psutil.Process(server.pid).kill()
    wait_until(lambda: not is_running(server.pid))
    socket.create_server(("127.0.0.1", port)).close()
    engine.resume()
    wait_until(lambda: not is_running(engine.pid))


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
