"""What a layer's name says about its place in the model."""

import re
from collections.abc import Callable
from typing import Any

HEAD = r"(^|\.)(lm_head|embed_out)$"
EMBEDDING = r"(^|\.)(embed_(tokens\w*|in|positions)|\w*embeddings?|wte|wpe)$"
# Ends the name of an embedding that is packed as a head is, with a row for each token.
TOKEN_ROWS = ".rows"
_TOKEN_EMBEDDING = r"(^|\.)(embed_tokens|embed_in|(word|tok)_embeddings|embeddings|wte)$"
_RENAMED_EXPERT = re.compile(r"(\.block_sparse_moe\.experts\.\d+\.)(gate|down|up)_proj$")
_NUMBERED = {"gate": "w1", "down": "w2", "up": "w3"}
_DRAFT_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"


def is_head(layer: str) -> bool:
    return re.search(HEAD, layer) is not None


def is_embedding(layer: str) -> bool:
    return re.search(EMBEDDING, layer) is not None


def is_token_matrix(layer: str) -> bool:
    """A head, or an embedding of tokens and not of positions."""
    return is_head(layer) or re.search(_TOKEN_EMBEDDING, layer) is not None


def is_router(layer: str) -> bool:
    """Of a mixture of experts, or a layer inside one."""
    return re.search(r"(^|[._])(gate|router)(\.|$)", layer) is not None


def is_expert(name: str) -> bool:
    """Of a routed expert's layer or tensor."""
    return re.search(r"(?<!shared_)experts\.", name) is not None


def is_of_a_draft(name: str, setting: Callable[[str], Any]) -> bool:
    """Of a block for multi-token prediction: named so, or numbered after the model's own."""
    if re.search(r"(^|\.)mtp(_\w+)?\.", name):
        return True
    block = any(map(setting, _DRAFT_COUNTS)) and re.search(r"(^|\.)layers\.(\d+)\.", name)
    return bool(block and int(block[2]) >= setting("num_hidden_layers"))


def has_token_rows(layer: str) -> bool:
    return layer.endswith(TOKEN_ROWS)


def usual_name(layer: str, numbered_experts: bool = True) -> str:
    """In the dense model. llm-compressor renames experts that are numbered there, as Mixtral's."""
    if numbered_experts:
        layer = _RENAMED_EXPERT.sub(lambda found: found[1] + _NUMBERED[found[2]], layer)
    return layer.removesuffix(TOKEN_ROWS)
