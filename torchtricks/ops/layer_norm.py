"""Layer normalisation (Ba et al., 2016) of a residual sum."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from torchtricks import backends
from torchtricks.backends import Kernels
from torchtricks.ops import mask as masks
from torchtricks.ops import thresholds
from torchtricks.ops.calls import Call, remembered
from torchtricks.ops.fused import Results, fused_backward, fused_forward, needs_backward, reference_gradients
from torchtricks.ops.layout import channel_gradient, compute_dtype, contiguous, contiguous_strides
from torchtricks.ops.operands import autocasting, broadcast, check_floating, check_vector, paired, promoted


@overload
def dropout_add_layer_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., *,
    p: float = ..., training: bool = ..., eps: float = ..., return_sum: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def dropout_add_layer_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., *,
    p: float = ..., training: bool = ..., eps: float = ..., return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def dropout_add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    p: float = 0.0,
    training: bool = True,
    eps: float = 1e-5,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layer_norm(dropout(input) + residual)` over the last dim. With `return_sum`, also the sum."""
    output, total = _op(input, residual, weight, bias, p, training, eps, return_sum)
    return (output, total) if return_sum else output


def _prepare(
    input: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, p: float, training: bool,
    eps: float, return_sum: bool,
) -> Call:  # fmt: skip
    op = "dropout_add_layer_norm"
    masks.check_probability(op, p)
    check_floating(op, input=input, residual=residual, weight=weight, bias=bias)
    if type(eps) is not float and not hasattr(eps, "__float__"):
        raise TypeError(f"{op}: eps must be a number, but got {eps!r}")
    if input.dim() == 0 or residual is None:
        raise ValueError(
            f"{op}: it needs a residual and an input with a last dim, but got shape {tuple(input.shape)}"
        )
    residual = broadcast(op, "residual", residual, input.shape, input.dtype)
    check_vector(op, "weight", weight, input.size(-1))
    check_vector(op, "bias", bias, input.size(-1))
    p, sum_dtype = float(p) if training else 0.0, promoted(input.dtype, residual)
    # Autocast runs layer_norm in float32 everywhere but on the CPU.
    dtype = compute_dtype(sum_dtype) if autocasting(input) and not input.is_cpu else sum_dtype

    tensors = input, residual, weight, bias
    uniform = all(x is None or x.dtype == dtype for x in tensors)
    if p == 0 and uniform and backends.too_small(op, thresholds.layer_norm(input), *tensors):
        return Call(_stock, tensors, (input.shape[-1:], eps))
    kernels = backends.select(op, input, residual, weight, bias, random=p > 0)
    if kernels is None:
        mask, _ = masks.forced_reference_mask(input, p)
        return Call(_whole_reference, tensors, (mask, sum_dtype, dtype, eps, p))
    input, added, _ = paired(input, residual, sum_dtype)
    wide = compute_dtype(input.dtype)
    weight, bias = (x if x is None or x.dtype in (input.dtype, wide) else x.to(wide) for x in (weight, bias))
    operands = input, added, weight, bias
    keep = return_sum or dtype != sum_dtype or needs_backward(kernels, *operands)
    return _fused(kernels, operands, (masks.traced_key(kernels, input, p), sum_dtype, dtype, eps, p, keep))


_op = remembered(_prepare, tensors=4)


def _stock(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
) -> tuple[Tensor, Tensor]:
    total = (input + residual).contiguous()
    return torch.layer_norm(total, shape, weight, bias, eps), total


