"""residual + dropout(activation(input + bias)). Dropout and PReLU are its cases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchtricks import backends
from torchtricks.backends import Kernels
from torchtricks.ops import mask as masks
from torchtricks.ops.activation import NONE, activate, parse
from torchtricks.ops.calls import Call, cast, remembered
from torchtricks.ops.fused import Results, fused_backward, fused_forward, reference_gradients
from torchtricks.ops.layout import (
    along,
    channel_gradient,
    checked_dim,
    compute_dtype,
    dense_strides,
    laid_out,
)
from torchtricks.ops.operands import (
    autocast_dtype,
    broadcast,
    channel_slopes,
    check_floating,
    check_vector,
    paired,
    promoted,
)


def bias_act_dropout(
    input: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    slope: Tensor | float | None = None,
    p: float = 0.0,
    training: bool = True,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """`residual + dropout(activation(input + bias))` in one pass. `bias` and `slope` lie along `dim`."""
    code, slope, leak = parse("bias_act_dropout", activation, slope)
    return _op(input, bias, slope, residual, code, leak, p, training, dim)


def _prepare(
    input: Tensor, bias: Tensor | None, slope: Tensor | None, residual: Tensor | None, code: int, leak: float,
    p: float, training: bool, dim: int,
) -> Call:  # fmt: skip
    op = "bias_act_dropout"
    masks.check_probability(op, p)
    check_floating(op, input=input, bias=bias, slope=slope, residual=residual)
    p, dtype = float(p) if training else 0.0, promoted(input.dtype, bias)
    channel_dim: int | None = checked_dim(op, dim, input.dim())
    if bias is None and (slope is None or (slope.dim() <= 1 and slope.numel() == 1)):
        channel_dim = None
    else:
        check_vector(op, "bias", bias, input.size(dim))
        slope = channel_slopes(op, slope, input.size(dim))
    if slope is not None:
        dtype = autocast_dtype(input, dtype)
    if residual is not None:
        residual = broadcast(op, "residual", residual, input.shape, dtype)
        dtype = promoted(dtype, residual)
    kernels = backends.select(op, input, bias, slope, residual, random=p > 0)
    input, residual, stored = paired(input, residual, dtype)
    return cast(
        call(kernels, (input, bias, slope, residual), stored, channel_dim, code, leak, p), stored, dtype
    )


_op = remembered(_prepare, tensors=4)


def reference(
    input: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    strides: Sequence[int],
    dtype: torch.dtype,
    dim: int | None,
    activation: int,
    leak: float,
    p: float,
) -> Tensor:
    x = input.to(compute_dtype(promoted(dtype, input)))
    if bias is not None:
        x = x + along(bias, dim, x.dim())
    x = masks.drop(activate(x, activation, slope, leak, dim), mask, strides, p)
    return (x if residual is None else x + residual).to(dtype)


def _forward(
    kernels: Kernels,
    input: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
    residual: Tensor | None,
    key: Tensor | None,
    strides: Sequence[int],
    dtype: torch.dtype,
    dim: int | None,
    activation: int,
    leak: float,
    p: float,
    inplace: bool,
) -> Results:
    input = laid_out(input, strides)
    if residual is not None:
        residual = laid_out(residual, strides)
    output = input if inplace else torch.empty_like(input, dtype=dtype)
    key, mask, threshold, scale = masks.prepare(input, key, p)
    kernels.bias_act_dropout(
        input, bias, slope, residual, key, mask, output, dim, activation, leak, threshold, scale
    )
    return output, mask


def _backward(
    kernels: Kernels,
    needs: Sequence[bool],
    grad: Tensor,
    input: Tensor | None,
    bias: Tensor | None,
    slope: Tensor | None,
    mask: Tensor | None,
    strides: Sequence[int],
    input_dtype: torch.dtype,
    dim: int | None,
    activation: int,
    leak: float,
    p: float,
) -> Results:
    dense = laid_out(grad, strides)
    mask = None if mask is None else mask.contiguous()  # saved-tensor hooks may return any layout
    grad_input = None
    if needs[0]:
        ours = dense is not grad and dense.dtype == input_dtype  # a copy, which may be overwritten
        grad_input = dense if ours else torch.empty_like(dense, dtype=input_dtype)
    like = laid_out(input, strides) if input is not None else dense if grad_input is None else grad_input
    grad_bias = channel_gradient(bias, grad) if needs[1] else None
    grad_slope = channel_gradient(slope, grad) if needs[2] else None
    kernels.bias_act_dropout_backward(
        dense,
        like,
        bias,
        slope,
        mask,
        grad_input,
        grad_bias,
        grad_slope,
        dim,
        activation,
        leak,
        masks.scale(p),
    )
    return grad_input, grad_bias, grad_slope


def _save(ctx: Any, args: tuple[Any, ...], results: Results) -> None:
    input, bias, slope, _, _, strides, _, dim, activation, leak, p, inplace = args
    ctx.save_for_backward(None if activation == NONE else input, bias, slope, results[1] if p else None)
    ctx.options = strides, input.dtype, dim, activation, leak, p
    if inplace:
        ctx.mark_dirty(input)


def _gradients(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> Results:
    input, bias, slope, mask = saved
    needs_input, needs_bias, needs_slope, needs_residual = ctx.needs_input_grad[:4]
    passes_through = input is None and mask is None and needs_input
    needs = needs_input and not passes_through, needs_bias, needs_slope
    found: Results = None, None, None
    if any(needs) and (kernels := backends.reselect(ctx.kernels, grad)) is not None:
        found = _fused_backward(kernels, needs, grad, input, bias, slope, mask, *ctx.options)
    elif any(needs):
        strides, _, *options = ctx.options
        needs = needs[0] or input is None, *needs[1:]
        found = reference_gradients(
            reference, (input, bias, slope), (None, mask, strides, grad.dtype, *options), needs, grad
        )
    grad_input = grad if passes_through else found[0] if needs_input else None
    return grad_input, found[1], found[2], grad if needs_residual else None


_OPTIONS = "SymInt[] strides, ScalarType dtype, int? dim, int activation, float leak, float p"
_fused_backward = fused_backward(
    "bias_act_dropout_backward",
    f"Tensor grad, Tensor? input, Tensor? bias, Tensor? slope, Tensor? mask, {_OPTIONS}",
    _backward,
)
_fused = fused_forward(
    "bias_act_dropout",
    f"Tensor input, Tensor? bias, Tensor? slope, Tensor? residual, Tensor? key, {_OPTIONS}, bool inplace",
    _forward,
    _save,
    _gradients,
)


def call(
    kernels: Kernels | None, tensors: tuple[Any, ...], dtype: torch.dtype, dim: int | None, activation: int,
    leak: float, p: float, inplace: bool = False,
) -> Call:  # fmt: skip
    """The op on a checked input, bias, slope and residual. `inplace` needs eager kernels, a dense input."""
    input, options = tensors[0], (dtype, dim, activation, leak, p)
    if kernels is None:
        return Call(reference, tensors, (*masks.forced_reference_mask(input, p), *options))
    return _fused(
        kernels, tensors, (masks.traced_key(kernels, input, p), dense_strides(input), *options, inplace)
    )
