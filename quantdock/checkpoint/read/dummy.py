"""What ``--load-format dummy`` puts in a layer: random weights, packed as the config says."""

from dataclasses import replace

import torch

from quantdock.checkpoint.config.spec import Spec
from quantdock.weight import FP8, MXFP4, NVFP4, Weight, held_bits, synthetic
from quantdock.weight.trellis import STREAM


def random_weight(
    spec: Spec, name: str, out_features: int, in_features: int, device: torch.device | str = "cpu"
) -> Weight | None:
    scheme, settings = spec.scheme_of(name), spec.layer_settings(name)
    if scheme is None or settings is None:
        return None
    (bits, group_size), shape = settings, (out_features, in_features)
    if scheme.codebook:
        weight = synthetic.random_exl3_weight(*shape, bits, device=device)
    elif scheme.is_float:
        decoding = FP8 if bits == 8 else MXFP4 if scheme.has_exponents else NVFP4
        weight = synthetic.random_float_weight(*shape, decoding, group_size, device=device)
    else:
        if spec.rotation:
            group_size = min(group_size, in_features & -in_features)
        weight = synthetic.random_weight(
            *shape,
            held_bits(bits),
            group_size,
            act_order=scheme.act_order and group_size != -1,
            symmetric=not scheme.has_zeros if spec.schemes else bool(spec.sym),
            rotation=spec.rotation,
            device=device,
        )
        if spec.has_trellis and group_size >= STREAM:
            weight = synthetic.with_trellis(weight)
    return replace(weight, rounds_inputs=spec.rounds_inputs(name))
