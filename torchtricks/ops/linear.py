"""A linear layer with maxout or a highway gate as its epilogue. Only Triton has these kernels."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from torchtricks import backends
from torchtricks.backends import Kernels
from torchtricks.ops import highway, maxout
from torchtricks.ops.calls import run
from torchtricks.ops.fused import Results, fused_forward, needs_backward, reference_gradients
from torchtricks.ops.layout import contiguous
from torchtricks.ops.operands import autocast_dtype, promoted

MOST_PIECES = 16  # a tile holds 8 outputs' pieces at least


def maxout_linear(input: Tensor, weight: Tensor, bias: Tensor | None, pieces: int) -> Tensor:
    """`maxout(linear(input), pieces, -1)`, whose wide result never reaches memory."""
    fits = 1 < pieces <= MOST_PIECES and weight.size(0) % (8 * pieces) == 0
    kernels, operands, keep = _prepare("maxout_linear", input, weight, bias) if fits else (None, (), False)
    if kernels is None:
        return maxout.maxout(linear(input, weight, bias), pieces, -1)
    return run(_maxout(kernels, operands, (pieces, keep))).view(*input.shape[:-1], weight.size(0) // pieces)


def highway_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, gate: highway.Gate
) -> Tensor:
    """`highway(input, linear(input))`, whose wide result reaches memory only for backward."""
    code, leak = highway.check_options(activation, gate)
    parts = 3 if gate == "both" else 2
    fits = weight.size(0) == parts * weight.size(1)
    kernels, operands, keep = _prepare("highway_linear", input, weight, bias) if fits else (None, (), False)
    if kernels is None:
        return highway.highway(input, linear(input, weight, bias), activation=activation, gate=gate)
    carried = input.to(promoted(input.dtype, operands[0])).reshape(operands[0].shape)
    options = parts, code, leak, gate == "carry", keep
    return run(_highway(kernels, (*operands, carried), options)).view(input.shape)


def _prepare(
    op: str, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Kernels | None, tuple[Any, ...], bool]:
    """The kernels, the operands as autocast gives them to a matrix product, and whether backward will run."""
    kernels = backends.select(op, input, weight, bias)
    operands = [x if x is None else x.to(autocast_dtype(input, x.dtype)) for x in (input, weight, bias)]
    dtypes = {x.dtype for x in operands if x is not None}
    # Stock's linear gets the rest, and raises its own errors.
    regular = (
        len(dtypes) == 1
        and input.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
    )
    if kernels is None or not regular or not input.numel() or not weight.numel():
        return None, (), False
    keep = needs_backward(kernels, input, weight, bias)
    matrix: Any = operands[0]
    return kernels, (matrix.reshape(-1, weight.size(1)), *operands[1:]), keep


def _linear_gradients(ctx: Any, grad: Any, input: Tensor, weight: Tensor) -> Results:
    needs = ctx.needs_input_grad
    return (
        grad @ weight if needs[0] else None,
        grad.mT @ input if needs[1] else None,
        grad.sum(0) if needs[2] else None,
    )


def _maxout_forward(
    kernels: Kernels, input: Tensor, weight: Tensor, bias: Tensor | None, pieces: int, keep: bool
) -> Results:
    output = input.new_empty((input.size(0), weight.size(0) // pieces))
    winners = maxout.empty_winners(output, pieces) if keep else None
    kernels.maxout_linear(*contiguous(input, weight, bias), output, winners, pieces)
    return output, winners


def _maxout_save(ctx: Any, args: tuple[Any, ...], results: Results) -> None:
    ctx.save_for_backward(*args[:2], results[1])
    ctx.pieces = args[3]


def _maxout_gradients(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> Results:
    input, weight, winners = saved
    shape = input.size(0), weight.size(0)
    wide = maxout.gradient(
        ctx.kernels, grad, winners, *maxout.geometry(shape, (shape[1], 1), ctx.pieces, 1, False)
    )
    return _linear_gradients(ctx, wide, input, weight)


def _highway_forward(
    kernels: Kernels, input: Tensor, weight: Tensor, bias: Tensor | None, carried: Tensor, *options: Any
) -> Results:
    keep, options = options[-1], options[:-1]
    output = carried.new_empty(carried.shape)
    hidden = input.new_empty((input.size(0), weight.size(0))) if keep else None
    kernels.highway_linear(*contiguous(input, weight, bias, carried), output, hidden, *options)
    return output, hidden


def _highway_reference(
    input: Tensor, weight: Tensor, bias: Tensor | None, carried: Tensor, parts: int, *options: Any
) -> Tensor:
    return highway.reference(carried, linear(input, weight, bias), None, None, parts, 1, *options)


def _highway_save(ctx: Any, args: tuple[Any, ...], results: Results) -> None:
    ctx.save_for_backward(*args[:4], results[1])
    ctx.options = args[4:8]


def _highway_gradients(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> Results:
    input, weight, bias, carried, hidden = saved
    kernels, needs = backends.reselect(ctx.kernels, grad), ctx.needs_input_grad[:4]
    if kernels is None:
        return reference_gradients(
            _highway_reference, (input, weight, bias, carried), ctx.options, needs, grad
        )
    parts, *options = ctx.options
    wanted = needs[3], True, False, False
    layout = highway.geometry(hidden.shape, (hidden.size(1), 1), parts, 1)
    found = highway.gradients(kernels, wanted, grad, carried, hidden, None, None, *layout, parts, 1, *options)
    return *_linear_gradients(ctx, found[1], input, weight), found[0]


_OPERANDS = "Tensor input, Tensor weight, Tensor? bias"
_maxout = fused_forward(
    "maxout_linear", f"{_OPERANDS}, int pieces, bool keep", _maxout_forward, _maxout_save, _maxout_gradients
)
_highway = fused_forward(
    "highway_linear",
    f"{_OPERANDS}, Tensor carried, int parts, int activation, float leak, bool gate_carries, bool keep",
    _highway_forward,
    _highway_save,
    _highway_gradients,
)
