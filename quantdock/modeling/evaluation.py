"""Perplexity, and KL divergence from a baseline, over windows of tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantdock.checkpoint.files import first_line
from quantdock.errors import QuantdockError

_ROWS = 128  # of logits at a time: a whole window's softmax can take gigabytes


@dataclass(frozen=True)
class Quality:
    tokens: int  # that were predicted: all but each window's first
    perplexity: float
    baseline_perplexity: float | None = None
    kl_divergence: float | None = None  # KL(baseline || model), in nats a token
    top1_agreement: float | None = None


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """None if the folder has no tokenizer, where Transformers would make up an empty one."""
    from transformers import AutoTokenizer

    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "*.tiktoken")):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        hint = "; pass --trust-remote-code to run it" * ("trust_remote_code" in str(error))
        raise QuantdockError(
            f"{folder}: cannot load the tokenizer: {first_line(error)}{hint}"
        ) from error


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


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


@torch.no_grad()
def measure(
    windows: Iterable[Tensor],
    model: Callable[[Tensor], Tensor],
    baseline: Callable[[Tensor], Tensor] | None = None,
) -> Quality:
    """Each callable maps one window of token ids [T] to its logits [T, vocabulary]."""
    tokens, loss, baseline_loss, divergence, agreed = 0, 0.0, 0.0, 0.0, 0
    for window in windows:
        logits = model(window)[:-1]
        expected = None if baseline is None else baseline(window)[:-1].to(logits.device)
        if expected is not None and expected.shape != logits.shape:
            raise QuantdockError(
                f"the baseline has {expected.shape[1]} tokens in its vocabulary and the model "
                f"{logits.shape[1]}: compare a model with the one it was made from"
            )
        targets = window[1:, None].to(logits.device)
        tokens += len(targets)
        for start in range(0, len(targets), _ROWS):
            rows = slice(start, start + _ROWS)
            own = logits[rows].float().log_softmax(-1)
            loss -= float(own.gather(1, targets[rows]).sum())
            if expected is not None:
                true = expected[rows].float().log_softmax(-1)
                baseline_loss -= float(true.gather(1, targets[rows]).sum())
                agreed += int((true.argmax(-1) == own.argmax(-1)).sum())
                divergence += float((true - own).mul_(true.exp_()).sum())
    if not math.isfinite(loss + baseline_loss + divergence):
        raise QuantdockError("the model's output is NaN or infinite: try --dtype float32")

    def perplexity(total: float) -> float:
        return math.exp(min(total / tokens, 700))

    if baseline is None:
        return Quality(tokens, perplexity(loss))
    return Quality(
        tokens, perplexity(loss), perplexity(baseline_loss), divergence / tokens, agreed / tokens
    )


def text_windows(tokenizer: Any, text: str, length: int, count: int, origin: object) -> Tensor:
    """The first ``count`` windows of a text, or as many as it has. A short text is one window."""
    leading, ids = leading_tokens(tokenizer), encode(tokenizer, text)
    length = min(length, len(leading) + len(ids))
    if length < 2 or not text.strip():
        raise QuantdockError(f"{origin} holds no text to predict: give a longer one")
    return cut_windows(ids, length, leading)[:count]


def logits_of(model: Any) -> Callable[[Tensor], Tensor]:
    return lambda window: model(window[None].to(model.device), use_cache=False).logits[0]
