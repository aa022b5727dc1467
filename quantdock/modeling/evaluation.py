"""Perplexity, and KL divergence from a baseline, over windows of tokens."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.errors import QuantdockError, first_line

_ROWS = 128  # of logits at a time: a whole window's softmax can take gigabytes
LOSS, BASELINE_LOSS, DIVERGENCE, AGREEMENT = range(4)

Logits = Callable[[Tensor], Tensor]  # from one window of token ids [T] to [T, vocabulary]


@dataclass(frozen=True)
class Quality:
    tokens: int  # that were scored
    perplexity: float
    baseline_perplexity: float | None = None
    kl_divergence: float | None = None  # KL(baseline || model), in nats a token
    top1_agreement: float | None = None
    worst_percent_kl: float | None = None  # the mean over the hundredth of tokens where it is most
    worst_percent_loss: float | None = None  # likewise, of the negative log-probability


@dataclass(frozen=True)
class Window:
    tokens: Tensor
    counted: Tensor | None = None  # which tokens to score, where that is not all but the first


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """None if the folder has no tokenizer, where Transformers would make up an empty one."""
    from transformers import AutoTokenizer

    patterns = "tokenizer*", "vocab.*", "*.tiktoken", "*.model"
    has_usual, tekken = any(any(folder.glob(each)) for each in patterns), folder / "tekken.json"
    # Mistral's own class has no chat template, and lacks parts of the usual interface.
    options = {"mistral_format": False} if tekken.exists() else {}
    try:
        if has_usual:
            return AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code, **options
            )
        return _from_tekken(tekken) if tekken.exists() else None
    except Exception as error:  # the tokenizers library raises bare Exceptions
        hint = "; pass --trust-remote-code to run it" * ("trust_remote_code" in str(error))
        raise QuantdockError(
            f"{folder}: cannot load the tokenizer: {first_line(error)}{hint}"
        ) from error


def _from_tekken(path: Path) -> Any:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # as Mistral's own does
    return tokenizer


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def render_chat(
    messages: list[dict[str, str]], tokenizer: Any, place: str, open_answer: bool = False
) -> str:
    """As the model's chat template writes it, or as plain paragraphs if it has none."""
    if not tokenizer.chat_template or not messages:
        return "\n\n".join(message["content"] for message in messages)
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=open_answer
        )
    except Exception as error:  # templates raise what they like
        raise QuantdockError(
            f"{place}: the chat template refused it: {first_line(error)}"
        ) from error


def leading_tokens(tokenizer: Any) -> list[int]:
    """The BOS token, if the tokenizer puts one first: such models go astray without it."""
    first = tokenizer("a").input_ids[:1]
    return first if first == [tokenizer.bos_token_id] else []


def cut_windows(ids: list[int], length: int, leading: list[int]) -> Tensor:
    """Every whole window, [windows, length], each opening with ``leading``."""
    step = length - len(leading)
    rows = [leading + ids[start : start + step] for start in range(0, len(ids) - step + 1, step)]
    return torch.tensor(rows, dtype=torch.int64).view(-1, length)


def check_vocabulary(windows: Tensor, size: int, origin: object) -> None:
    if windows.numel() and (largest := int(windows.max())) >= size:
        raise QuantdockError(
            f"{origin}: the tokenizer gives token {largest}, but the model has only {size}; "
            "use the tokenizer that came with the model"
        )


def measure(
    windows: Iterable[Tensor | Window], model: Logits, baseline: Logits | None = None
) -> Quality:
    return quality_of([score(window, model, baseline) for window in windows])


@torch.no_grad()
def score(window: Tensor | Window, model: Logits, baseline: Logits | None = None) -> Tensor:
    """[figures, scored tokens]: the row `LOSS`, and with a baseline the three after it."""
    window = window if isinstance(window, Window) else Window(window)
    logits = model(window.tokens)
    expected = None if baseline is None else baseline(window.tokens).to(logits.device)
    if expected is not None and expected.shape != logits.shape:
        raise QuantdockError(
            f"the baseline has {expected.shape[1]} tokens in its vocabulary and the model "
            f"{logits.shape[1]}: compare a model with the one it was made from"
        )
    targets = window.tokens[1:].to(logits.device)
    scored = torch.arange(len(targets))
    scored = scored if window.counted is None else scored[window.counted[1:]]
    parts = []
    for rows in scored.to(logits.device).split(_ROWS):
        true = None if expected is None else expected[rows]
        parts.append(_token_figures(logits[rows], true, targets[rows, None]))
    figures = torch.cat(parts, 1).double()
    if not figures.isfinite().all():
        raise QuantdockError("the model's output is NaN or infinite: try --dtype float32")
    return figures


def quality_of(scores: Sequence[Tensor]) -> Quality:
    """From each window's `score`."""
    figures = torch.cat(list(scores), 1)
    tokens, means = figures.shape[1], figures.mean(1).tolist()
    worst = figures.topk(math.ceil(tokens / 100)).values.mean(1).tolist()
    own = Quality(tokens, perplexity(means[LOSS]), worst_percent_loss=worst[LOSS])
    if len(figures) == 1:
        return own
    return replace(
        own,
        baseline_perplexity=perplexity(means[BASELINE_LOSS]),
        kl_divergence=means[DIVERGENCE],
        top1_agreement=means[AGREEMENT],
        worst_percent_kl=worst[DIVERGENCE],
    )


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _token_figures(logits: Tensor, expected: Tensor | None, targets: Tensor) -> Tensor:
    own = logits.float().log_softmax(-1)
    figures = [-own.gather(1, targets)[:, 0]]
    if expected is not None:
        true = expected.float().log_softmax(-1)
        agreed = (true.argmax(-1) == own.argmax(-1)).float()
        figures += [-true.gather(1, targets)[:, 0], (true - own).mul_(true.exp_()).sum(-1), agreed]
    return torch.stack(figures).cpu()


def text_windows(tokenizer: Any, text: str, length: int, count: int, origin: object) -> Tensor:
    """The first ``count`` windows of a text, or as many as it has. A short text is one window."""
    leading, ids = leading_tokens(tokenizer), encode(tokenizer, text)
    length = min(length, len(leading) + len(ids))
    if length < 2 or not text.strip():
        raise QuantdockError(f"{origin} holds no text to predict: give a longer one")
    return cut_windows(ids, length, leading)[:count]


def logits_of(model: Any) -> Logits:
    return lambda window: model(window[None].to(model.device), use_cache=False).logits[0]
