"""The parametric rectifier (He et al., 2015)."""

import torch
from torch import Tensor

from torchtricks import backends
from torchtricks.ops import bias_act_dropout, thresholds
from torchtricks.ops.activation import PRELU
from torchtricks.ops.calls import Call, remembered
from torchtricks.ops.layout import checked_dim
from torchtricks.ops.operands import autocast_dtype


def prelu(input: Tensor, weight: Tensor, *, dim: int = 1) -> Tensor:
    """`input` where it is positive, else `weight * input`: one slope in all, or one a channel of `dim`."""
    if (
        dim == 1
        and backends.too_small("prelu", thresholds.PRELU_INFERENCE, input, weight)
        and (
            input.numel() < thresholds.PRELU
            or not (torch.is_grad_enabled() or thresholds.has_short_rows(input))
        )
    ):
        return torch.prelu(input, weight)
    return _op(input, None, weight, None, dim)


def _prepare(input: Tensor, _bias: None, weight: Tensor, _residual: None, dim: int) -> Call:
    kernels = backends.select("prelu", input, weight)
    if kernels is None and not backends.mirrors_kernels(input, weight):
        return Call(_stock, (input, weight), (dim,))
    channel_dim = _channel_dim(input, weight, dim)
    # Under autocast the result is as stock's, but the slope keeps its precision.
    dtype = autocast_dtype(input, input.dtype)
    if dtype != weight.dtype and dtype != autocast_dtype(input, weight.dtype):
        raise RuntimeError(f"prelu: input is {input.dtype} but weight is {weight.dtype}")
    if dtype != input.dtype:
        input = input.to(dtype)
    return bias_act_dropout.call(kernels, (input, None, weight, None), dtype, channel_dim, PRELU, 0.0, 0.0)


_op = remembered(_prepare, tensors=4)


def _channel_dim(input: Tensor, weight: Tensor, dim: int) -> int | None:
    """None for a shared slope."""
    if weight is None:
        raise TypeError("prelu: weight must be a tensor, but got None")
    if weight.dim() > 1:
        raise RuntimeError(f"prelu: weight must be a scalar or 1-D, but has shape {tuple(weight.shape)}")
    slopes, rank = weight.numel(), input.dim()
    if dim != 1 or rank > 1:
        dim = checked_dim("prelu", dim, rank)
    if slopes == 1:
        return None
    channels = input.size(dim) if dim < rank else 1  # as in stock, a 1-D input is a batch of one channel
    if slopes != channels:
        raise RuntimeError(
            f"prelu: weight has {slopes} slopes, but dim {dim} of the input has {channels} channels"
        )
    return dim


def _stock(input: Tensor, weight: Tensor, dim: int) -> Tensor:
    if dim == 1 or (isinstance(input, Tensor) and _channel_dim(input, weight, dim) is None):
        return torch.prelu(input, weight)
    return torch.prelu(input.movedim(dim, 0).unsqueeze(0), weight).squeeze(0).movedim(0, dim)
