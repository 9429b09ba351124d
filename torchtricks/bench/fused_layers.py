"""The rows for the layers that stock PyTorch makes of several ops."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from torchtricks.bench.layers import Layer
from torchtricks.bench.workload import FASTEST, SIZES, Case, Shape, dims
from torchtricks.nn import functional as F
from torchtricks.ops.maxout import Grouping

GROUPINGS: tuple[Grouping, Grouping] = "adjacent", "chunked"


def maxout(shape: Shape, pieces: int, grouping: Grouping = "adjacent") -> Layer:
    def stock(input: Tensor) -> Tensor:
        if grouping == "adjacent":
            return input.unflatten(1, (-1, pieces)).max(2).values
        return input.unflatten(1, (pieces, -1)).max(1).values

    return Layer(partial(F.maxout, pieces=pieces, grouping=grouping), stock, [shape], passes=2 + 2 / pieces)


def highway(shape: Shape) -> Layer:
    def stock(input: Tensor, packed: Tensor) -> Tensor:
        hidden, logits = packed.chunk(2, -1)
        gate = logits.sigmoid()
        return hidden.relu() * gate + input * (1 - gate)

    return Layer(partial(F.highway, activation="relu"), stock, [shape, (shape[0], 2 * shape[1])], passes=11)


def bias_act_dropout(shape: Shape, p: float) -> Layer:
    def ours(input: Tensor, bias: Tensor, slope: Tensor, residual: Tensor) -> Tensor:
        return F.bias_act_dropout(input, bias, activation="prelu", slope=slope, p=p, residual=residual)

    def stock(input: Tensor, bias: Tensor, slope: Tensor, residual: Tensor) -> Tensor:
        return residual + torch.nn.functional.dropout(torch.prelu(input + bias, slope), p)

    def masked(mask: Tensor, input: Tensor, bias: Tensor, slope: Tensor, residual: Tensor) -> Tensor:
        return residual + mask * torch.prelu(input + bias, slope)

    return Layer(ours, stock, [shape, shape[1:], shape[1:], shape], passes=6, p=p, masked=masked)


def fused_layer_cases() -> Iterator[Case]:
    level = {"eager": 1.0}
    for size, (matrix, images) in SIZES.items():
        target = level if size == "tiny" else {FASTEST: 6}
        yield Case("maxout", f"{dims(matrix)} 4 pieces", maxout(matrix, 4), target, size == "medium")
        target, odd = level if size == "tiny" else {FASTEST: 3}, (matrix[0], matrix[1] * 9 // 8)
        yield Case("maxout", f"{dims(matrix)} 2 pieces", maxout(matrix, 2), target)
        yield Case("maxout", f"{dims(odd)} 3 pieces", maxout(odd, 3), target)
        yield Case("maxout", f"{dims(matrix)} 8 pieces", maxout(matrix, 8), target)
        yield Case("maxout", f"{dims(matrix)} 2 chunks", maxout(matrix, 2, "chunked"), target)
        yield Case("maxout", f"{dims(images)} 4 pieces", maxout(images, 4), target)
    for size, (matrix, _) in SIZES.items():
        target = level if size == "tiny" else {FASTEST: 1.4, "eager": 4}
        yield Case("highway", dims(matrix), highway(matrix), target, size == "medium")
    for size, (matrix, _) in SIZES.items():
        target = level if size == "tiny" else {FASTEST: 15}
        chain = bias_act_dropout(matrix, 0.5)
        yield Case("bias_act_dropout", f"{dims(matrix)} prelu", chain, target, size == "medium")
