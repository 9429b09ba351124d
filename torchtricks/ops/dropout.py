"""Dropout (Srivastava et al., 2014)."""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchtricks import backends
from torchtricks.ops import bias_act_dropout, thresholds
from torchtricks.ops.activation import NONE
from torchtricks.ops.calls import Call, remembered, run
from torchtricks.ops.layout import checked_dim, dense_strides
from torchtricks.ops.mask import check_probability


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    shared_dims: Sequence[int] = (),
) -> Tensor:
    """Zero each element with probability `p` and scale the others by 1 / (1 - p).

    One mask is shared along `shared_dims`. Without them, backward keeps one bit an element.
    """
    check_probability("dropout", p)
    if shared_dims != ():
        if not isinstance(shared_dims, Sequence):
            raise TypeError(f"dropout: shared_dims must be a sequence of ints, but got {shared_dims!r}")
        backends.check_tensor("dropout", input)
        shared = [checked_dim("dropout", dim, input.dim()) for dim in shared_dims]
        if training is False or p == 0:
            return input
        shape = [1 if dim in shared else size for dim, size in enumerate(input.shape)]
        return _shared(input, shape, p, training, inplace)
    if training is False or p == 0:
        return input
    if backends.too_small("dropout", thresholds.DROPOUT, input) or training is not True:
        return (torch.dropout_ if inplace else torch.dropout)(input, p, training)
    return _op(input, None, None, None, p) if not inplace else _in_place(input, p)


def _prepare(input: Tensor, _bias: None, _slope: None, _residual: None, p: float) -> Call:
    kernels = backends.select("dropout", input, random=True)
    if kernels is None and not backends.mirrors_kernels(input):
        return Call(torch.dropout, (input,), (p, True))
    return _call(kernels, input, p, False)


_op = remembered(_prepare, tensors=4)


def _call(kernels: backends.Kernels | None, input: Tensor, p: float, inplace: bool) -> Call:
    tensors = input, None, None, None
    return bias_act_dropout.call(kernels, tensors, input.dtype, None, NONE, 0.0, float(p), inplace)


def _in_place(input: Tensor, p: float) -> Tensor:
    kernels = backends.select("dropout", input, random=True)
    if kernels is None and not backends.mirrors_kernels(input):
        return torch.dropout_(input, p, True)
    if kernels is None or kernels is backends.TRACED or not _writable(input):
        return input.copy_(run(_call(kernels, input, p, False)))
    output = run(_call(kernels, input, p, True))
    torch.autograd.graph.increment_version(input)
    return output


def _shared(input: Tensor, mask_shape: Sequence[int], p: float, training: bool, inplace: bool) -> Tensor:
    # The mask is small, and torch's broadcast product already runs at the memory's speed.
    factors = input.new_empty(mask_shape)
    small = backends.too_small("dropout", thresholds.DROPOUT, factors)
    if small and p < 1 and training is True and not backends.transformed():  # vmap refuses in-place draws
        factors.bernoulli_(1 - p).div_(1 - p)
    else:
        factors = dropout(factors.fill_(1), p, training)
    return input.mul_(factors) if inplace else input * factors


def _channels(
    stock: Callable[..., Tensor], spatial: int, input: Tensor, p: float, training: bool, inplace: bool
) -> Tensor:
    check_probability("dropout", p)
    # Stock has its own rules, warnings and errors for inputs without a batch dim.
    if not isinstance(input, Tensor) or input.dim() != spatial + 2:
        backends.check_tensor("dropout", input)
        return stock(input, p, training, inplace)
    if training is False or p == 0:
        return input
    batch, channels, *_ = input.shape
    if backends.too_small("dropout", sys.maxsize, input) and batch * channels < thresholds.DROPOUT:
        return (torch.feature_dropout_ if inplace else torch.feature_dropout)(input, p, training)
    backends.check_tensor("dropout", input)
    return _shared(input, (batch, channels) + (1,) * spatial, p, training, inplace)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels of (N, C, L)."""
    return _channels(torch.nn.functional.dropout1d, 1, input, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels of (N, C, H, W)."""
    return _channels(torch.nn.functional.dropout2d, 2, input, p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels of (N, C, D, H, W)."""
    return _channels(torch.nn.functional.dropout3d, 3, input, p, training, inplace)


def drop_path(input: Tensor, p: float, training: bool = True) -> Tensor:
    """Drop whole samples, for stochastic depth (Huang et al., 2016)."""
    check_probability("drop_path", p)
    if training is False or p == 0:
        return input
    backends.check_tensor("drop_path", input)
    shape = input.shape
    return _shared(input, (shape[0],) + (1,) * (len(shape) - 1) if shape else (), p, training, False)


def _writable(input: Tensor) -> bool:
    """Whether a kernel may overwrite it. Otherwise `copy_` does, or refuses before anything has changed."""
    if input.requires_grad and torch.is_grad_enabled() and (input.is_leaf or input._is_view()):
        return False
    return not input.is_inference() and input.stride() == dense_strides(input)
