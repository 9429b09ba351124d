"""The sum of all squared gradients, which clipping needs before the step."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from torchtricks.backends.native import Plan
from torchtricks.backends.triton.launch import launch, widened
from torchtricks.backends.triton.slots import GRAD, batches, find_task, pointer, read, whole_blocks_end


@triton.jit(do_not_specialize=["count"])
def grad_squares_kernel(
    table: tensor, count: tensor, partials: tensor, DTYPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    slot, start, end = find_task(table, count)
    middle = whole_blocks_end(tl.load(slot + GRAD), start, end, BLOCK)
    squares = widened(tl.zeros((BLOCK,), DTYPE))
    for i in range(start, middle, BLOCK):
        grad = read(pointer(slot, GRAD, i, DTYPE, True), None, BLOCK)
        squares += grad * grad
    for i in range(middle, end, BLOCK):
        grad = read(pointer(slot, GRAD, i, DTYPE, False), i + tl.arange(0, BLOCK) < end, BLOCK)
        squares += grad * grad
    tl.store(partials + tl.program_id(0), tl.sum(squares))


def grad_square_sum(plan: Plan, device: int, total: Tensor) -> None:
    partials = [total.new_empty(0)]
    for table, count, tasks, constants, _, _ in batches(plan, device, False):
        partials.append(total.new_empty(tasks))
        launch(grad_squares_kernel, tasks, table.device, table, count, partials[-1], **constants)
    torch.sum(partials[1] if len(partials) == 2 else torch.cat(partials), 0, out=total)
