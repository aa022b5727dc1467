"""vLLM's GPU runner on the CPU: Triton is interpreted, and a graph is a list of calls."""

import functools
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

ENVIRONMENT = {"TRITON_INTERPRET": "1"}


def install():
    """Before the engine is made. Its layers and its attention stay the CPU's."""
    import importlib
    import sys

    import triton.language
    from triton.runtime.interpreter import InterpretedFunction
    from vllm import triton_utils
    from vllm.platforms import current_platform

    # Triton's own functions were made before the process had its environment.
    interpreted = functools.cache(InterpretedFunction)
    triton.JITFunction.__call__ = lambda own, *args, **kwargs: interpreted(own.fn)(*args, **kwargs)
    vars(triton_utils).update(triton=triton, tl=triton.language, HAS_TRITON=True)
    type(current_platform).uses_standalone_cpu_model_runner = classmethod(lambda _: False)
    for name in [name for name in sys.modules if name.startswith("vllm.v1.worker.gpu.")]:
        del sys.modules[name]  # their kernels were made without Triton
    importlib.import_module("vllm.v1.worker.gpu_worker").HAS_TRITON = True
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner

    from vllm_plugin import patches
    from vllm_plugin.cpu.speculation import runner
    from vllm_plugin.speed import verification

    runner.SpeculatingRunner, verification.capture = CPUModelRunner, capture
    patches.install(*patches.QUICK_STEPS)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        call = functools.partial(operator, *args, **kwargs or {})
        result = call()

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.calls.append(again)
        return result


def capture(work, former):
    """As in a CUDA graph, a replay has the same addresses and numbers, and runs no other Python."""
    from triton.runtime.interpreter import GridExecutor

    recorder, launch = Recorder(), GridExecutor.__call__

    def recorded(*args, **kwargs):
        recorder.calls.append(functools.partial(launch, *args, **kwargs))
        with _disable_current_modes():
            launch(*args, **kwargs)

    GridExecutor.__call__ = recorded
    try:
        with recorder:
            output = work()
    finally:
        GridExecutor.__call__ = launch
    return types.SimpleNamespace(replay=lambda: [call() for call in recorder.calls]), output
