import pytest
import torch

from quantdock.kernels.cuda.attention.launches import Batch, CudaCache, NewRows
from quantdock.kernels.cuda.runtime.driver import Function, gpu_at
from tests.cache import emulator


class CudaKernels:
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


@pytest.fixture(params=CUDA)
def kernel(request, monkeypatch):
    return _cuda_kernels(request.param, monkeypatch)
