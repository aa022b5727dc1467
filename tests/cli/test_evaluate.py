import json
import math

import pytest
import torch

from quantdock import QuantdockError
from quantdock.modeling.evaluation import (
    cut_windows,
    encode,
    leading_tokens,
    load_tokenizer,
    measure,
)
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model

TEXT = "".join(f"Line {number * 37} of the text.\n" for number in range(40))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluate")
    (root / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    dense = save_dense(tiny_model(), root / "dense")
    return dense, quantize_folder(dense, root / "packed", bits=3), root / "text.txt"


@torch.no_grad()
def test_figures_match_transformers_loss_and_torchs_divergence(cli, folders):
    dense, packed, text = folders
    flags = ["--text", text, "--windows", 3, "--window-length", 200, "--dtype", "float32", "--json"]
    code, printed, error = cli("eval", packed, "--baseline", dense, *flags)
    assert code == 0, error
    figures = json.loads(printed)

    windows = torch.tensor(encode(load_tokenizer(dense), TEXT)[:600]).view(3, 200)
    own, true = (dequantized_model(folder)(windows, labels=windows) for folder in (packed, dense))
    logs = (output.logits[:, :-1].flatten(0, 1).log_softmax(-1) for output in (own, true))
    divergence = torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True)
    assert figures["tokens"] == 3 * 199
    assert figures["perplexity"] == pytest.approx(math.exp(own.loss), rel=1e-3)
    assert figures["baseline_perplexity"] == pytest.approx(math.exp(true.loss), rel=1e-3)
    assert figures["kl_divergence"] == pytest.approx(float(divergence), rel=1e-3)
    logs = [output.logits[:, :-1].flatten(0, 1).log_softmax(-1) for output in (own, true)]
    agreed = (logs[0].argmax(-1) == logs[1].argmax(-1)).float().mean()
    assert figures["top1_agreement"] == pytest.approx(float(agreed), abs=2e-3)
    each = torch.nn.functional.kl_div(*logs, reduction="none", log_target=True).sum(-1)
    assert figures["worst_percent_kl"] == pytest.approx(float(each.topk(6)[0].mean()), rel=1e-3)


@torch.no_grad()
def test_a_chat_is_scored_on_the_assistants_turns(cli, folders, tmp_path):
    turns = [("user", "Say no."), ("assistant", "No."), ("user", "No."), ("assistant", "Say no.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    figures = json.loads(cli("eval", folders[0], "--text", tmp_path / "chat.jsonl", "--json")[1])

    text = "user: Say no.\nassistant: No.\nuser: No.\nassistant: Say no.\nassistant:"
    ids = torch.tensor([encode(load_tokenizer(folders[0]), text)])
    labels = torch.full_like(ids, -100)
    for answer in slice(25, 28), slice(50, 57):
        labels[0, answer] = ids[0, answer]
    loss = dequantized_model(folders[0])(ids, labels=labels).loss
    assert (text[25:28], text[50:57], figures["tokens"]) == ("No.", "Say no.", 10)
    assert figures["perplexity"] == pytest.approx(math.exp(loss), rel=1e-3)

    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages[:1]}))
    assert (
        "no turn of the assistant" in cli("eval", folders[0], "--text", tmp_path / "chat.jsonl")[2]
    )


def test_windows_fit_the_model_and_the_text(cli, folders, tmp_path):
    dense, _, text = folders
    assert "(3 windows of up to 256 tokens)" in cli("eval", dense, "--text", text)[1]
    (tmp_path / "short.txt").write_text("Hello")
    assert "(1 window of 5 tokens)" in cli("eval", dense, "--text", tmp_path / "short.txt")[1]


def test_each_of_several_texts_gets_the_figures_that_it_gets_alone(cli, folders):
    dense, _, text = folders
    flags = "eval", dense, "--window-length", "0.125k", "--json", "--text", text
    alone = json.loads(cli(*flags, "--windows", 2)[1])
    both = json.loads(cli(*flags, "--text", __file__, "--windows", 4)[1])
    assert list(both["by_text"]) == [str(text), __file__] and both["tokens"] == 4 * 127
    assert both["by_text"][str(text)]["perplexity"] == alone["perplexity"]


def test_every_window_opens_with_bos_if_the_tokenizer_adds_it(folders):
    from tokenizers.processors import TemplateProcessing

    tokenizer = load_tokenizer(folders[0])
    assert leading_tokens(tokenizer) == []
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", 1)])
    windows = cut_windows([5, 6, 7, 8, 9], 3, leading_tokens(tokenizer))
    assert windows.tolist() == [[1, 5, 6], [1, 7, 8]]


def test_refusals(cli, folders, tmp_path):
    dense, _, text = folders
    (tmp_path / "empty.txt").write_text("\n\n")
    other = save_dense(tiny_model(vocab_size=128), tmp_path / "other")
    for flags, message in [
        (["--text", tmp_path / "empty.txt"], "holds no text"),
        (["--text", tmp_path / "absent.txt"], "absent.txt"),
        (["--text", text, "--baseline", other], "different tokenizers"),
        ([other], "different tokenizers"),
        (["--max-kl", 0.1], "needs --baseline"),
        (["--max-kl", "nan", "--baseline", dense], "give a number"),
        (["--column", "body"], "give that too"),
    ]:
        code, _, error = cli("eval", dense, *flags)
        assert code == 1 and message in error.splitlines()[-1]


def test_nan_is_an_error_and_not_a_figure():
    with pytest.raises(QuantdockError, match="NaN"):
        measure(torch.zeros(1, 4, dtype=torch.int64), lambda _: torch.full((4, 8), torch.nan))
