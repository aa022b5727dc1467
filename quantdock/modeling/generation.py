"""Greedy text from any supported checkpoint, for trying it out."""

from pathlib import Path

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer

from quantdock.checkpoint.files import first_line, locate
from quantdock.errors import QuantdockError
from quantdock.modeling import load_model


class Generator:
    def __init__(
        self,
        source: str | Path,
        *,
        dtype: str | None = None,
        revision: str | None = None,
        zero_points: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        folder = locate(source, revision)
        if not any(
            path for name in ("tokenizer*", "vocab.*", "*.model") for path in folder.glob(name)
        ):
            raise QuantdockError(f"{source} has no tokenizer files: copy them from the base model")
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # tokenizers raises bare Exceptions
            raise QuantdockError(
                f"{source}: cannot load the tokenizer: {first_line(error)}"
            ) from error
        on_gpu = torch.cuda.is_available()
        self.model = load_model(
            folder,
            dtype=dtype or ("auto" if on_gpu else "float32"),
            device_map="auto" if on_gpu else None,
            zero_points=zero_points,
            trust_remote_code=trust_remote_code,
        )

    def answer(self, prompt: str, system: str | None, max_new_tokens: int) -> str:
        """Through the chat template; a model without one continues the text."""
        if not self.tokenizer.chat_template:
            return self.complete(f"{system}\n\n{prompt}" if system else prompt, max_new_tokens)
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": prompt})
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise QuantdockError(
                f"the model's chat template refuses these messages: {error}"
            ) from error
        return self.complete(text, max_new_tokens, add_special_tokens=False)

    def complete(self, text: str, max_new_tokens: int, add_special_tokens: bool = True) -> str:
        ids = self.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]
        room = getattr(
            self.model.config, "max_position_embeddings", len(ids) + max_new_tokens
        ) - len(ids)
        if not ids or room < 1:
            raise QuantdockError(
                f"the prompt has {len(ids)} tokens; the model takes 1 to {len(ids) + room - 1}"
            )
        tokens = torch.tensor([ids], device=self.model.device)
        output = self.model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=min(max_new_tokens, room),
            do_sample=False,
        )
        return str(self.tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True))
