"""SmolLM2-135M in real TGI processes: over HTTP through the router, and over the shard's socket."""

import json
import os

import pytest
import torch
from transformers import AutoTokenizer

from quantdock.checkpoint.store.files import locate
from tests.models import SMOL, dequantized_model, prompt_logprobs, quantize_folder
from tests.tgi_layers import real
from tests.tgi_layers.layers import edit_config
from tests.tgi_layers.processes import TIMEOUT, started

pytestmark = [pytest.mark.engine, real.needs_server]

PROMPT = (
    "Paris has been the capital of France for most of the last thousand years. The city lies on "
    "the Seine, and millions of people visit its museums every year. The best known of them is"
)
MESSAGES = [{"role": "user", "content": "Describe the city of Paris."}]
NEW_TOKENS = 16
TOLERANCE = 0.02  # the model before it was quantized is over five times as far


def smol(scratch, target, bits):
    return quantize_folder(locate(SMOL), scratch / target, target, bits, group_size=64)


def answers(server, tokenizer):
    """For each route, all the tokens, and the log-probabilities of the last of them."""
    prompt = tokenizer.encode(PROMPT)
    parameters = {"max_new_tokens": NEW_TOKENS, "details": True}

    whole = {"inputs": PROMPT, "parameters": parameters | {"decoder_input_details": True}}
    details = json.loads(server.post("/generate", whole))["details"]
    tokens = details["prefill"] + details["tokens"]
    assert [token["id"] for token in details["prefill"]] == prompt
    yield "/generate", [token["id"] for token in tokens], tokens[1:]

    lines = server.post("/generate_stream", {"inputs": PROMPT, "parameters": parameters})
    events = [json.loads(line[5:]) for line in lines.splitlines() if line.startswith("data:")]
    tokens = [event["token"] for event in events]
    assert events[-1]["generated_text"] == "".join(t["text"] for t in tokens if not t["special"])
    yield "/generate_stream", prompt + [token["id"] for token in tokens], tokens

    chat = {"messages": MESSAGES, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": True}
    answer = json.loads(server.post("/v1/chat/completions", chat))
    tokens = answer["choices"][0]["logprobs"]["content"]
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)
    new = [each for token in tokens for each in tokenizer.encode(token["token"])]
    assert (answer["usage"]["prompt_tokens"], len(new)) == (len(prompt), len(tokens))
    yield "/v1/chat/completions", prompt + new, tokens


def check_over_http(server, folder, *logged):
    twin, original = dequantized_model(folder), dequantized_model(locate(SMOL))
    for route, ids, tokens in answers(server, AutoTokenizer.from_pretrained(folder)):
        served = torch.tensor([token["logprob"] for token in tokens])
        error, to_original = (
            float((served - prompt_logprobs(model, ids)[-len(served) :]).abs().mean())
            for model in (twin, original)
        )
        print(f"{folder.name} {route}: {error:.4f} over {len(served)} tokens ({to_original:.2f})")
        assert len(served) >= NEW_TOKENS // 2
        assert error < TOLERANCE and to_original > 5 * TOLERANCE, route
    assert all(words in server.log for words in logged), server.log
    assert len(server.descendants()) >= 2  # the shard and the router
    assert server.stop() == (0, [])
    for process in "webserver", "shard":  # the launcher kills those that ignore the signal
        assert f"{process} terminated" in server.log and "Killing" not in server.log


@real.needs_router
@pytest.mark.parametrize(
    ("method", "target", "bits"),
    [("omniquant", "gptq", 3), ("rotorquant", "rotorquant", 4), ("awq-ipex", "awq", 4)],
)
def test_each_method_through_the_wrapper(method, target, bits, tmp_path):
    folder = smol(tmp_path, target, bits)
    flags = ["--model-id", folder, "--quantize", method, "--dtype", "float16"]
    with started("quantdock-tgi", *flags) as server:
        check_over_http(
            server, folder, f"{bits}-bit", f"(--quantize {method})", "quantdock: kernel"
        )


@real.needs_router
@pytest.mark.parametrize(
    ("target", "reason"),
    [("gptq", "has no fast kernel for 3-bit"), ("rotorquant", "does not know the method")],
)
def test_the_stock_launcher_serves_what_tgi_would_refuse(target, reason, tmp_path):
    folder = smol(tmp_path, target, 3)
    with started("text-generation-launcher", "--model-id", folder, "--dtype", "float16") as server:
        check_over_http(server, folder, f"TGI {reason}")


def test_an_attention_that_would_drop_the_soft_cap_is_refused_before_loading(tmp_path):
    # Without a head size, "paged" would be the launcher's own choice, which the plan replaces.
    (tmp_path / "config.json").write_text('{"model_type": "gemma2", "head_dim": 256}')
    with started("text-generation-server", "serve", tmp_path, ATTENTION="paged") as server:
        assert server.process.wait(TIMEOUT) == 1
        assert "quantdock: attention backend paged does not apply the soft cap" in server.log


def test_the_shard_takes_our_methods_directly(tmp_path):
    folder = smol(tmp_path, "gptq", 4)
    edit_config(folder, quantization={"quant_method": "omniquant"})
    command = ["serve", folder, "--quantize", "omniquant", "--dtype", "float16"]
    with started("text-generation-server", *command, REQUEST_LOGPROBS="1") as server:
        generation = server.generate_on_the_shard(PROMPT, NEW_TOKENS)
        assert generation.error(dequantized_model(folder)) < TOLERANCE
        assert "(--quantize omniquant)" in server.log
        assert server.stop() == (0, [])


@real.needs_launcher
def test_a_truncated_shard_stops_the_launcher_with_its_name(tmp_path):
    weights = smol(tmp_path, "rotorquant", 4) / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    with started("text-generation-launcher", "--model-id", weights.parent) as server:
        assert server.process.wait(TIMEOUT) == 1
        assert f"quantdock: {weights} is truncated" in server.log
