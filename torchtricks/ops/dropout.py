"""Dropout (Srivastava et al., 2014)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchtricks import backends
from torchtricks.ops import bias_act_dropout, thresholds
from torchtricks.ops.activation import NONE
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
        return _shared(input, p, training, inplace, shared_dims)
    if training is False or p == 0:
        return input
    kernels = (
        backends.select("dropout", input, least=thresholds.DROPOUT, random=True) if training is True else None
    )
    if kernels is None and not (training is True and backends.mirrors_kernels(input)):
        return (torch.dropout_ if inplace else torch.dropout)(input, p, training)
    direct = inplace and kernels is not None and kernels is not backends.TRACED and _writable(input)
    output = bias_act_dropout.run(
        kernels, input, None, None, None, input.dtype, None, NONE, 0.0, float(p), direct
    )
    if direct:
        torch.autograd.graph.increment_version(input)
    return input.copy_(output) if inplace and not direct else output


def _shared(input: Tensor, p: float, training: bool, inplace: bool, shared_dims: Sequence[int]) -> Tensor:
    if not isinstance(shared_dims, Sequence):
        raise TypeError(f"dropout: shared_dims must be a sequence of ints, but got {shared_dims!r}")
    backends.check_tensor("dropout", input)
    shared = [checked_dim("dropout", dim, input.dim()) for dim in shared_dims]
    if training is False or p == 0:
        return input
    # The mask is small, and torch's broadcast product already runs at the memory's speed.
    ones = input.new_ones([1 if dim in shared else size for dim, size in enumerate(input.shape)])
    factors = dropout(ones, p, training)
    return input.mul_(factors) if inplace else input * factors


def _channels(
    stock: Callable[..., Tensor], spatial: int, input: Tensor, p: float, training: bool, inplace: bool
) -> Tensor:
    # Stock has its own rules, warnings and errors for inputs without a batch dim.
    if not isinstance(input, Tensor) or input.dim() != spatial + 2:
        backends.check_tensor("dropout", input)
        check_probability("dropout", p)
        return stock(input, p, training, inplace)
    return dropout(input, p, training, inplace, shared_dims=(2, 3, 4)[:spatial])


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
    if not isinstance(input, Tensor):
        backends.check_tensor("drop_path", input)
    return dropout(input, p, training, shared_dims=tuple(range(1, input.dim())))


def _writable(input: Tensor) -> bool:
    """Whether a kernel may overwrite it. Otherwise `copy_` does, or refuses before anything has changed."""
    if input.requires_grad and torch.is_grad_enabled() and (input.is_leaf or input._is_view()):
        return False
    return not input.is_inference() and input.stride() == dense_strides(input)
