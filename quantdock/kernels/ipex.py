"""Intel's ``IPEXWeightOnlyQuantizedLinear``: 4-bit affine weights on Intel GPUs and on CPUs."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantdock.kernels.base import Kernel, Unpacked
from quantdock.weight import AFFINE, Layout, Weight, gather_inputs
from quantdock.weight.packing import pack_bits, round_up
from quantdock.weight.synthetic import random_weight

_RELEASES = ("2.7", "2.8")
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_TILE = 32  # IPEX's blocked layouts take outputs and groups in multiples of this
_HIGHEST_CODE = 15
_PROBED_AT_ONCE = 512  # columns
_TRIAL_TOKENS = 34  # one for its decoding path, and enough for its prefill path


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def version_refusal(ipex_version: str | None, torch_version: str) -> str | None:
    """Why that IPEX must not be imported: beside another torch, it fails in its own error path."""
    if ipex_version is None:
        return "intel-extension-for-pytorch is not installed (it needs torch 2.7 or 2.8)"
    if _release(ipex_version) not in _RELEASES:
        return f"IPEX {ipex_version} is not supported: install {' or '.join(_RELEASES)}"
    if _release(ipex_version) != _release(torch_version):
        return f"IPEX {ipex_version} needs torch {_release(ipex_version)}, not {torch_version}"
    return None


@cache
def _installed_version() -> str | None:
    try:
        return metadata.version("intel-extension-for-pytorch")
    except metadata.PackageNotFoundError:
        return None


@cache
def _import_refusal() -> str | None:
    if reason := version_refusal(_installed_version(), torch.__version__):
        return reason
    try:
        import_module("intel_extension_for_pytorch")
    except (ImportError, OSError, RuntimeError) as error:
        return f"IPEX does not import: {error}"
    return None


def _awq_words(values: Tensor) -> Tensor:
    """[N, X] four-bit values to AWQ's int32 [X, N / 8]."""
    return pack_bits(values.T.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1), 4)


def _padded_columns(layout: Layout) -> int:
    return round_up(layout.columns, layout.group_size)


def _arithmetic_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "xpu" else torch.bfloat16


@cache
def _trial_refusal(outputs: int, columns: int, group_size: int, device: torch.device) -> str | None:
    """Run a random layer: IPEX picks its code path by shape and processor, and checks little."""
    weight = random_weight(outputs, columns, 4, group_size, device=device)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_TRIAL_TOKENS, columns, generator=generator, device="cpu").to(device)
    try:
        packed = KERNEL.pack(weight, x.dtype)
        y = torch.cat(
            [KERNEL.multiply(rows, packed, weight.layout, None) for rows in (x[:1], x[1:])]
        )
    except (AssertionError, RuntimeError) as error:
        return f"IPEX fails on this shape: {error}"
    expected = x.float() @ weight.decode().T
    return None if (y - expected).norm() < 0.02 * expected.norm() else "IPEX misreads this shape"


class IpexKernel(Kernel):
    """IPEX keeps the codes in an object of its own, which rides on the first packed tensor.

    So unlike other kernels', its tensors cannot move: the weight must lie where it computes.
    """

    name = "ipex"
    stacks = False

    def refusal(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> str | None:
        if layout.bits != 4 or layout.decoding != AFFINE or layout.rotation:
            return "IPEX takes only 4-bit weights with zero points"
        size = layout.group_size
        if size % _TILE or (size < layout.columns and size & (size - 1)):
            return f"IPEX does not take groups of {size}"
        if device.type == "xpu" and dtype != torch.float16:
            return f"IPEX computes in float16 on Intel GPUs, not {dtype}"
        return _import_refusal() or _trial_refusal(
            layout.out_features, layout.columns, size, device
        )

    def pack(self, weight: Weight, dtype: torch.dtype) -> list[Tensor]:
        assert weight.zeros is not None
        quantization = import_module("intel_extension_for_pytorch").llm.quantization
        columns, spare_rows = _padded_columns(weight.layout), -weight.out_features % _TILE
        codes = pad(weight.codes, (0, columns - weight.columns, 0, spare_rows))
        zeros = pad(weight.zeros.clamp(max=_HIGHEST_CODE), (0, 0, 0, spare_rows))
        scales = pad(weight.scales, (0, 0, 0, spare_rows)).T.contiguous()
        layer = quantization.IPEXWeightOnlyQuantizedLinear.from_weight(
            _awq_words(codes),
            scales.half() if scales.device.type == "xpu" else scales.float(),
            _awq_words(zeros),
            columns,
            len(codes),
            bias=None,  # IPEX would add it too, and engines hand theirs over only at run time
            group_size=weight.group_size if weight.group_size < columns else -1,
            quant_method=quantization.QuantMethod.AWQ_GEMM,
            dtype=quantization.QuantDtype.INT4,
        )
        carrier: Any = weight.scales.clone()
        carrier.ipex_layer = layer
        # GPTQ can store a zero point of 16 and AWQ's layout cannot: subtract the rest afterwards.
        beyond = weight.zeros > _HIGHEST_CODE
        absent = weight.codes.new_empty(0, dtype=torch.int32)
        excess = weight.scales.float() * beyond if beyond.any() else absent
        gather = absent if weight.gather is None else weight.gather
        return [carrier, weight.zeros.to(torch.uint8), excess, gather]

    def unpack(self, packed: Sequence[Tensor], layout: Layout) -> Unpacked:
        """IPEX has no public inverse, but a unit input reads a column, to well within a step."""
        scales, zeros = packed[0].detach(), packed[1]
        codes = zeros.new_empty(layout.out_features, layout.columns)
        for columns in torch.arange(layout.columns, device=zeros.device).split(_PROBED_AT_ONCE):
            units = torch.nn.functional.one_hot(columns, layout.columns)
            groups = columns // layout.group_size
            steps = self._matmul(units, packed[0], layout).T.float() / scales[:, groups]
            steps = steps.nan_to_num(0).round()  # under a scale of zero any code is the same
            codes[:, columns] = (steps + zeros[:, groups].clamp(max=_HIGHEST_CODE)).to(torch.uint8)
        return {"codes": codes, "scales": scales, "zeros": zeros.short()}

    def multiply(
        self, x: Tensor, packed: Sequence[Tensor], layout: Layout, bias: Tensor | None
    ) -> Tensor:
        carrier, _, excess, gather = packed
        if not len(x):
            return x.new_empty(0, layout.out_features)
        inputs = gather_inputs(x, gather) if layout.has_gather else x
        y = self._matmul(inputs, carrier, layout)
        if excess.numel():
            whole = pad(inputs.float(), (0, _padded_columns(layout) - layout.columns))
            y = y - whole.unflatten(1, (-1, layout.group_size)).sum(2) @ excess.T
        return (y if bias is None else y + bias).to(x.dtype).contiguous()

    def _matmul(self, inputs: Tensor, carrier: Any, layout: Layout) -> Tensor:
        inputs = inputs.to(_arithmetic_dtype(inputs.device))
        if short := _padded_columns(layout) - layout.columns:
            inputs = pad(inputs, (0, short))
        result: Tensor = carrier.ipex_layer(inputs)
        return result[:, : layout.out_features]


KERNEL = IpexKernel()
