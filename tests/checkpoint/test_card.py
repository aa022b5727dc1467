import pytest
from huggingface_hub import ModelCard

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.card import Origin, model_card
from tests.models import save_dense, tiny_model
from vllm_plugin.routing.vllm_alone import checkpoint_refusal

HEADER = {"license": "mit", "language": ["en", "fr"], "pipeline_tag": "text-generation"}
SOURCE_CARD = """---
license: mit
language: [en, fr]
pipeline_tag: text-generation
base_model: someone/before-the-fine-tune
datasets: [private/chats]
---
Our notes.
"""


@pytest.fixture
def quantized(cli, tmp_path):
    source = save_dense(tiny_model(num_hidden_layers=1), tmp_path / "run")
    (source / "README.md").write_bytes(SOURCE_CARD.replace("\n", "\r\n").encode("utf-8-sig"))
    (text := tmp_path / "a`|<b>.txt").write_text("Some words. " * 50)

    def run(*flags):
        output = tmp_path / "out"
        flags = "--method", "rtn", "--calibration", text, "-o", output, *flags
        code, printed, error = cli("quantize", source, *flags)
        assert code == 0, error
        return output, ModelCard.load(output / "README.md"), printed

    return run


@pytest.mark.parametrize("flags", [[], ["--symmetric"]])
def test_the_card_and_the_report_say_what_routing_decides(quantized, flags):
    output, card, printed = quantized("--repo-id", "me/mine", *flags)
    assert card.data.to_dict() == HEADER | {"tags": ["quantdock", "rtn", "gptq", "4-bit"]}
    assert "vllm serve me/mine" in card.text and "Our notes" not in card.text
    reason = checkpoint_refusal(Checkpoint(output))
    assert (reason is None) == bool(flags)
    assert f"| vLLM | Yes | {f'No: `{reason}`' if reason else 'Yes'} |" in card.text
    assert f"Loads in vLLM: with {f'quantdock only, as {reason}' if reason else 'or'}" in printed
    divergence = printed.partition("original: ")[2][:5]
    assert f"| `local text` | 510 | {divergence}" in card.text and "<b>" not in card.text
    assert printed.endswith(f"Serve it with: vllm serve {output} --host 127.0.0.1\n")


def test_convert_rewrites_the_card(cli, quantized, tmp_path):
    output, before, _ = quantized()
    for target in "awq", "dense":
        assert cli("convert", output, "--to", target, "-o", tmp_path / target)[0] == 0
        card = ModelCard.load(tmp_path / target / "README.md")
        assert HEADER.items() <= card.data.to_dict().items()
        assert before.text.partition("| Text")[2] in card.text
        assert ("bits per weight" in card.text) == ("4-bit" in card.data.tags) == (target == "awq")


def test_only_a_hub_model_is_named_as_the_base(quantized, tmp_path):
    model = Checkpoint(quantized()[0])
    data = ModelCard(model_card(model, Origin(tmp_path / "run", "someone/tuned", {}))).data
    assert (data.base_model, data.base_model_relation) == ("someone/tuned", "quantized")
