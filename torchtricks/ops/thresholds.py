"""The sizes below which stock PyTorch's shorter way through the host outweighs a kernel, in elements."""

import sys

from torch import Tensor, is_grad_enabled

DROPOUT = 2**13
PRELU = 2**14
BATCH_NORM = 2**15
CHAIN = 2**13  # of modules that one kernel stands in for
# With no statistics to gather, stock already runs at the cache's speed, unless its inner loop is short.
FROZEN_BATCH_NORM = 2**18
BATCH_NORM_INFERENCE = 2**20
PRELU_INFERENCE = 2**21


def has_short_rows(input: Tensor) -> bool:
    return input.shape[-1] < 16 or (input.dim() > 1 and input.stride(1) == 1 and input.shape[1] < 16)


def _has_planes(input: Tensor) -> bool:
    return input.dim() > 2 and input.is_contiguous() and input.stride(1) > 1


def batch_statistics(input: Tensor, least: int) -> int:
    """With the channels innermost, stock's statistics lose their digits to a large mean, at any size."""
    return least if type(input) is Tensor and _has_planes(input) else 0


def frozen_batch_norm(input: Tensor, least: int) -> int:
    """`least` is for calls with a backward. Stock's is not vectorised for half types without planes."""
    if not is_grad_enabled():
        return BATCH_NORM_INFERENCE
    return 2**10 if type(input) is Tensor and input.element_size() == 2 and not _has_planes(input) else least


def layer_norm(input: Tensor) -> int:
    """Without dropout, stock's sum reads any strides and saves two copies. Its backward is less accurate."""
    return 0 if is_grad_enabled() or input.is_contiguous() else sys.maxsize
