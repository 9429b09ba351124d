"""Dropout masks: one bit an element in memory order, a pure function of a key from torch's generator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchtricks import backends
from torchtricks.backends import TRACED, Kernels
from torchtricks.ops.layout import compute_dtype, dense_strides

_WORD = 0xFFFFFFFF


def check_probability(op: str, p: float) -> None:
    try:
        valid = 0.0 <= p <= 1.0
    except TypeError:
        raise TypeError(f"{op}: dropout probability has to be a number, but got {p!r}") from None
    if not valid:
        raise ValueError(f"{op}: dropout probability has to be between 0 and 1, but got {p}")


def draw_key(like: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.randint(2**63 - 1, (1,), device=like.device)
    return like.new_empty(1, dtype=torch.int64).random_()  # cheaper, but Dynamo cannot trace it


def threshold(p: float) -> int:
    """An element is dropped when its 32-bit number is below this. p = 1 is carried by the scale."""
    return min(round(p * 2**32), _WORD)


def scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def traced_key(kernels: Kernels, like: Tensor, p: float) -> Tensor | None:
    """A registered op must be a pure function, so its key is drawn outside it. An eager op draws its own."""
    return draw_key(like) if p > 0 and kernels is TRACED else None


def prepare(like: Tensor, key: Tensor | None, p: float) -> tuple[Tensor | None, Tensor | None, int, float]:
    """What a forward kernel needs: the key, a mask to fill, the threshold and the scale."""
    if p == 0:
        return None, None, 0, 1.0
    mask = like.new_empty((like.numel() + 31) // 32, dtype=torch.int32)
    return draw_key(like) if key is None else key, mask, threshold(p), scale(p)


def philox(counter: Sequence[Tensor], key: Tensor) -> list[Tensor]:
    """Philox4x32-7 on int64 tensors that hold 32-bit words."""
    c0, c1, c2, c3 = counter
    key0, key1 = key & _WORD, key >> 32 & _WORD
    for _ in range(7):
        # The factors are taken minus 2^32, so that no product overflows; adding the word back undoes it.
        a, b = c0 * (0xD2511F53 - 2**32), c2 * (0xCD9E8D57 - 2**32)
        c0, c1, c2, c3 = ((b >> 32) + c2) ^ c1 ^ key0, b & _WORD, ((a >> 32) + c0) ^ c3 ^ key1, a & _WORD
        key0, key1 = key0 + 0x9E3779B9 & _WORD, key1 + 0xBB67AE85 & _WORD
    return [c0, c1, c2, c3]


def reference_mask(key: Tensor, size: int, p: float) -> Tensor:
    """In each group of 32 elements, bit j of Philox's i-th word is the i-th highest digit of number j."""
    index = torch.arange((size + 31) // 32, device=key.device)
    zero = torch.zeros_like(index)
    keep, tied = zero, zero + _WORD
    remaining = threshold(p)
    for call in range(8):
        for digits in philox([index & _WORD, index >> 32, zero + call, zero], key) if remaining else ():
            if remaining >> 31:
                tied = tied & digits
            else:
                keep, tied = keep | tied & digits, tied & ~digits
            remaining = remaining << 1 & _WORD
    return (keep | tied).to(torch.int32)


def drop(tensor: Tensor, mask: Tensor | None, strides: Sequence[int], p: float) -> Tensor:
    """Dropout with a mask that lies in the order of `strides`. With none, stock dropout draws its own."""
    if mask is None:
        return torch.dropout(tensor, p, True) if p > 0 else tensor
    bits = mask.unsqueeze(1) >> torch.arange(32, dtype=torch.int32, device=mask.device) & 1
    return tensor * (bits.as_strided(tensor.shape, strides).to(compute_dtype(tensor.dtype)) * scale(p))


def forced_reference_mask(like: Tensor, p: float) -> tuple[Tensor | None, Sequence[int]]:
    """The mask that a kernel would draw, and its strides, while the reference is forced.

    Otherwise there is none: stock dropout is faster than Philox in tensor ops, and torch.func, tensor
    subclasses and exporters have rules for it.
    """
    if p > 0 and backends.mirrors_kernels(like):
        return reference_mask(draw_key(like), like.numel(), p), dense_strides(like)
    return None, ()
