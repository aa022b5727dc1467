"""`vllm serve model.gguf`, on files from the ``gguf`` package's writer."""

import os
from urllib.error import HTTPError

import pytest

from tests import engines
from tests.gguf_files.test_reading import put_in_hub_cache
from tests.gguf_files.written import write
from tests.models import prompt_logprobs
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, TOKENS, measure

pytestmark = pytest.mark.engine

PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwAD"
    "hgGAWjR9awAAAABJRU5ErkJggg=="
)


def test_a_server_needs_no_flag(tmp_path):
    twin = write(path := tmp_path / "model.gguf")
    with engines.serve(path) as server:
        error = server.prompt_logprobs(TOKENS) - prompt_logprobs(twin, TOKENS)
        assert error.abs().mean() < 0.05
        messages = [{"role": "user", "content": "ab"}]
        answer = server.post("/v1/chat/completions", messages=messages, max_tokens=2)
        assert (answer["model"], answer["usage"]["prompt_tokens"]) == (str(path), 3)
        messages[0]["content"] = [{"type": "image_url", "image_url": {"url": PIXEL}}]
        with pytest.raises(HTTPError, match="400") as refused:
            server.post("/v1/chat/completions", messages=messages, max_tokens=2)
        assert "is not a multimodal model" in refused.value.read().decode()
        assert f"quantdock: serving the GGUF file {path}" in server.log


@pytest.mark.slow
def test_a_hub_name_offline(tmp_path):
    twin = write(path := tmp_path / "model.gguf", experts=True)
    put_in_hub_cache(path, tmp_path)
    offline = EXACT | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    with engines.serve("org/repo:Q4_K_M", "--dtype=float32", env=offline, fresh=True) as server:
        error = server.prompt_logprobs(TOKENS) - prompt_logprobs(twin, TOKENS)
    assert error.abs().mean() < FLOAT32_ERROR


@pytest.mark.slow
def test_a_file_as_its_own_draft(tmp_path):
    twin = write(path := tmp_path / "model.gguf")
    draft = {"method": "draft_model", "model": str(path), "num_speculative_tokens": 2}
    assert measure(path, speculative_config=draft).value.error(twin) < FLOAT32_ERROR


@pytest.mark.slow
@pytest.mark.skipif("GGUF_PLUGIN" not in os.environ, reason="run `make gguf`")
@pytest.mark.parametrize("is_first", [False, True])
def test_beside_the_other_plugin(is_first, tmp_path):
    twin = write(ours := tmp_path / "model.gguf")
    write(unknown := tmp_path / "other.gguf", {"general.architecture": "olmo2"})
    other = os.environ["GGUF_PLUGIN"]

    def routes():
        import sys

        sys.path.append(other)
        import vllm_gguf_plugin
        from vllm import EngineArgs

        import vllm_plugin

        for plugin in (vllm_plugin, vllm_gguf_plugin)[:: -1 if is_first else 1]:
            plugin.register()
        found, llm = [], engines.load(ours, dtype="float32")
        for path, options in (ours, {}), (ours, {"quantization": "gguf"}), (unknown, {}):
            args = EngineArgs(model=str(path), **options)
            with pytest.MonkeyPatch.context() as patch:  # it would look for a config.json
                patch.setattr("vllm.engine.arg_utils.ModelConfig", dict)
                config = args.create_model_config()
            found.append((config["quantization"], config["model_weights"]))
        return found, engines.prompt_logprobs(llm, TOKENS)

    result = engines.run(routes, env=EXACT)
    assert result.value[0] == [("quantdock", ""), ("gguf", str(ours)), ("gguf", str(unknown))]
    assert (result.value[1] - prompt_logprobs(twin, TOKENS)).abs().mean() < FLOAT32_ERROR
    for words in "gguf hands it to vllm-gguf-plugin", "as asked", "'olmo2', has not been checked":
        assert words in result.log
