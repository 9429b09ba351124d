"""Maxout (Goodfellow et al., 2013)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active

from torchtricks import backends
from torchtricks.backends import Kernels
from torchtricks.ops.calls import Call, remembered
from torchtricks.ops.fused import Results, fused_backward, fused_forward, needs_backward
from torchtricks.ops.layout import along, checked_dim, dense_strides, laid_out, resized_strides

Grouping = Literal["adjacent", "chunked"]

MOST_PIECES = 256  # a winner's index fits a byte


def check_options(pieces: int, grouping: str) -> None:
    if not isinstance(pieces, int) or pieces < 1:
        raise ValueError(f"maxout: pieces must be a positive int, but got {pieces!r}")
    if grouping != "adjacent" and grouping != "chunked":
        raise ValueError(f"maxout: grouping must be 'adjacent' or 'chunked', but got {grouping!r}")


def maxout(input: Tensor, pieces: int, dim: int = 1, *, grouping: Grouping = "adjacent") -> Tensor:
    """The largest of every `pieces` units along `dim`: of neighbours, or of one from each of `pieces` chunks.

    As in `torch.max`, the first maximum wins and NaN propagates.
    """
    return _op(input, pieces, dim, grouping)


def _prepare(input: Tensor, pieces: int, dim: int, grouping: Grouping) -> Call:
    check_options(pieces, grouping)
    kernels = backends.select("maxout", input)
    shape = input.shape or (1,)
    dim = checked_dim("maxout", dim, len(shape))
    size, chunked = shape[dim], grouping == "chunked"
    if size % pieces:
        raise ValueError(f"maxout: {pieces} pieces do not divide the {size} units of dim {dim}")
    if pieces > MOST_PIECES:
        backends.unserved("maxout", f"it takes up to {MOST_PIECES} pieces")
    if kernels is None or not 1 < pieces <= MOST_PIECES:
        return (
            Call(reference, (input,), (pieces, dim, chunked))
            if input.dim()
            else Call(torch.clone, (input,), ())
        )
    options = geometry(shape, dense_strides(input), pieces, dim, chunked)
    return _fused(kernels, (input,), (*options, needs_backward(kernels, input)))


_op = remembered(_prepare, tensors=1)


def reference(input: Tensor, pieces: int, dim: int, chunked: bool) -> Tensor:
    units = input.size(dim) // pieces
    groups = (pieces, units) if chunked else (units, pieces)
    output = torch.unflatten(input, dim, groups).max(dim if chunked else dim + 1)[0]
    if input.is_contiguous() or type(input) is not Tensor or _are_functorch_transforms_active():
        return output
    if torch.jit.is_tracing():  # a trace would fix the strides
        return output
    # The kernels' layout, so that a `view` which works on a small batch works on a large one.
    return laid_out(output, resized_strides(input.shape, dense_strides(input), dim, units))


def geometry(
    shape: Sequence[int], strides: Sequence[int], pieces: int, dim: int, chunked: bool
) -> tuple[Any, ...]:
    """The options of both kernels. `width` is how far apart an output's pieces lie in the input."""
    units = shape[dim] // pieces
    width = strides[dim] * (units if chunked else 1)
    output = (*shape[:dim], units, *shape[dim + 1 :]), resized_strides(shape, strides, dim, units)
    return tuple(shape), strides, *output, width, pieces, dim, chunked


def empty_winners(output: Tensor, pieces: int) -> Tensor:
    """One mask for each binary digit of the winner's index."""
    return output.new_empty((pieces - 1).bit_length(), (output.numel() + 7) // 8, dtype=torch.uint8)


def _forward(
    kernels: Kernels, input: Tensor, _shape: Sequence[int], strides: Sequence[int],
    output_shape: Sequence[int], output_strides: Sequence[int], width: int, pieces: int, _dim: int,
    _chunked: bool, keep: bool,
) -> Results:  # fmt: skip
    output = input.new_empty_strided(output_shape, output_strides)
    winners = empty_winners(output, pieces) if keep else None
    kernels.maxout(laid_out(input, strides), output, winners, pieces, width)
    return output, winners


def _backward(
    kernels: Kernels, needs: Sequence[bool], grad: Tensor, winners: Tensor, shape: Sequence[int],
    strides: Sequence[int], _output_shape: Sequence[int], output_strides: Sequence[int], width: int,
    pieces: int, *_: Any,
) -> Results:  # fmt: skip
    grad_input = grad.new_empty_strided(shape, strides)
    kernels.maxout_backward(grad_input, laid_out(grad, output_strides), winners.contiguous(), pieces, width)
    return (grad_input,)


def _reference_backward(grad: Tensor, winners: Tensor, *options: Any) -> Tensor:
    shape, _, _, output_strides, _, pieces, dim, chunked = options
    places = torch.arange(8, dtype=torch.uint8, device=grad.device)
    digits = (winners.unsqueeze(2) >> places & 1).flatten(1)
    index = (digits << places[: len(digits), None]).sum(0).as_strided(grad.shape, output_strides)
    axis = dim if chunked else dim + 1
    won = index.unsqueeze(axis) == along(torch.arange(pieces, device=grad.device), axis, grad.dim() + 1)
    return torch.where(won, grad.unsqueeze(axis), 0).reshape(shape)


def _save(ctx: Any, args: tuple[Any, ...], results: Results) -> None:
    ctx.save_for_backward(results[1])
    ctx.options = args[1:-1]


def gradient(forward_kernels: Kernels, grad: Tensor, *saved: Any) -> Tensor | None:
    kernels = backends.reselect(forward_kernels, grad)
    return (
        _reference_backward(grad, *saved)
        if kernels is None
        else _fused_backward(kernels, (True,), grad, *saved)[0]
    )


def _gradients(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> Results:
    return (gradient(ctx.kernels, grad, *saved, *ctx.options),)


_OPTIONS = (
    "SymInt[] shape, SymInt[] strides, SymInt[] output_shape, SymInt[] output_strides, SymInt width,"
    " int pieces, int dim, bool chunked"
)
_fused_backward = fused_backward("maxout_backward", f"Tensor grad, Tensor winners, {_OPTIONS}", _backward)
_fused = fused_forward("maxout", f"Tensor input, {_OPTIONS}, bool keep", _forward, _save, _gradients)
