"""llama.cpp's products, through the shared libraries of a build of it, or vLLM's GGUF plugin."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from quantdock.weight import Weight

FLOAT32 = 0
Address = ctypes.c_void_p
_MOST_VECTOR_TOKENS = 16  # that the plugin ever gives its kernel for vectors


def cuda_products(kind: str, tokens: int) -> list[Callable[[Tensor, Tensor], Tensor]]:
    """The CUDA kernels that vllm-gguf-plugin has copied, as functions of inputs and blocks."""
    import_module("vllm_gguf_plugin._C_gguf")
    operators, number = torch.ops._C_gguf, gguf.GGMLQuantizationType[kind]
    kernels = [operators.ggml_mul_mat_a8]
    if tokens <= _MOST_VECTOR_TOKENS:
        kernels.append(operators.ggml_mul_mat_vec_a8)
    return [lambda x, rows, run=run: run(rows, x, number, len(rows)) for run in kernels]


class _ContextSettings(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("memory", Address), ("no_alloc", ctypes.c_bool))


class Ggml:
    def __init__(self, folder: Path, threads: int) -> None:
        names = "libggml-base.so", "libggml-cpu.so"
        self._libraries = [ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL) for name in names]
        self.backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self.backend, threads)
        registry, name = self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(Address), Address)(
            self.backend_reg_get_proc_address(registry, name)
        )
        # As llama.cpp chooses for weights: AMX's layout if it has one, or else its repacked one.
        self.buffer_type = extras(self.backend_reg_dev_get(registry, 0))[0]
        self.layout = ctypes.string_at(self.backend_buft_name(self.buffer_type)).decode()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._libraries[-1], f"ggml_{name}")
        function.restype = Address
        return lambda *given: function(*(Address(a) if isinstance(a, int) else a for a in given))

    def context(self) -> int:
        return self.init(_ContextSettings(1 << 18, None, True))

    def quantize(self, kind: str, matrix: Tensor) -> Tensor:
        """Float32 [N, K] as uint8 [N, bytes of a row]."""
        number, (rows, columns) = gguf.GGMLQuantizationType[kind], matrix.shape
        blocks = torch.empty(rows, self.row_size(number, columns), dtype=torch.uint8)
        self.quantize_chunk(number, matrix.data_ptr(), blocks.data_ptr(), 0, rows, columns, 0)
        return blocks

    def q4_0(self, weight: Weight) -> Callable[[Tensor], Tensor]:
        """``weight`` is symmetric, so Q4_0 holds it exactly."""
        codes = weight.codes.view(-1, 2, 16)
        scales = weight.scales.repeat_interleave(weight.group_size // 32).view(-1, 1)
        blocks = torch.cat([scales.view(torch.uint8), codes[:, 0] | codes[:, 1] << 4], 1)
        return self.layer("Q4_0", blocks, *weight.codes.shape)

    def layer(
        self, kind: str, blocks: Tensor, outputs: int, inputs: int
    ) -> Callable[[Tensor], Tensor]:
        for buffer_type in self.buffer_type, self.backend_cpu_buffer_type():
            own = self.context()
            matrix = self.new_tensor_2d(own, gguf.GGMLQuantizationType[kind], inputs, outputs)
            self.backend_alloc_ctx_tensors_from_buft(own, buffer_type)
            product = self.mul_mat(own, matrix, self.new_tensor_2d(own, FLOAT32, inputs, 1))
            if (self.backend_supports_op(self.backend, product) or 0) & 0xFF:  # a bool
                break
        self.backend_tensor_set(matrix, blocks.data_ptr(), 0, blocks.nbytes)

        @cache
        def graph_for(tokens: int) -> tuple[int, Tensor, Tensor]:
            context = self.context()
            x = self.new_tensor_2d(context, FLOAT32, inputs, tokens)
            y, graph = self.mul_mat(context, matrix, x), self.new_graph(context)
            self.build_forward_expand(graph, y)
            self.backend_alloc_ctx_tensors(context, self.backend)
            return graph, self._view(x, tokens, inputs), self._view(y, tokens, outputs)

        def multiply(x: Tensor) -> Tensor:
            graph, own_x, y = graph_for(len(x))
            own_x.copy_(x)
            self.backend_graph_compute(self.backend, graph)
            return y

        return multiply

    def _view(self, tensor: int, rows: int, columns: int) -> Tensor:
        values = (ctypes.c_float * (rows * columns)).from_address(self.get_data(tensor))
        return torch.frombuffer(values, dtype=torch.float32).view(rows, columns)
