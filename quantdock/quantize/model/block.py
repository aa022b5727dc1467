"""One of a model's own blocks while it is loaded, in float32. Names are relative to it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quantdock.quantize.model.anatomy import Anatomy
from quantdock.quantize.model.sources import TensorSource
from quantdock.quantize.model.streamed_model import StreamedModel
from quantdock.quantize.model.streams import Call, kept_on, main_part


@dataclass(frozen=True)
class Block:
    model: StreamedModel
    name: str
    index: int = 0  # among those that run
    anatomy: Anatomy = Anatomy()  # noqa: RUF009 - it is frozen

    @property
    def module(self) -> nn.Module:
        return self.model.blocks[self.name]

    @property
    def device(self) -> torch.device:
        return self.model.device

    def __call__(self, call: Call, tensors: dict[str, Tensor] | None = None) -> Tensor:
        """The hidden state that it gives, optionally with other tensors in place of its own."""
        return main_part(self.run(call, tensors))

    def run(self, call: Call, tensors: dict[str, Tensor] | None = None) -> Any:
        def moved(value: Any) -> Any:
            return value.to(self.device) if isinstance(value, Tensor) else value

        # A copy, as some blocks add to their input where it is.
        args = (call.hidden.to(self.device, copy=True), *map(moved, call.args[1:]))
        kwargs = {key: moved(value) for key, value in call.kwargs.items()}
        if tensors is None:
            return self.module(*args, **kwargs)
        return torch.func.functional_call(self.module, tensors, args, kwargs)

    def answer(self, call: Call) -> Tensor:
        """The run that the model goes on with. It comes last, as a block may leave state behind."""
        call.output = kept_on(call.hidden.device, self.run(call))
        return main_part(call.output)

    def source(self, tensor: str) -> TensorSource:
        return self.model.sources[f"{self.name}.{tensor}"]

    def weight(self, layer: str) -> Tensor:
        return self.module.get_parameter(f"{layer}.weight").data

    def tensors(self) -> dict[str, Tensor]:
        return {name: parameter.data for name, parameter in self.module.named_parameters()}

    def assign(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            tensor = tensor.detach().contiguous()
            self.module.get_parameter(name).data = (
                tensor.float() if tensor.is_floating_point() else tensor
            )
