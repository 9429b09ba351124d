"""Batch normalisation (Ioffe and Szegedy, 2015), alone or with what follows it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchtricks import backends
from torchtricks.backends import TRACED, Kernels
from torchtricks.ops import activation as activations
from torchtricks.ops import bias_act_dropout, thresholds
from torchtricks.ops import mask as masks
from torchtricks.ops.calls import Call, cast, remembered
from torchtricks.ops.fused import Results, fused_backward, fused_forward, reference_gradients
from torchtricks.ops.layout import allocate, along, compute_dtype, contiguous_strides, dense_strides, laid_out
from torchtricks.ops.operands import (
    autocast_dtype,
    broadcast,
    channel_slopes,
    check_floating,
    paired,
    promoted,
)

# Rows of the saved statistics: `Statistic` in csrc/kernels.h.
MEAN, VARIANCE, STATISTICS = 0, 5, 6


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`."""
    least = 0 if training else thresholds.frozen_batch_norm(input, thresholds.FROZEN_BATCH_NORM)
    if least and backends.too_small("batch_norm", least, input, running_mean, running_var, weight, bias):
        return torch.nn.functional.batch_norm(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )
    return _plain(input, weight, bias, None, None, running_mean, running_var, training, momentum, eps)


def _prepare_plain(*args: Any) -> Call:
    tensors, (training, momentum, eps) = args[:7], args[7:]
    input = tensors[0]
    # cuDNN keeps the GPU until our kernels have been measured against it.
    kernels = backends.select("batch_norm", *tensors, on_gpu=False)
    small = training and backends.too_small(
        "batch_norm", thresholds.batch_statistics(input, thresholds.BATCH_NORM), input
    )
    if small or (kernels is None and not backends.mirrors_kernels(input)):
        if all(x is None or isinstance(x, Tensor) for x in tensors):  # not torch.fx's proxies
            _check_beside(input, weight=tensors[1], bias=tensors[2], running_var=tensors[6])
        return Call(_stock, tensors, (training, momentum, eps))
    return _call(kernels, tensors, training, momentum, eps, input.dtype, activations.NONE, 0.0, 0.0)


_plain = remembered(_prepare_plain, tensors=7)


def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    slope: Tensor | float | None = None,
    p: float = 0.0,
) -> Tensor:
    """`dropout(activation(batch_norm(input) + residual))`. Dropout acts only in `training`.

    Backward keeps the input, the residual, one bit an element for dropout, and per-channel statistics.
    """
    code, slope, leak = activations.parse("batch_norm_act", activation, slope)
    return _chain(
        input,
        weight,
        bias,
        slope,
        residual,
        running_mean,
        running_var,
        training,
        momentum,
        eps,
        code,
        leak,
        p,
    )


def _prepare_chain(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, slope: Tensor | None, residual: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, training: bool, momentum: float, eps: float,
    code: int, leak: float, p: float,
) -> Call:  # fmt: skip
    op = "batch_norm_act"
    masks.check_probability(op, p)
    check_floating(op, input=input, residual=residual, slope=slope)
    if input.dim() < 2:
        raise ValueError(f"{op}: input must have channels along dim 1, but has shape {tuple(input.shape)}")
    if residual is not None:
        residual = broadcast(op, "residual", residual, input.shape, input.dtype)
    p, dtype = float(p) if training else 0.0, promoted(input.dtype, residual)
    if slope is not None:
        slope, dtype = channel_slopes(op, slope, input.size(1)), autocast_dtype(input, dtype)
    tensors = input, weight, bias, slope, residual, running_mean, running_var
    return _call(
        backends.select(op, *tensors, random=p > 0), tensors, training, momentum, eps, dtype, code, leak, p
    )


_chain = remembered(_prepare_chain, tensors=7)


def _stock(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, _slope: object, _residual: object,
    running_mean: Tensor | None, running_var: Tensor | None, *options: Any,
) -> Tensor:  # fmt: skip
    return torch.nn.functional.batch_norm(input, running_mean, running_var, weight, bias, *options)


def _is_regular(
    input: Tensor, mean: Tensor | None, var: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    training: bool, momentum: float, eps: float,
) -> bool:  # fmt: skip
    """Stock PyTorch gets every other call, and raises its own errors."""
    if input.dim() < 2 or type(training) is not bool or momentum is None or not eps > 0:
        return False
    shape, dtype = input.shape[1:2], None
    for values in mean, var, weight, bias:
        if values is not None:
            if values.shape != shape or (dtype is not None and values.dtype != dtype):
                return False
            dtype = values.dtype
    if dtype is not None and dtype != input.dtype and dtype != compute_dtype(input.dtype):
        return False
    if mean is None or var is None:
        return training and mean is None and var is None and input.numel() > shape[0]
    return not (mean.requires_grad or var.requires_grad) and input.numel() > (shape[0] if training else 0)


