"""Greedy text from any supported checkpoint, for trying it out."""

import sys
from pathlib import Path
from typing import Any

import torch

from quantdock.checkpoint.read.skeleton import empty_model
from quantdock.checkpoint.store.files import locate
from quantdock.cli.parts.loading import load_to_run, require_tokenizer
from quantdock.errors import QuantdockError
from quantdock.modeling.evaluation import encode, render_chat


class Generator:
    def __init__(
        self, source: str | Path, revision: str | None = None, trusted: bool = False, **options: Any
    ) -> None:
        """``options`` are for loading."""
        folder = locate(source, revision, weights=False)
        config = empty_model(folder, trusted).config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or sys.maxsize
        self.tokenizer = require_tokenizer(source, folder, trusted)
        self.model = load_to_run(locate(source, revision), trust_remote_code=trusted, **options)

    def complete(self, text: str, max_new_tokens: int, add_special_tokens: bool = True) -> str:
        ids = self.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]
        room = self.context - len(ids)
        if not ids or room < 1:
            raise QuantdockError(
                f"the prompt has {len(ids)} tokens; the model takes 1 to {self.context - 1}"
            )
        tokens = torch.tensor([ids], device=self.model.device)
        output = self.model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=min(max_new_tokens, room),
            do_sample=False,
        )
        return str(self.tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True))


class Conversation:
    """Through the chat template; a model without one continues the text."""

    def __init__(self, generator: Generator, system: str | None) -> None:
        self._generator = generator
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def answer(self, message: str, max_new_tokens: int) -> str:
        """The oldest exchanges are forgotten when the context is full."""
        generator, tokenizer = self._generator, self._generator.tokenizer
        self._turns.append({"role": "user", "content": message})
        while True:
            text = render_chat(self._system + self._turns, tokenizer, "the conversation", True)
            fits = len(encode(tokenizer, text)) + max_new_tokens <= generator.context
            if fits or len(self._turns) == 1:
                break
            del self._turns[:2]
        reply = generator.complete(text, max_new_tokens, not tokenizer.chat_template)
        self._turns.append({"role": "assistant", "content": reply})
        return reply
