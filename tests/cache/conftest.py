import pytest
import torch

from quantdock.kernels.cpu import attention
from quantdock.kernels.cpu.library import ISAS, library
from quantdock.kernels.cpu.low_bit import CpuCache
from quantdock.kernels.cuda.attention.launches import Batch, CudaCache, NewRows
from quantdock.kernels.cuda.runtime.driver import Function, gpu_at
from quantdock.weight.packing import pack_bits, unpack_bits
from tests.cache import emulator


class CpuKernel:
    device, block_size = torch.device("cpu"), 32

    def step(self, server, output, writes=True, causal=True, ends=None):
        batch = attention.Batch(*server.batch, causal, None if ends is None else ends.int())
        queries, keys, values = (part.flatten(1) for part in server.inputs)
        new = (keys, values, server.new_slots) if writes else None
        scoring, flat = attention.Scoring(*server.scoring), output.view(queries.shape)
        CpuCache(server.state).attend(server.pages, batch, scoring, new, queries, flat)

    def in_rows(self, pages, layout):
        """From the order that native/low_bit.h describes to that of quantdock/cache/rows.py."""
        bits, width = layout
        runs = pages.reshape(-1, 32 * layout.row_bytes)
        codes, scales, tickets = runs.split([8 * width * bits, 128, 128], 1)
        units = unpack_bits(codes, 1).view(len(runs), 2, -1, bits, 16, 4, 8)  # lane, byte, bit
        fields = units.permute(0, 1, 2, 4, 5, 3, 6).flatten(-2)
        if bits == 3:
            nibbles = fields.unflatten(-1, (3, 2, 4))
            fields = torch.cat([nibbles[..., :3].flatten(-3), nibbles[..., 3].mT.flatten(-2)], -1)
        by_lane = fields.unflatten(-1, (8, bits)).transpose(-2, -3).flatten(-3, -2)
        keys = by_lane[:, 0].unflatten(1, (2, -1)).transpose(2, 3).reshape(len(runs), 32, -1)
        values = by_lane[:, 1].permute(0, 3, 1, 2, 4).flatten(2)
        stream = pack_bits(torch.cat([keys, values], 2), 1).view(torch.uint8)
        scales = scales.view(-1, 2, 32, 2).transpose(1, 2).flatten(2)
        return torch.cat([stream, scales, tickets.view(-1, 32, 4)], 2).view(pages.shape)


class CudaKernels:
    block_size = 16

    def in_rows(self, pages, layout):
        return pages

    def __init__(self, device, gpu):
        self.device, self.gpu = torch.device(device), gpu

    def arguments(self, server, causal=True, ends=None):
        starts = server.batch[0]
        ends = None if ends is None else ends.int().to(self.device)
        batch = Batch(*server.batch, int(starts.diff().max()), causal, ends)
        return batch, NewRows(*server.inputs[1:], server.new_slots)

    def step(self, server, output, writes=True, **options):
        batch, new = self.arguments(server, **options)
        scoring = [x.to(self.device) if torch.is_tensor(x) else x for x in server.scoring]
        CudaCache(server.state, self.gpu).attend(
            server.pages,
            batch,
            type(server.scoring)(*scoring),
            new if writes else None,
            server.inputs[0],
            output,
        )


def _cuda_kernels(name, monkeypatch):
    if name == "emulated":
        monkeypatch.setattr(Function, "launch", emulator.launch)
        return CudaKernels("cpu", emulator.SMALL_GPU)
    if name == "turing":  # its code and its launch rules, through PTX
        return CudaKernels("cuda", gpu_at(0)._replace(capability=75, shared_bytes=64 << 10))
    return CudaKernels("cuda", gpu_at(0))


CUDA = ["emulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "turing"))]


@pytest.fixture(params=CUDA)
def cuda_kernel(request, monkeypatch):
    return _cuda_kernels(request.param, monkeypatch)


@pytest.fixture(params=[*CUDA, *ISAS])
def kernel(request, monkeypatch):
    if request.param not in ISAS:
        yield _cuda_kernels(request.param, monkeypatch)
        return
    if not library().supports(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    usual = library().isa
    library().select(request.param)
    yield CpuKernel()
    library().select(usual)
