"""Checks and result dtypes that the ops share."""

import torch
from torch import Tensor

from torchtricks.backends import check_tensor
from torchtricks.ops.layout import compute_dtype


def check_floating(op: str, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        given = tensor is not None or name == "input" or name == "hidden"
        if given and not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            got = tensor.dtype if isinstance(tensor, Tensor) else repr(tensor)
            raise TypeError(f"{op}: {name} must be a floating-point tensor, but got {got}")


def check_vector(op: str, name: str, values: Tensor | None, size: int) -> None:
    if values is not None and values.shape != (size,):
        raise RuntimeError(f"{op}: {name} must have shape ({size},), but has {tuple(values.shape)}")


def broadcast(op: str, name: str, tensor: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """As in stock, a 0-dim tensor takes the `dtype` of what it is added to."""
    if tensor.shape == shape:
        return tensor
    check_tensor(op, tensor)
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(own != 1 and own != wanted for own, wanted in pairs):
        raise RuntimeError(f"{op}: {name} has shape {tuple(tensor.shape)}, which does not fit {tuple(shape)}")
    return (tensor if tensor.dim() else tensor.to(dtype)).expand(shape)


def channel_slopes(op: str, slope: Tensor | None, channels: int) -> Tensor | None:
    """One slope a channel, from one in all if need be."""
    if slope is not None and slope.dim() <= 1 and slope.numel() == 1:
        check_tensor(op, slope)
        slope = slope.to(compute_dtype(slope.dtype)).expand(channels)
    check_vector(op, "slope", slope, channels)
    return slope


def autocasting(tensor: Tensor) -> bool:
    if not torch._C._is_any_autocast_enabled():
        return False
    return torch.amp.is_autocast_available(tensor.device.type) and torch.is_autocast_enabled(
        tensor.device.type
    )


def autocast_dtype(input: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What stock PReLU or a matrix product makes of `dtype`: autocast lowers all but float64."""
    return (
        torch.get_autocast_dtype(input.device.type)
        if dtype != torch.float64 and autocasting(input)
        else dtype
    )


def promoted(dtype: torch.dtype, other: Tensor | None) -> torch.dtype:
    return dtype if other is None or other.dtype == dtype else torch.promote_types(dtype, other.dtype)


def paired(
    lead: Tensor, other: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """The operands as a kernel takes them, and what it stores for a result of `dtype`.

    Beside a half-precision `lead`, kernels also read and write float32. Any other mixture is cast.
    """
    if lead.dtype == dtype and (other is None or other.dtype == dtype):
        return lead, other, dtype
    stored = promoted(promoted(dtype, lead), other)
    if stored != compute_dtype(lead.dtype):
        lead = lead.to(stored)
    if other is not None and other.dtype != lead.dtype:
        other = other.to(stored)
    return lead, other, stored
