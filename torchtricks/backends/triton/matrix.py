"""Tiles over a dense [rows, width] result, whose operands' rows may lie further apart."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from torchtricks.backends.triton.launch import launch


def launch_tiles(kernel: Any, result: Tensor, width: int, block: int, *args: Any, **constants: Any) -> None:
    """One program for each `block` elements of `result`."""
    group = min(width & -width, 8)  # consecutive elements that always share a row, and an aligned packet
    programs = triton.cdiv(result.numel(), block)
    launch(kernel, programs, result.device, *args, BLOCK=block, GROUP=group, **constants)


@triton.jit
def locate(
    size: tensor, width: tensor, BLOCK: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """This program's flat indices as [BLOCK / GROUP, GROUP], their rows and columns, and which exist."""
    groups = tl.program_id(0).to(tl.int64) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)[:, None]
    # `size` is 32 bits wide unless it needs more, and 64-bit division is slow.
    row = (groups.to((size + tl.program_id(0)).dtype) // (width // GROUP)).to(tl.int64)
    lanes = tl.arange(0, GROUP)[None, :]
    return (
        groups * GROUP + lanes,
        row,
        (groups - row * (width // GROUP)) * GROUP + lanes,
        groups < size // GROUP,
    )


@triton.jit
def part_index(
    row: tensor, column: tensor, width: tensor, part: tensor, parts: tensor, GROUP: tl.constexpr
) -> tensor:
    """Where one of the `parts` that lie side by side in each row keeps an element."""
    return (row * parts + part) * (width // GROUP) * GROUP + column
