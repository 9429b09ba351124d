"""Autograd and tracing for an op, built from its forward and backward functions.

Both take the kernels first, allocate their results and hand them to a kernel to fill. Eager calls reach them
through an `autograd.Function`, which costs the host least; traced ones through a registered op.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad
from torch.compiler import is_dynamo_compiling

from torchtricks import backends
from torchtricks.backends import TRACED, Kernels
from torchtricks.backends.native import check_storage, common_device, forms
from torchtricks.ops.calls import Call

Results = tuple[Tensor | None, ...]


class _AllocateOnly:
    """Kernels that do nothing: with them, a function is its own shape rule."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


def needs_backward(kernels: Kernels, *tensors: Tensor | None) -> bool:
    """A traced op cannot know, and so keeps what backward would need."""
    return kernels is TRACED or (torch.is_grad_enabled() and _any_requires_grad(*tensors))


def _register(name: str, schema: str, function: Callable[..., Results]) -> Callable[..., Results]:
    def run(kernels: Kernels, args: tuple[Any, ...]) -> list[Tensor]:
        return [x for x in function(kernels, *args) if x is not None]

    def real(*args: Any) -> list[Tensor]:
        kernels = backends.for_device(name, common_device(args[0]))
        if kernels is None:
            raise RuntimeError(f"{name}: a graph that was traced with kernels cannot run without them")
        return run(kernels, args)

    qualified = f"torchtricks::{name}"
    torch.library.define(qualified, f"({schema}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(qualified, ("cpu", "cuda"), real)
    torch.library.register_fake(qualified, lambda *args: run(_AllocateOnly(), args))
    op: Callable[..., Results] = getattr(torch.ops.torchtricks, name).default
    return op


def fused_backward(name: str, schema: str, backward: Callable[..., Results]) -> Callable[..., Results]:
    """`backward(kernels, needs, grad, ...)`, which now also takes TRACED. Unneeded results are None."""
    op = _register(
        name, f"{schema}, bool[] needs", lambda kernels, *args: backward(kernels, args[-1], *args[:-1])
    )

    def call(kernels: Kernels, needs: Sequence[bool], *args: Any) -> Results:
        if kernels is not TRACED:
            return backward(kernels, needs, *args)
        found = iter(op(*args, needs))
        return tuple(next(found) if need else None for need in needs)

    return call


def _changed(name: str, saved: Sequence[Any], before: bytes) -> RuntimeError:
    """Assigning `.data`, resizing a storage and saved-tensor hooks all get past autograd's version check."""
    x = next(x for k, x in enumerate(saved) if forms(x) != before[8 * k : 8 * k + 8])
    now = (
        "None" if x is None else f"a {type(x).__name__} of {x.dtype} and shape {tuple(x.shape)} on {x.device}"
    )
    return RuntimeError(
        f"{name}: a tensor saved for backward has changed its type, dtype, shape or device, or its storage "
        f"has been freed or shrunk; it is now {now}"
    )


def fused_forward(
    name: str,
    schema: str,
    forward: Callable[..., Results],
    save: Callable[[Any, tuple[Any, ...], Results], None],
    gradients: Callable[..., Results],
    outputs: int = 1,
) -> Callable[[Kernels, tuple[Any, ...], tuple[Any, ...]], Call]:
    """Makes differentiable calls of `forward(kernels, *tensors, *options)`.

    Its results are its `outputs`, what backward needs, and any None last.
    `save(ctx, args, results)` keeps that. `gradients(ctx, saved, *grads)` returns those of the leading
    arguments; `ctx.kernels` are the forward's.
    """
    op = _register(name, schema, forward)
    visible = 0 if outputs == 1 else slice(outputs)

    def padded(ctx: Any, *grads: Tensor) -> Results:
        tensors = ctx.saved_tensors
        if not is_dynamo_compiling():
            check_storage(name, grads)
            if forms(*tensors) != ctx.forms:
                raise _changed(name, tensors, ctx.forms)
        results = gradients(ctx, tensors, *grads[:outputs])
        return results + (None,) * (len(ctx.needs_input_grad) - len(results))

    def save_traced(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        ctx.kernels = TRACED
        ctx.mark_non_differentiable(*output[outputs:])
        save(ctx, inputs, output)
        ctx.forms = forms(*ctx.to_save)

    def run_and_save(ctx: Any, *args: Any) -> Any:
        kernels, options = args[-1]
        ctx.kernels, args = kernels, args[:-1] + options
        results = forward(kernels, *args)
        save(ctx, args, results)
        ctx.forms = forms(*ctx.to_save)
        return results[visible]

    def run_only(*args: Any) -> Any:
        kernels, options = args[-1]
        return forward(kernels, *args[:-1], *options)[visible]

    def run_traced(*args: Any) -> Any:
        return op(*args)[visible]

    torch.library.register_autograd(
        f"torchtricks::{name}", lambda ctx, grads: padded(ctx, *grads), setup_context=save_traced
    )
    members = {"forward": staticmethod(run_and_save), "backward": staticmethod(padded)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), members)
    function._backward_cls.apply = padded  # the default looks `backward` up afresh each time
    # torch 2.11 wraps this in Python for the sake of torch.func, whose calls never get here.
    apply = super(torch.autograd.Function, function).apply

    def call(kernels: Kernels, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Call:
        if kernels is TRACED:
            return Call(run_traced, tensors, options)
        # The options travel as one argument, because autograd looks at each.
        return Call(apply if needs_backward(kernels, *tensors) else run_only, tensors, ((kernels, options),))

    return call


def reference_gradients(
    reference: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    options: Sequence[Any],
    needs: Sequence[bool],
    grad: Tensor,
) -> Results:
    """Backward through the reference, for double backward and for gradients that no kernel can read.

    An input that was not kept is one in which the op is linear, so that zeros have the same gradient.
    """
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep a tensor that is passed twice from being counted twice.
        aliases: list[Any] = [x if x is None else x.view_as(x) for x in inputs]
        for k, need in enumerate(needs):
            if aliases[k] is None and need:
                aliases[k] = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device, requires_grad=True)
        wanted = list(compress(aliases, needs))
        found = iter(
            torch.autograd.grad(reference(*aliases, *options), wanted, grad, create_graph=differentiable)
        )
    return tuple(next(found) if need else None for need in needs)