def _call(
    kernels: Kernels | None, tensors: tuple[Any, ...], training: bool, momentum: float, eps: float,
    dtype: torch.dtype, activation: int, leak: float, p: float,
) -> Call:  # fmt: skip
    input, weight, bias, slope, residual, running_mean, running_var = tensors
    tail = dtype, activation, leak, p
    served = kernels is not None or backends.mirrors_kernels(input)
    regular = served and _is_regular(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if kernels is None or not regular:
        _check_beside(
            input, running_var=running_var, weight=weight, bias=bias, slope=slope, residual=residual
        )
    if not regular:
        return Call(_finish, (_stock(*tensors, training, momentum, eps), slope, residual), (None, (), *tail))
    for name, values in ("running_mean", running_mean), ("running_var", running_var):
        if training and values is not None and values.stride() == (0,) and len(values) > 1:
            raise RuntimeError(f"batch_norm: {name} is expanded, so its elements share memory; clone() it")
    # Stock's result is contiguous or channels_last, which callers rely on to `view` it.
    keeps_order = input.is_contiguous() or _channels_last(input)
    if not keeps_order and (kernels is None or kernels is TRACED):
        input, keeps_order = input.contiguous(), True
    if kernels is None:
        mask, strides = masks.forced_reference_mask(input, p)
        if training:
            var, mean = torch.var_mean(input.detach().double(), _other_dims(input), correction=0)
            _update_running(input, running_mean, running_var, mean, var, momentum)
        running = None if training else (running_mean, running_var)
        return Call(reference, (input, weight, bias, slope, residual), (running, eps, mask, strides, *tail))

    input, residual, stored = paired(input, residual, dtype)
    operands = input, weight, bias, slope, residual
    key = masks.traced_key(kernels, input, p)
    strides = dense_strides(input) if keeps_order else tuple(contiguous_strides(input.shape))
    options = key, strides, stored, training, float(momentum), eps, activation, leak, p
    if kernels is TRACED and training:  # a registered op may not change its arguments
        output, stats, *_ = torch.ops.torchtricks.batch_norm(*operands, None, None, *options)
        _update_running(input, running_mean, running_var, stats[MEAN], stats[VARIANCE], momentum)
        return Call(Tensor.to, (output,), (dtype,))
    call = _fused(kernels, (*operands, running_mean, running_var), options)
    if not keeps_order:
        call = Call(_on_contiguous, call.tensors, (*call.options, call.function))
    return cast(call, stored, dtype)


def _on_contiguous(input: Tensor, *args: Any) -> Tensor:
    """Calls the last argument. Backward then finds the copy, and makes none of its own."""
    return args[-1](input.contiguous(), *args[:-1])


def _check_beside(input: Tensor, **others: Tensor | None) -> None:
    """Stock ops notice these faults only after the running statistics have changed."""
    for name, x in others.items():
        if x is not None and (x.device != input.device or not x.is_floating_point()):
            found = f"{x.dtype} on {x.device}"
            raise RuntimeError(f"batch_norm: {name} must be floats on {input.device}, but is {found}")


def _channels_last(input: Tensor) -> bool:
    """Whether its dims are in that order, with or without gaps."""
    if input.dim() not in (4, 5):
        return False
    order = torch.channels_last if input.dim() == 4 else torch.channels_last_3d
    return input.is_contiguous(memory_format=order) or torch.empty_like(input).is_contiguous(
        memory_format=order
    )


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _update_running(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    var: Tensor,
    momentum: float,
) -> None:
    if running_mean is not None and running_var is not None:
        count = input.numel() // input.size(1)
        running_mean.copy_(running_mean.to(mean.dtype).lerp(mean, momentum))
        running_var.copy_(running_var.to(var.dtype).lerp(var * (count / (count - 1)), momentum))


def reference(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, slope: Tensor | None, residual: Tensor | None,
    running: tuple[Any, Any] | None, eps: float, mask: Tensor | None, strides: Sequence[int], *tail: Any,
) -> Tensor:  # fmt: skip
    """With the batch's statistics, unless `running` holds a mean and a variance."""
    x, rank, dims = input.to(compute_dtype(input.dtype)), input.dim(), _other_dims(input)
    if running is None:
        x = x - x.mean(dims, keepdim=True)
        x = x - x.mean(dims, keepdim=True)  # what the first mean lost to rounding
        var = x.square().mean(dims, keepdim=True)
    else:
        x, var = x - along(running[0], 1, rank), along(running[1], 1, rank).to(x.dtype)
    x = x * (var + eps).rsqrt()
    x = x if weight is None else x * along(weight, 1, rank)
    return _finish(x if bias is None else x + along(bias, 1, rank), slope, residual, mask, strides, *tail)


def _finish(
    x: Tensor, slope: Tensor | None, residual: Tensor | None, mask: Tensor | None, strides: Sequence[int],
    dtype: torch.dtype, activation: int, leak: float, p: float,
) -> Tensor:  # fmt: skip
    x = x if residual is None else x + residual
    return bias_act_dropout.reference(x, None, slope, None, mask, strides, dtype, 1, activation, leak, p)


def _forward(
    kernels: Kernels, input: Tensor, weight: Tensor | None, bias: Tensor | None, slope: Tensor | None,
    residual: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None, key: Tensor | None,
    strides: Sequence[int], dtype: torch.dtype, training: bool, momentum: float, eps: float, activation: int,
    leak: float, p: float,
) -> Results:  # fmt: skip
    input = laid_out(input, strides)
    if residual is not None:
        residual = laid_out(residual, strides)
    output = torch.empty_like(input, dtype=dtype)
    stats = input.new_empty(STATISTICS, input.shape[1], dtype=compute_dtype(dtype))
    key, mask, threshold, scale = masks.prepare(input, key, p)
    kernels.batch_norm(
        input, weight, bias, slope, residual, running_mean, running_var, key, mask, stats, output,
        training, momentum, eps, activation, leak, threshold, scale,
    )  # fmt: skip
    return output, stats, mask


def _backward(
    kernels: Kernels, needs: Sequence[bool], grad: Tensor, input: Tensor, weight: Tensor | None,
    bias: Tensor | None, slope: Tensor | None, residual: Tensor | None, stats: Tensor, mask: Tensor | None,
    strides: Sequence[int], training: bool, activation: int, leak: float, p: float,
) -> Results:  # fmt: skip
    input, grad = laid_out(input, strides), laid_out(grad, strides)
    if residual is not None:
        residual = laid_out(residual, strides)
    likes: tuple[Any, ...] = input, weight, bias, slope, grad if residual is None else residual
    grads = allocate(likes, needs)
    mask = None if mask is None else mask.contiguous()
    kernels.batch_norm_backward(
        grad,
        input,
        slope,
        residual,
        mask,
        stats.contiguous(),
        *grads,
        training,
        activation,
        leak,
        masks.scale(p),
    )
    return grads


def _save(ctx: Any, args: tuple[Any, ...], results: Results) -> None:
    input, weight, bias, slope, residual, _, _, _, strides, _, training, _, eps, activation, leak, p = args
    residual = None if activation == activations.NONE else residual  # a plain sum's gradient needs no terms
    ctx.save_for_backward(input, weight, bias, slope, residual, results[1], results[2] if p else None)
    ctx.options, ctx.eps = (strides, training, activation, leak, p), eps


def _gradients(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> Results:
    kernels, needs = backends.reselect(ctx.kernels, grad), ctx.needs_input_grad[:5]
    if kernels is not None:
        return _fused_backward(kernels, needs, grad, *saved, *ctx.options)
    *tensors, stats, mask = saved
    strides, training, *tail = ctx.options
    running = None if training else (stats[MEAN], stats[VARIANCE])
    return reference_gradients(
        reference, tensors, (running, ctx.eps, mask, strides, grad.dtype, *tail), needs, grad
    )


_TENSORS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? slope, Tensor? residual"
_TAIL = "int activation, float leak, float p"
_fused_backward = fused_backward(
    "batch_norm_backward",
    f"Tensor grad, {_TENSORS}, Tensor stats, Tensor? mask, SymInt[] strides, bool training, {_TAIL}",
    _backward,
)
_fused = fused_forward(
    "batch_norm",
    f"{_TENSORS}, Tensor? running_mean, Tensor? running_var, Tensor? key, SymInt[] strides, ScalarType dtype,"
    f" bool training, float momentum, float eps, {_TAIL}",
    _forward,
    _save,
    _gradients,
)
