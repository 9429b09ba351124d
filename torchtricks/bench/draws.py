"""Seeded random cases over every op and optimizer, for finding the places where stock PyTorch wins."""

import math
import random
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch

from torchtricks.bench.optimizers import Step
from torchtricks.bench.twins import ACTIVATIONS, FUNCTIONS_ONLY, LAYERS, Choice
from torchtricks.bench.workload import TOLERANCES, Layout, Shape, Workload, dims

MOST_CHANNELS = 4096


@dataclass(frozen=True)
class Draw:
    op: str
    label: str
    mode: str  # "training", "eval", "no_grad" (eval, forward only) or an optimizer's "step"
    elements: int
    dtype: torch.dtype
    threads: int
    timed: Workload
    checked: Workload  # without dropout, whose mask stock would draw differently


def _log_uniform(rng: random.Random, least: float, most: float) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def _rounded(rng: random.Random, size: float) -> int:
    """A power of two, an odd number or a prime near ``size``."""
    size, kind = max(round(size), 1), rng.choice(["power", "power", "odd", "prime"])
    if kind == "power":
        return 1 << round(math.log2(size))
    size |= 1
    while kind == "prime" and any(size % factor == 0 for factor in range(3, math.isqrt(size) + 1, 2)):
        size += 2
    return size


def _shape(rng: random.Random, elements: int, rank: int) -> Shape:
    channels = min(
        _rounded(rng, _log_uniform(rng, 1, max(min(MOST_CHANNELS, elements // 4), 1))), MOST_CHANNELS
    )
    rest = max(elements // channels, 4)
    plane = _log_uniform(rng, 1, rest // 2)
    sides = [_rounded(rng, plane ** (1 / (rank - 2))) for _ in range(rank - 2)]
    batch = max(rest // math.prod(sides), 2)
    return batch, channels, *sides


OPTIMIZERS: dict[str, tuple[str, list[dict[str, Any]]]] = {
    "adam": ("Adam", [{}, {"amsgrad": True}, {"weight_decay": 0.01}]),
    "adamw": ("AdamW", [{}]),
    "rmsprop": ("RMSprop", [{}, {"momentum": 0.9, "centered": True}]),
    "adagrad": ("Adagrad", [{}]),
    "sgd": ("SGD", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}]),
}
OPS = [*LAYERS, *OPTIMIZERS]


def draw(seed: int, index: int, least: int = 10, most: int = 50_000_000) -> Draw:
    """Case ``index`` of a seed. The ops take turns; sizes are uniform in their logarithm."""
    rng, op = random.Random(f"{seed} {index}"), OPS[index % len(OPS)]
    elements, dtype, threads = (
        _log_uniform(rng, least, most),
        rng.choice(list(TOLERANCES)),
        rng.choice([1, 2]),
    )
    layout = rng.choice(get_args(Layout))
    if op in OPTIMIZERS:
        name, variants = OPTIMIZERS[op]
        count, options = _log_uniform(rng, 1, min(elements // 8, 500)), rng.choice(variants)
        shapes = [_shape(rng, elements // count, rng.choice([2, 4])) for _ in range(count)]
        step = Step(name, shapes.copy, 0, options, layout=layout, denormal=rng.random() < 0.25)
        words = [f"{count} like {dims(shapes[0])}", layout, *options, *["denormal"] * step.denormal]
        return Draw(op, " ".join(words), "step", sum(map(math.prod, shapes)), dtype, threads, step, step)
    mode = rng.choice(["training", "eval", "no_grad"])
    choice = Choice(
        _shape(rng, elements, rng.choice([3, 4] if op == "channel_dropout" else [2, 3, 4])),
        training=mode == "training",
        module=rng.random() < 0.5 and op not in FUNCTIONS_ONLY,
        p=rng.choice([0.1, 0.25, 0.5]),
        activation=rng.choice(["prelu", "prelu", "relu", *ACTIVATIONS]),
        variant=rng.randrange(30),
    )
    (detail, timed), (_, checked) = LAYERS[op](choice), LAYERS[op](replace(choice, p=0.0))
    timed = replace(timed, layout=layout, backward=mode != "no_grad")
    checked = replace(checked, layout=layout, ill_conditioned=True)
    words = [dims(timed.shapes[0]), layout, "module" if choice.module else "function", detail]
    return Draw(op, " ".join(words).strip(), mode, math.prod(timed.shapes[0]), dtype, threads, timed, checked)
