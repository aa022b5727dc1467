"""Tokens of an image, which in some models see the whole image."""

import torch
from torch import Tensor


def image_ends(
    images: dict[int, list[tuple[int, int]]], starts: list[int], lengths: list[int]
) -> Tensor:
    """For each token of a step, where its image ends, or 0. ``images`` includes both ends."""
    ends = torch.zeros(starts[-1], dtype=torch.int32)
    for request, ranges in images.items():
        own = ends[starts[request] : starts[request + 1]]
        cached = lengths[request] - len(own)
        for first, last in ranges:
            own[max(first - cached, 0) : max(last + 1 - cached, 0)] = last + 1
    return ends
