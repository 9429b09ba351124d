"""Highway gating (Srivastava et al., 2015)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torchtricks import backends
from torchtricks.backends import Kernels
from torchtricks.ops import activation as activations
from torchtricks.ops.fused import Results, fused_backward, fused_forward, reference_gradients
from torchtricks.ops.layout import (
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
    if kernels is None:
        return reference(input, hidden, gate_logits, carry_logits, packed, dim, code, leak, gate == "carry")
    if packed == 1 or carry_logits is not None or input.dtype != hidden.dtype:
        hidden = hidden.to(promoted(promoted(hidden.dtype, gate_logits), carry_logits))
        hidden, _, dtype = paired(hidden, None, promoted(hidden.dtype, input))
        input = input.to(dtype)
        gate_logits, carry_logits = (
            x if x is None else x.to(hidden.dtype) for x in (gate_logits, carry_logits)
        )
    return _fused(
        kernels,
        input,
        hidden,
        gate_logits,
        carry_logits,
        dense_strides(hidden),
        packed,
        dim,
        code,
        leak,
        gate == "carry",
    )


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


def _arranged(
    hidden: Tensor, others: Sequence[Tensor | None], strides: Sequence[int], packed: int, dim: int
) -> tuple[Tensor, list[Any], int]:
    """All operands in the order of `hidden`'s dims, and the length of a part's rows."""
    width = hidden.numel()
    hidden = laid_out(hidden, strides)
    if packed > 1:
        size = hidden.size(dim) // packed
        width, strides = size * strides[dim], resized_strides(hidden.shape, strides, dim, size)
    return hidden, [x if x is None else laid_out(x, strides) for x in others], width


def _forward(
    kernels: Kernels, input: Tensor, hidden: Tensor, gate: Tensor | None, carry: Tensor | None,
    strides: Sequence[int], packed: int, dim: int, *options: Any,
) -> Results:  # fmt: skip
    hidden, (input, gate, carry), width = _arranged(hidden, (input, gate, carry), strides, packed, dim)
    output = torch.empty_like(input)
    kernels.highway(input, hidden, gate, carry, output, packed, width, *options)
    return (output,)


def _backward(
    kernels: Kernels, needs: Sequence[bool], grad: Tensor, input: Tensor, hidden: Tensor, gate: Tensor | None,
    carry: Tensor | None, strides: Sequence[int], packed: int, dim: int, *options: Any,
) -> Results:  # fmt: skip
    hidden, (grad, input, gate, carry), width = _arranged(
        hidden, (grad, input, gate, carry), strides, packed, dim
    )
    tensors: tuple[Any, ...] = input, hidden, gate, carry
    grads = allocate(tensors, needs)
    kernels.highway_backward(grad, *tensors, *grads, packed, width, *options)
    return grads


def _save(ctx: Any, args: tuple[Any, ...], results: Results) -> None:
    ctx.save_for_backward(*args[:4])
    ctx.options = args[4:]


def _gradients(ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> Results:
    kernels, needs = backends.reselect(ctx.kernels, grad), ctx.needs_input_grad[:4]
    if kernels is None:
        return reference_gradients(reference, saved, ctx.options[1:], needs, grad)
    return gradients(kernels, needs, grad, *saved, *ctx.options)


_TENSORS = "Tensor input, Tensor hidden, Tensor? gate, Tensor? carry"
_OPTIONS = "SymInt[] strides, int packed, int dim, int activation, float leak, bool gate_carries"
gradients = fused_backward("highway_backward", f"Tensor grad, {_TENSORS}, {_OPTIONS}", _backward)
_fused = fused_forward("highway", f"{_TENSORS}, {_OPTIONS}", _forward, _save, _gradients)
