"""Kernels walk dense memory in order, so all operands of a call share one dense layout."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchtricks.backends.native import prefer_huge_pages


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides that stock PyTorch gives a pointwise result: a dense tensor's own."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor).stride()


def laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor itself if its elements lie at these strides, or else a copy whose elements do."""
    own = tensor.stride()
    if own == tuple(strides):
        return tensor
    shape = tensor.shape
    if 1 in shape and all(n == 1 or a == b for n, a, b in zip(shape, own, strides, strict=True)):
        return tensor
    copy = tensor.new_empty_strided(shape, strides)
    if type(copy) is Tensor and not is_dynamo_compiling() and copy.numel() >= 2**20 and copy.is_cpu:
        prefer_huge_pages(copy)
    return copy.copy_(tensor)


def all_laid_out(strides: Sequence[int], *tensors: Tensor | None) -> list[Any]:
    return [x if x is None or x.stride() == strides else laid_out(x, strides) for x in tensors]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def checked_dim(op: str, dim: int, rank: int) -> int:
    """`dim` counted from the front. As in torch, a 0-dim tensor has the dims 0 and -1."""
    rank = rank or 1
    if not isinstance(dim, int):
        raise TypeError(f"{op}: a dim must be an int, but got {dim!r}")
    if not -rank <= dim < rank:
        raise IndexError(f"{op}: dim must be in [{-rank}, {rank - 1}], but got {dim}")
    return dim % rank


def along(values: Tensor, dim: int | None, rank: int) -> Tensor:
    """Per-channel values, shaped to broadcast along `dim`. With no dim there is one value."""
    return values.reshape([-1 if d == dim else 1 for d in range(rank)])


def resized_strides(shape: Sequence[int], strides: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    """Dense strides in the same order of dims, once `dim` has another size."""
    if 0 in shape:
        return tuple(strides)
    # A dim of size 1 has no place in the order; it can go outermost.
    inner = strides[dim] if shape[dim] > 1 else math.prod(shape)
    span = inner * shape[dim]
    return tuple(
        inner if d == dim else stride // shape[dim] * size if stride >= span else stride
        for d, stride in enumerate(strides)
    )


def allocate(likes: Sequence[Any], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return tuple([torch.empty_like(like) if need else None for like, need in zip(likes, needs, strict=True)])


def channel_gradient(values: Any, grad: Tensor) -> Tensor:
    # No kernel runs on an empty tensor.
    return torch.empty_like(values) if grad.numel() else torch.zeros_like(values)


def contiguous(*tensors: Tensor | None) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]
