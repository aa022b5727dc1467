"""For scripts in which GPTQModel starts the engine. They need not import quantdock."""

import atexit
import weakref
from collections.abc import Callable
from typing import Any

from vllm_plugin import features

_RENAMED = {"max_length": "max_tokens", "min_length": "min_tokens", "num_return_sequences": "n"}


@features.patch("gptqmodel.models.base:BaseQModel.generate", features.OLDER_CALLS)
def generate(original: Callable[..., Any], model: Any, /, *inputs: Any, **options: Any) -> Any:
    """GPTQModel refuses the call that its own examples for vLLM once made.

    That one, ``prompts=`` with ``max_length=``, samples and gives request outputs.
    """
    from vllm import LLM, SamplingParams

    is_older = "prompts" in options and options.get("max_length") is not None
    if inputs or not is_older or not isinstance(model.model, LLM):
        return original(model, *inputs, **options)
    prompts, adapter = options.pop("prompts"), options.pop("lora_request", None)
    settings = {
        _RENAMED.get(key, key): value for key, value in options.items() if value is not None
    }
    settings.pop("pad_token_id", None)  # nothing is padded
    if not settings.pop("do_sample", True):
        settings["temperature"] = 0.0
    if (ends := settings.pop("eos_token_id", None)) is not None:
        settings["stop_token_ids"] = [ends] if isinstance(ends, int) else list(ends)
    return model.model.generate(prompts, SamplingParams(**settings), lora_request=adapter)


def stop_engines_at_exit() -> None:
    """vLLM stops its engine in a ``weakref`` finalizer, and ``multiprocessing`` waits for it.

    Exit handlers run newest first. GPTQModel makes a finalizer before ``multiprocessing`` is
    imported, which puts the wait first, and so the script would never end.
    """
    import multiprocessing.util  # noqa: F401 - registers the wait

    atexit.register(weakref.finalize._exitfunc)  # type: ignore[attr-defined]
