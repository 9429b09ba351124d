"""An op is a function that checks its arguments and settles on a `Call`, which is remembered.

The checks and choices cost a small tensor more than its kernel does, and a training loop repeats the same few
shapes. They can see no tensor's values, so a call with a known signature goes straight to the kernel.
"""

from collections.abc import Callable, Hashable
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from torchtricks.backends import signature

_MOST_REMEMBERED = 512  # of each op


class Call(NamedTuple):
    """`function(*tensors, *options)`. The function holds no tensor of its own."""

    function: Callable[..., Any]
    tensors: tuple[Tensor | None, ...]
    options: tuple[Any, ...]


def run(call: Call) -> Any:
    return call.function(*call.tensors, *call.options)


def cast(call: Call, stored: torch.dtype, dtype: torch.dtype) -> Call:
    """For a result that a kernel stores in another dtype than the op's."""
    return call if stored == dtype else Call(Tensor.to, (run(call),), (dtype,))


def remembered(prepare: Callable[..., Call], tensors: int) -> Callable[..., Any]:
    """Runs what `prepare` settles on. Its first `tensors` arguments are tensors or None."""
    known: dict[Hashable, tuple[Callable[..., Any], tuple[Any, ...]]] = {}

    def op(*args: Any) -> Any:
        key = signature(args, tensors)
        if key is None:
            return run(prepare(*args))
        found = known.get(key)
        if found is not None:
            return found[0](*args[:tensors], *found[1])
        call = prepare(*args)
        # A call on converted tensors, or with a mask of its own, is good for this once only.
        unchanged = len(call.tensors) == tensors and all(map(is_, call.tensors, args))
        # Dynamo may have given up on this frame and still compiled `prepare`, which then chooses otherwise.
        if unchanged and Tensor not in map(type, call.options) and get_eval_frame_callback() is None:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            known[key] = call.function, call.options
        return run(call)

    return op
