"""A head for the models that vLLM builds with none, such as Gemma-2, where the files have one."""

from typing import Any

from torch import nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from quantdock.checkpoint.config.names import is_head


def has_head(model: nn.Module) -> bool:
    """On any stage of a pipeline."""
    return any(is_head(n) or isinstance(each, ParallelLMHead) for n, each in model.named_modules())


def add_head(model: Any, config: Any, model_config: Any) -> Any:
    """The head that now gives the logits in place of the embedding, or None if none is needed."""
    is_stored = getattr(model_config, "quantdock_head", "absent") != "absent"
    is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", True)
    is_tied |= model_config.word_embeddings_untied_by_checkpoint  # by a copy, which is dropped
    processors = [each for each in model.modules() if isinstance(each, LogitsProcessor)]
    generates = model_config.runner_type == "generate" and len(processors) == 1
    if is_tied or not is_stored or not generates or has_head(model):
        return None
    sizes = processors[0].org_vocab_size, model_config.get_hidden_size()
    with set_current_vllm_config(config), config.device_config.device:
        head = model.lm_head = ParallelLMHead(*sizes, params_dtype=model_config.dtype)
    processors[0].register_forward_pre_hook(lambda _, arguments: (head, *arguments[1:]))
    return head
