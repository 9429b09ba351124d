"""The sizes below which stock PyTorch's shorter way through the host outweighs a kernel, in elements."""

from torch import Tensor

DROPOUT = 2**13
PRELU = 2**14
BATCH_NORM = 2**15
CHAIN = 2**13  # of modules that one kernel stands in for
LAYER_NORM = 2**15  # without dropout
# With no statistics to gather, stock already runs at the cache's speed, unless its inner loop is short.
FROZEN_BATCH_NORM = 2**18
PRELU_INFERENCE = 2**21


def has_short_rows(input: Tensor) -> bool:
    return input.shape[-1] < 16 or (input.dim() > 1 and input.stride(1) == 1 and input.shape[1] < 16)


def batch_statistics(input: Tensor, least: int) -> int:
    """With the channels innermost, stock's statistics lose their digits to a large mean, at any size."""
    planes = type(input) is Tensor and input.dim() > 2 and input.is_contiguous() and input.stride(1) > 1
    return least if planes else 0
