"""What a layer's name says about its place in the model."""

import re

HEAD = r"(^|\.)(lm_head|embed_out)$"
EMBEDDING = r"(^|\.)(embed_(tokens\w*|in|positions)|\w*embeddings?|wte|wpe)$"
_RENAMED_EXPERT = re.compile(r"(\.block_sparse_moe\.experts\.\d+\.)(gate|down|up)_proj$")
_NUMBERED = {"gate": "w1", "down": "w2", "up": "w3"}


def is_head(layer: str) -> bool:
    return re.search(HEAD, layer) is not None


def is_embedding(layer: str) -> bool:
    return re.search(EMBEDDING, layer) is not None


def usual_name(layer: str) -> str:
    """llm-compressor saves Mixtral's experts under names that no dense model has."""
    return _RENAMED_EXPERT.sub(lambda found: found[1] + _NUMBERED[found[2]], layer)
