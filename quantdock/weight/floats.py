"""Floating-point codes as codebooks: FP8 (E4M3), and the E2M1 of NVFP4 and MXFP4."""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
NVFP4_GROUP, MXFP4_GROUP = 16, 32

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_SHIFT = 7  # in a bfloat16


def float_codebook(bits: int, device: torch.device | str = "cpu") -> Tensor:
    """The float32 value of each code. E4M3's two NaNs, which no weight holds, are zero here."""
    if bits == 4:
        positive = torch.tensor(_E2M1, dtype=torch.float32, device=device)
        return torch.cat([positive, -positive])
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    return codes.view(E4M3).float().nan_to_num(0.0).to(device)


def nvfp4_scales(stored: Tensor, divisors: Tensor) -> Tensor:
    """Float32 [N, G], from the bytes of E4M3 scales and each row's divisor."""
    return float_codebook(8, stored.device)[stored.view(torch.uint8).int()] / divisors[:, None]


def nvfp4_scale_bytes(scales: Tensor, divisors: Tensor) -> Tensor:
    """The exact inverse of ``nvfp4_scales``, as uint8."""
    return (scales * divisors[:, None]).to(E4M3).view(torch.uint8)


def mxfp4_scales(exponents: Tensor) -> Tensor:
    """``2 ** (byte - 127)`` in bfloat16, where the smallest is a subnormal number."""
    bits = exponents.view(torch.uint8).short() << _EXPONENT_SHIFT
    return bits.clamp_(min=1 << (_EXPONENT_SHIFT - 1)).view(torch.bfloat16)


def mxfp4_scale_bytes(scales: Tensor) -> Tensor:
    """The exact inverse of ``mxfp4_scales``, as uint8."""
    return (scales.bfloat16().view(torch.int16) >> _EXPONENT_SHIFT).to(torch.uint8)
