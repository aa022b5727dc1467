"""Bit fields and their inverse. A row of words is one little-endian stream of values."""

import math

import torch
from torch import Tensor


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _period(bits: int) -> tuple[int, int]:
    """The shortest run of whole values that fills whole bytes, as (values, bytes)."""
    length = math.lcm(bits, 8)
    return length // bits, length // 8


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Pack the last axis into int32 words, padding it with zeros to fill the last one."""
    values = values.to(torch.uint8)
    if short := -values.shape[-1] % (math.lcm(bits, 32) // bits):
        values = torch.nn.functional.pad(values, (0, short))
    count, size = _period(bits)
    runs = values.unflatten(-1, (-1, count))
    stream = runs.new_zeros(*runs.shape[:-1], size)
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        stream[..., byte] |= runs[..., i] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= runs[..., i] >> (8 - shift)
    return stream.flatten(-2).view(torch.int32)


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    """Unpack the last axis of integer words, of any width, into uint8 values."""
    count, size = _period(bits)
    shape = *words.shape[:-1], words.shape[-1] * words.itemsize // size, size
    stream = words.reshape(-1).contiguous().view(torch.uint8).view(shape)
    runs = stream.new_empty(*stream.shape[:-1], count)
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        value = stream[..., byte] >> shift
        if shift + bits > 8:
            value |= stream[..., byte + 1] << (8 - shift)
        runs[..., i] = value & ((1 << bits) - 1)
    return runs.flatten(-2)
