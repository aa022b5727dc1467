"""RotorQuant's input transform: channel scales, then one orthogonal matrix per group."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import torch
from torch import Tensor

RotationKind = Literal["butterfly", "rotor", "quaternion", "planar"]
ROTATION_KINDS: tuple[RotationKind, ...] = get_args(RotationKind)
TAPS = 4  # the widest small block


def parameter_shape(kind: RotationKind, group_size: int) -> tuple[int, ...]:
    """The shape of one group's parameters."""
    return {
        "butterfly": (group_size,),  # signs
        "rotor": (group_size // 3, 4),  # r0, r12, r13, r23
        "quaternion": (group_size // 4, 8),  # the left unit quaternion, then the right
        "planar": (group_size // 2,),  # angles
    }[kind]


def hadamard(size: int, device: torch.device) -> Tensor:
    """``H[i, j] = (-1) ** popcount(i & j)``."""
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix


def _matrix(*rows: tuple[Tensor, ...]) -> Tensor:
    return torch.stack([torch.stack(row, -1) for row in rows], -2)


def _sandwich(left: Tensor, right: Tensor) -> Tensor:
    """The 4x4 matrix of ``v -> left v conj(right)`` for quaternions stored as (w, x, y, z)."""
    w, x, y, z = left.unbind(-1)
    from_left = _matrix((w, -x, -y, -z), (x, w, -z, y), (y, z, w, -x), (z, -y, x, w))
    w, x, y, z = right.unbind(-1)
    from_right = _matrix((w, x, y, z), (-x, w, -z, y), (-y, z, w, -x), (-z, -y, x, w))
    return (from_left[..., None] * from_right[..., None, :, :]).sum(-2)


@dataclass(frozen=True, eq=False)
class Rotation:
    """``x -> R_j (x_j * input_scales_j)`` for each group j of ``group_size`` inputs.

    The butterfly of 45-degree plane rotors is ``H diag(signs) / sqrt(group_size)``.
    """

    kind: RotationKind
    group_size: int  # a power of two that divides K
    input_scales: Tensor  # float32 [K]
    parameters: Tensor  # [G, *parameter_shape]: int8 for the butterfly, otherwise float32

    @classmethod
    def random(
        cls, kind: RotationKind, group_size: int, input_scales: Tensor, generator: torch.Generator
    ) -> Self:
        """Draw on the CPU, so that a seed gives the same rotation on every device."""
        shape = (len(input_scales) // group_size, *parameter_shape(kind, group_size))
        uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        if kind == "butterfly":
            parameters = torch.where(uniform < 0.5, -1, 1).to(torch.int8)
        elif kind == "planar":
            parameters = uniform * (2 * math.pi)
        else:
            units = uniform.normal_(generator=generator).unflatten(-1, (-1, 4))
            parameters = torch.nn.functional.normalize(units, dim=-1).flatten(-2)
        return cls(kind, group_size, input_scales.float(), parameters.to(input_scales.device))

    def _blocks(self) -> Tensor:
        """The small matrices along each group's diagonal, [G, blocks, d, d]."""
        if self.kind == "planar":
            cos, sin = self.parameters.cos(), self.parameters.sin()
            return _matrix((cos, -sin), (sin, cos))
        if self.kind == "quaternion":
            return _sandwich(self.parameters[..., :4], self.parameters[..., 4:])
        r0, r12, r13, r23 = self.parameters.unbind(-1)
        quaternion = torch.stack([r0, -r23, r13, -r12], -1)
        return _sandwich(quaternion, quaternion)[..., 1:, 1:]

    def matrices(self) -> Tensor:
        """Every group's orthogonal matrix, float32 [G, g, g]."""
        size, device = self.group_size, self.parameters.device
        if self.kind == "butterfly":
            return hadamard(size, device) * self.parameters[:, None] / math.sqrt(size)
        blocks = self._blocks()
        groups, count, width, _ = blocks.shape
        # Inputs left over after the last whole block stay as they are.
        result = torch.eye(size, dtype=torch.float32, device=device).repeat(groups, 1, 1)
        at = torch.arange(count * width, device=device).view(count, width)
        result[:, at[:, :, None], at[:, None, :]] = blocks
        return result

    def rotate(self, values: Tensor) -> Tensor:
        """Apply the matrices alone along the last axis, in float32."""
        groups = values.float().unflatten(-1, (-1, self.group_size))
        return torch.einsum("gij,...gj->...gi", self.matrices(), groups).flatten(-2)

    def apply(self, x: Tensor) -> Tensor:
        """Transform activations."""
        return self.rotate(x.float() * self.input_scales)

    def to_rotated_basis(self, weight: Tensor) -> Tensor:
        """The matrix that gives, on ``apply(x)``, what ``weight`` gives on x."""
        return self.rotate(weight.float() / self.input_scales)

    def to_input_basis(self, weight: Tensor) -> Tensor:
        """The inverse of ``to_rotated_basis``."""
        groups = weight.float().unflatten(-1, (-1, self.group_size))
        restored = torch.einsum("gij,...gi->...gj", self.matrices(), groups)
        return restored.flatten(-2) * self.input_scales

    def multipliers(self) -> Tensor:
        """For kernels: the butterfly is a plain Walsh-Hadamard of ``x * multipliers``."""
        return self.input_scales * self.parameters.flatten() / math.sqrt(self.group_size)

    def taps(self) -> tuple[Tensor, Tensor]:
        """Small blocks for kernels, as ``first`` (int32 [K]) and ``coefficients`` (float32 [K, 4]).

        ``apply(x)[k]`` is ``coefficients[k] @ x[first[k] : first[k] + 4]``.
        """
        size, device = self.group_size, self.parameters.device
        width = {"planar": 2, "rotor": 3, "quaternion": 4}[self.kind]
        scaled = self.matrices() * self.input_scales.view(-1, 1, size)
        first = (torch.arange(size, device=device) // width * width).clamp(max=size - TAPS)
        window = first[:, None] + torch.arange(TAPS, device=device)
        coefficients = scaled.gather(2, window.expand(len(scaled), -1, -1))
        starts = torch.arange(len(scaled), device=device)[:, None] * size
        return (starts + first).flatten().int(), coefficients.flatten(0, 1)

    def cut(self, first_group: int, stop_group: int) -> Self:
        size = self.group_size
        return replace(
            self,
            input_scales=self.input_scales[first_group * size : stop_group * size].clone(),
            parameters=self.parameters[first_group:stop_group].clone(),
        )

    def to(self, device: torch.device | str) -> Self:
        return replace(
            self, input_scales=self.input_scales.to(device), parameters=self.parameters.to(device)
        )

    def equals(self, other: Self) -> bool:
        return (
            (self.kind, self.group_size) == (other.kind, other.group_size)
            and torch.equal(self.input_scales, other.input_scales)
            and torch.equal(self.parameters, other.parameters)
        )
