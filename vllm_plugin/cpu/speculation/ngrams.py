"""Drafts that repeat what followed a request's last few tokens before."""

import numpy as np

from vllm_plugin.cpu.operators.batch import Array


def continuation(tokens: Array, shortest: int, longest: int, count: int) -> list[int]:
    """After the latest of the longest matches. Without one there is no draft, which is free."""
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while length < min(longest, len(tokens) - 1):
        longer = ends[ends >= length]
        longer = longer[tokens[longer - length] == tokens[-1 - length]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    if not len(ends) or length < shortest:
        return []
    drafts: list[int] = np.resize(tokens[ends[-1] + 1 :][:count], count).tolist()  # a cycle goes on
    return drafts
