"""What a layer's name says about its place in the model."""

import re

HEAD = r"(^|\.)(lm_head|embed_out)$"
EMBEDDING = r"(^|\.)(embed_(tokens\w*|in|positions)|\w*embeddings?|wte|wpe)$"


def is_head(layer: str) -> bool:
    return re.search(HEAD, layer) is not None


def is_embedding(layer: str) -> bool:
    return re.search(EMBEDDING, layer) is not None
