"""What a benchmark row is made of."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

Shape = tuple[int, ...]
Call = Callable[[], object]
Kind = Literal["layer", "optimizer", "model"]
Layout = Literal["contiguous", "channels_last", "strided"]

OURS = "torchtricks"
FASTEST = "fastest"  # as the key of a target: whichever stock side wins

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float64: 1e-6}

# Each size as a matrix, and as a batch of images with as many elements.
SIZES: dict[str, tuple[Shape, Shape]] = {
    "tiny": ((8, 32), (2, 8, 4, 4)),
    "medium": ((512, 1024), (8, 64, 32, 32)),
    "large": ((16384, 1024), (64, 64, 64, 64)),
}


def dims(shape: Shape) -> str:
    return "x".join(map(str, shape))


def arranged(tensor: Tensor, layout: Layout) -> Tensor:
    """The same values with dim 1 innermost, or as the first half of rows that are twice as long."""
    if layout == "channels_last" and tensor.dim() > 1:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "strided" and tensor.dim() > 1:
        return torch.cat([tensor, tensor], -1)[..., : tensor.size(-1)].detach()
    return tensor


class WrongResultError(Exception):
    """A result differs from stock PyTorch's, so its time would mean nothing."""


@dataclass(frozen=True)
class Setup:
    """Where and how a workload runs."""

    device: torch.device
    dtype: torch.dtype
    compile: bool = False

    def noise(self, shape: Shape) -> Tensor:
        """Random signs, and magnitudes from 0.5 to 1.5: dense, and never near a denormal."""
        values = torch.empty(shape, device=self.device).uniform_(-1, 1)
        return values.add_(torch.tensor(0.5, device=self.device).copysign(values)).to(self.dtype)

    def require_close(
        self,
        what: str,
        actual: Tensor,
        expected: Tensor,
        order: float = math.inf,
        rival: Tensor | None = None,
    ) -> None:
        """Raise unless the error is small beside ``expected``, or at most twice that of a ``rival``."""
        if actual.shape != expected.shape:
            raise WrongResultError(f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
        expected = expected.detach().to(torch.promote_types(expected.dtype, torch.float32))
        error, size = torch.dist(actual.detach().to(expected), expected, order), expected.norm(order)
        excused = 0.0
        if rival is not None:  # terms of size 1 may also have cancelled to nothing
            excused, size = (
                2 * float(torch.dist(rival.detach().to(expected), expected, order)),
                size.clamp(min=1),
            )
        if not (error <= TOLERANCES[self.dtype] * size or error <= excused):  # written so that NaN fails
            raise WrongResultError(f"{what} has a relative error of {error / size:.2g}")


@dataclass(frozen=True)
class Sides:
    """The same work done by ``OURS`` and by each stock variant."""

    calls: dict[str, Call]
    traffic: int | None = None  # the fewest bytes that one call has to read and write


class Workload(Protocol):
    @property
    def kind(self) -> Kind: ...

    def check(self, setup: Setup) -> None:
        """Raise ``WrongResultError`` unless torchtricks computes what stock PyTorch does."""

    def sides(self, setup: Setup) -> Sides:
        """Allocate the tensors and return the calls to time."""


@dataclass(frozen=True)
class Case:
    """One row of a benchmark."""

    op: str
    label: str
    workload: Workload
    targets: Mapping[str, float] = field(default_factory=dict)  # stock side -> the speed-up aimed for
    quick: bool = False  # part of the default run
