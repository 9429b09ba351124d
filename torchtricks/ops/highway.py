"""Highway gating (Srivastava et al., 2015)."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torchtricks import backends
from torchtricks.backends import Kernels
from torchtricks.ops import activation as activations
from torchtricks.ops.calls import Call, remembered
from torchtricks.ops.fused import Results, fused_backward, fused_forward, reference_gradients
from torchtricks.ops.layout import (
    all_laid_out,
    allocate,
    checked_dim,
    compute_dtype,
    dense_strides,
    laid_out,
    resized_strides,
)
from torchtricks.ops.operands import check_floating, paired, promoted

Gate = Literal["transform", "carry", "both"]


def check_options(activation: str | None, gate: str) -> tuple[int, float]:
    if gate not in ("transform", "carry", "both"):
        raise ValueError(f"highway: gate must be 'transform', 'carry' or 'both', but got {gate!r}")
    if activation == "prelu":
        raise ValueError("highway: activation='prelu' needs a slope; apply it to hidden and pass gate_logits")
    code, _, leak = activations.parse("highway", activation, None)
    return code, leak


def highway(
    input: Tensor,
    hidden: Tensor,
    gate_logits: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Gate = "transform",
    carry_logits: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """`activation(hidden) * t + input * (1 - t)`, where `t = sigmoid(gate_logits)`.

    `gate="carry"` swaps `t` and `1 - t`, and `sigmoid(carry_logits)` replaces `1 - t`. Without `gate_logits`,
    `hidden` holds along `dim` the candidate, the gate's logits and, for `gate="both"`, the carry's.
    """
    return _op(input, hidden, gate_logits, carry_logits, activation, gate, dim)


def _prepare(
    input: Tensor, hidden: Tensor, gate_logits: Tensor | None, carry_logits: Tensor | None,
    activation: str | None, gate: Gate, dim: int,
) -> Call:  # fmt: skip
    code, leak = check_options(activation, gate)
    check_floating("highway", input=input, hidden=hidden, gate_logits=gate_logits, carry_logits=carry_logits)
    if gate == "carry" and carry_logits is not None:
        raise ValueError("highway: gate='carry' contradicts carry_logits, which is a carry gate of its own")
    if gate == "both" and gate_logits is not None and carry_logits is None:
        raise ValueError("highway: gate='both' needs carry_logits beside gate_logits")
    packed = 1 if gate_logits is not None else 3 if gate == "both" and carry_logits is None else 2
    dim = checked_dim("highway", dim, input.dim())
    shape = input.shape
    wanted = shape if packed == 1 else (*shape[:dim], packed * input.size(dim), *shape[dim + 1 :])
    for name, tensor, size in (
        ("hidden", hidden, wanted),
        ("gate_logits", gate_logits, shape),
        ("carry_logits", carry_logits, shape),
    ):
        if tensor is not None and tensor.shape != size:
            raise RuntimeError(
                f"highway: {name} must have shape {tuple(size)}, but has {tuple(tensor.shape)}"
            )

    kernels = backends.select("highway", hidden, input, gate_logits, carry_logits)
    options = packed, dim, code, leak, gate == "carry"
    if kernels is None:
        return Call(reference, (input, hidden, gate_logits, carry_logits), options)
    if packed == 1 or carry_logits is not None or input.dtype != hidden.dtype:
        hidden = hidden.to(promoted(promoted(hidden.dtype, gate_logits), carry_logits))
        hidden, _, dtype = paired(hidden, None, promoted(hidden.dtype, input))
        input = input.to(dtype)
        gate_logits, carry_logits = (
            x if x is None else x.to(hidden.dtype) for x in (gate_logits, carry_logits)
        )
    layout = geometry(hidden.shape, dense_strides(hidden), packed, dim)
    return _fused(kernels, (input, hidden, gate_logits, carry_logits), (*layout, *options))


_op = remembered(_prepare, tensors=4)


def reference(
    input: Tensor, hidden: Tensor, gate_logits: Tensor | None, carry_logits: Tensor | None, packed: int,
    dim: int, activation: int, leak: float, gate_carries: bool,
) -> Tensor:  # fmt: skip
    dtype = promoted(promoted(promoted(input.dtype, hidden), gate_logits), carry_logits)
    parts = [*([hidden] if packed == 1 else hidden.chunk(packed, dim)), gate_logits, carry_logits]
    candidate, *logits = (part.to(compute_dtype(dtype)) for part in parts if part is not None)
    transform = logits[0].sigmoid()
    carry = logits[1].sigmoid() if len(logits) > 1 else 1 - transform
    if gate_carries:
        transform, carry = carry, transform
    return (activations.activate(candidate, activation, None, leak, None) * transform + input * carry).to(
        dtype
    )


def geometry(shape: Sequence[int], strides: Sequence[int], packed: int, dim: int) -> tuple[Any, ...]:
    """`hidden`'s strides, those that put the other operands in its order, and the length of a part's rows."""
    if packed == 1:
        return strides, strides, math.prod(shape)
    size = shape[dim] // packed
    return strides, resized_strides(shape, strides, dim, size), size * strides[dim]


def _forward(
    kernels: Kernels, input: Tensor, hidden: Tensor, gate: Tensor | None, carry: Tensor | None,
    hidden_strides: Sequence[int], strides: Sequence[int], width: int, packed: int, _dim: int, *options: Any,
) -> Results:  # fmt: skip
    input, gate, carry = all_laid_out(strides, input, gate, carry)
    output = torch.empty_like(input)
    kernels.highway(input, laid_out(hidden, hidden_strides), gate, carry, output, packed, width, *options)
    return (output,)


def _backward(
    kernels: Kernels, needs: Sequence[bool], grad: Tensor, input: Tensor, hidden: Tensor, gate: Tensor | None,
    carry: Tensor | None, hidden_strides: Sequence[int], strides: Sequence[int], width: int, packed: int,
    _dim: int, *options: Any,
) -> Results:  # fmt: skip
    grad, input, gate, carry = all_laid_out(strides, grad, input, gate, carry)
    tensors: tuple[Any, ...] = input, laid_out(hidden, hidden_strides), gate, carry
    grads = allocate(tensors, needs)
    kernels.highway_backward(grad, *tensors, *grads, packed, width, *options)
    return grads


def _save(ctx: Any, args: tuple[Any, ...], results: Results) -> None:
    ctx.save_for_backward(*args[:4])
    ctx.options = args[4:]


def _gradients(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> Results:
    kernels, needs = backends.reselect(ctx.kernels, grad), ctx.needs_input_grad[:4]
    if kernels is None:
        return reference_gradients(reference, saved, ctx.options[3:], needs, grad)
    return gradients(kernels, needs, grad, *saved, *ctx.options)


_TENSORS = "Tensor input, Tensor hidden, Tensor? gate, Tensor? carry"
_OPTIONS = (
    "SymInt[] hidden_strides, SymInt[] strides, SymInt width, int packed, int dim, int activation,"
    " float leak, bool gate_carries"
)
gradients = fused_backward("highway_backward", f"Tensor grad, {_TENSORS}, {_OPTIONS}", _backward)
_fused = fused_forward("highway", f"{_TENSORS}, {_OPTIONS}", _forward, _save, _gradients)