def _whole_reference(
    input: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, mask: Tensor | None,
    sum_dtype: torch.dtype, dtype: torch.dtype, eps: float, p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x = masks.drop(input.to(compute_dtype(sum_dtype)), mask, contiguous_strides(input.shape), p)
    total = (x + residual).to(sum_dtype)
    return reference(total, weight, bias, eps, dtype), total


def reference(
    total: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    wide = compute_dtype(total.dtype)
    weight, bias = (x if x is None else x.to(wide) for x in (weight, bias))
    return torch.nn.functional.layer_norm(total.to(wide), total.shape[-1:], weight, bias, eps).to(dtype)


def _forward(
    kernels: Kernels, input: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None,
    key: Tensor | None, sum_dtype: torch.dtype, dtype: torch.dtype, eps: float, p: float, keep: bool,
) -> Results:  # fmt: skip
    input, residual, weight, bias = contiguous(input, residual, weight, bias)
    output = torch.empty_like(input, dtype=dtype)
    total = torch.empty_like(input, dtype=sum_dtype) if keep else output
    stats = input.new_empty((*input.shape[:-1], 2), dtype=compute_dtype(dtype))
    key, mask, threshold, scale = masks.prepare(input, key, p)
    kernels.layer_norm(input, residual, weight, bias, key, mask, total, stats, output, eps, threshold, scale)
    return output, total, stats, mask


def _backward(
    kernels: Kernels, needs: Sequence[bool], grad: Tensor, grad_sum: Tensor | None, total: Tensor,
    weight: Tensor | None, bias: Tensor | None, stats: Tensor, mask: Tensor | None, input_dtype: torch.dtype,
    residual_dtype: torch.dtype, p: float,
) -> Results:  # fmt: skip
    grad, grad_sum, total, weight, stats, mask = contiguous(grad, grad_sum, total, weight, stats, mask)
    grads = (
        torch.empty_like(total, dtype=input_dtype) if needs[0] else None,
        torch.empty_like(total, dtype=residual_dtype) if needs[1] else None,
        channel_gradient(weight, grad) if needs[2] else None,
        channel_gradient(bias, grad) if needs[3] else None,
    )
    # Only its dtype and shape are read.
    like = (
        total
        if total.dtype == input_dtype
        else grads[0]
        if needs[0]
        else torch.empty_like(total, dtype=input_dtype)
    )
    kernels.layer_norm_backward(like, grad, grad_sum, total, weight, mask, stats, *grads, masks.scale(p))
    return grads


def _save(ctx: Any, args: tuple[Any, ...], results: Results) -> None:
    input, residual, weight, bias, _, _, dtype, eps, p, _ = args
    ctx.save_for_backward(results[1], weight, bias, results[2], results[3] if p else None)
    ctx.options = input.dtype, residual.dtype, dtype, eps, p
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, saved: tuple[Any, ...], grad: Tensor | None, grad_sum: Tensor | None) -> Results:
    total, weight, bias, stats, mask = saved
    input_dtype, residual_dtype, dtype, eps, p = ctx.options
    needs = ctx.needs_input_grad[:4]
    kernels = None if grad is None else backends.reselect(ctx.kernels, grad, grad_sum)
    if kernels is not None:
        shared = (
            mask is None and needs[0] and needs[1] and input_dtype == residual_dtype
        )  # one gradient serves both
        needs = needs[0], needs[1] and not shared, *needs[2:]
        found = _fused_backward(
            kernels, needs, grad, grad_sum, total, weight, bias, stats, mask, input_dtype, residual_dtype, p
        )
        return found[0], found[0 if shared else 1], *found[2:]
    found = (None, None, None)
    if grad is not None:
        found = reference_gradients(reference, (total, weight, bias), (eps, dtype), (True, *needs[2:]), grad)
    grad_total = grad_sum if found[0] is None else found[0] if grad_sum is None else found[0] + grad_sum
    if grad_total is None:
        return ()
    return masks.drop(grad_total, mask, contiguous_strides(total.shape), p), grad_total, *found[1:]


_fused_backward = fused_backward(
    "layer_norm_backward",
    "Tensor grad, Tensor? grad_sum, Tensor total, Tensor? weight, Tensor? bias, Tensor stats, Tensor? mask,"
    " ScalarType input_dtype, ScalarType residual_dtype, float p",
    _backward,
)
_fused = fused_forward(
    "layer_norm",
    "Tensor input, Tensor residual, Tensor? weight, Tensor? bias, Tensor? key, ScalarType sum_dtype,"
    " ScalarType dtype, float eps, float p, bool keep",
    _forward,
    _save,
    _gradients,
    outputs=2,
)
