"""Seeded random cases over every op and optimizer, for finding the places where stock PyTorch wins."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as stock_F

import torchtricks as tt
from torchtricks.bench import fused_layers
from torchtricks.bench.layers import Layer
from torchtricks.bench.optimizers import Step
from torchtricks.bench.workload import TOLERANCES, Layout, Shape, Workload, dims
from torchtricks.nn import functional as F

MOST_CHANNELS = 4096
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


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


@dataclass(frozen=True)
class _Choice:
    """What a layer is built from. Each op takes what applies to it."""

    shape: Shape
    training: bool
    module: bool
    p: float
    activation: str
    variant: int

    @property
    def vector(self) -> Shape:
        return self.shape[1:2]

    @property
    def channels_last(self) -> Shape:
        return self.shape[0], *self.shape[2:], self.shape[1]

    def activation_module(self) -> nn.Module:
        return nn.PReLU(self.shape[1]) if self.activation == "prelu" else ACTIVATIONS[self.activation]()

    def activate(self) -> Callable[..., Tensor]:
        """Stock's function. PReLU's takes the slope too."""
        return getattr(torch if self.activation in ("tanh", "sigmoid") else stock_F, self.activation)

    def slopes(self) -> list[Shape]:
        return [self.vector] if self.activation == "prelu" else []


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


def _modules(build: Callable[[Any], nn.Module], choice: _Choice) -> Layer:
    return Layer(build(tt.nn).train(choice.training), build(nn).train(choice.training), [choice.shape], 0)


def _dropout(choice: _Choice, name: str = "Dropout") -> tuple[str, Layer]:
    if choice.module:
        return f"p={choice.p}", _modules(lambda library: getattr(library, name)(choice.p), choice)
    ours, stock = (
        partial(getattr(library, name.lower()), p=choice.p, training=choice.training)
        for library in (F, stock_F)
    )
    return f"p={choice.p}", Layer(ours, stock, [choice.shape], 0)


def _channel_dropout(choice: _Choice) -> tuple[str, Layer]:
    return _dropout(choice, f"Dropout{len(choice.shape) - 2}d")


class _Calls(nn.Module):
    """A stock function behind a module, as users write one."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input)


def _drop_path(choice: _Choice) -> tuple[str, Layer]:
    def stock(input: Tensor) -> Tensor:
        if not choice.training or choice.p == 0:
            return input
        kept = input.new_empty((len(input),) + (1,) * (input.dim() - 1)).bernoulli_(1 - choice.p)
        return input * kept.div_(1 - choice.p)

    def ours(input: Tensor) -> Tensor:
        return F.drop_path(input, choice.p, choice.training)

    if choice.module:
        return f"p={choice.p}", Layer(
            tt.nn.DropPath(choice.p).train(choice.training), _Calls(stock), [choice.shape], 0
        )
    return f"p={choice.p}", Layer(ours, lambda input: stock(input), [choice.shape], 0)


def _prelu(choice: _Choice) -> tuple[str, Layer]:
    slopes = choice.shape[1] if choice.variant % 3 else 1
    if choice.module:
        return f"{slopes} slopes", _modules(lambda library: library.PReLU(slopes), choice)
    return f"{slopes} slopes", Layer(F.prelu, stock_F.prelu, [choice.shape, (slopes,)], 0)


def _maxout(choice: _Choice) -> tuple[str, Layer]:
    pieces, grouping = (2, 3, 4, 5, 16)[choice.variant % 5], fused_layers.GROUPINGS[choice.variant % 3 == 0]
    batch, channels, *sides = choice.shape
    units = max(channels // pieces, 1)
    layer = fused_layers.maxout(
        (max(batch * channels // (units * pieces), 1), units * pieces, *sides), pieces, grouping
    )
    if choice.module:
        layer = replace(layer, ours=tt.nn.Maxout(pieces, grouping=grouping), stock=_Calls(layer.stock))
    return f"{pieces} {grouping}", layer


def _highway(choice: _Choice) -> tuple[str, Layer]:
    activation = "relu" if choice.activation == "prelu" else choice.activation
    activate = replace(choice, activation=activation).activate()

    def stock(input: Tensor, hidden: Tensor, logits: Tensor | None = None) -> Tensor:
        if logits is None:
            hidden, logits = hidden.chunk(2, 1)
        gate = logits.sigmoid()
        return activate(hidden) * gate + input * (1 - gate)

    batch, channels, *sides = shape = choice.shape
    others = [(batch, 2 * channels, *sides)] if choice.variant % 2 else [shape, shape]
    layer = Layer(partial(F.highway, activation=activation, dim=1), stock, [shape, *others], 0)
    return f"{activation} {'packed' if choice.variant % 2 else 'apart'}", layer


def _bias_act_dropout(choice: _Choice) -> tuple[str, Layer]:
    label, activate, p, training = (
        f"{choice.activation} p={choice.p}",
        choice.activate(),
        choice.p,
        choice.training,
    )
    if choice.module:
        return label, _modules(
            lambda library: library.Sequential(choice.activation_module(), library.Dropout(p)), choice
        )
    trailing = (-1,) + (1,) * (len(choice.shape) - 2)

    def ours(input: Tensor, residual: Tensor, bias: Tensor, slope: Tensor | None = None) -> Tensor:
        return F.bias_act_dropout(
            input,
            bias,
            activation=choice.activation,
            slope=slope,
            p=p,
            training=training,
            residual=residual,
            dim=1,
        )

    def stock(input: Tensor, residual: Tensor, bias: Tensor, *slope: Tensor) -> Tensor:
        return residual + stock_F.dropout(activate(input + bias.view(trailing), *slope), p, training)

    shapes = [choice.shape, choice.shape, choice.vector, *choice.slopes()]
    return label, Layer(ours, stock, shapes, 0, scales=(1, 1, 0.1))


def _norm_module(library: Any, choice: _Choice) -> nn.Module:
    return getattr(library, "BatchNorm2d" if len(choice.shape) == 4 else "BatchNorm1d")(choice.shape[1])


def _norm_function(function: Callable[..., Tensor], choice: _Choice) -> Callable[..., Tensor]:
    """``function``, with running statistics in the dtype and on the device of its weight."""
    running: dict[torch.dtype, tuple[Tensor, Tensor]] = {}

    def call(input: Tensor, weight: Tensor, bias: Tensor, **tail: Any) -> Tensor:
        if weight.dtype not in running:
            running[weight.dtype] = torch.zeros_like(weight), torch.ones_like(weight)
        return function(input, *running[weight.dtype], weight, bias, choice.training, **tail)

    return call


def _batch_norm(choice: _Choice) -> tuple[str, Layer]:
    if choice.module:
        return "", _modules(partial(_norm_module, choice=choice), choice)
    ours, stock = (_norm_function(library.batch_norm, choice) for library in (F, stock_F))
    return "", Layer(ours, stock, [choice.shape, choice.vector, choice.vector], 0)


def _batch_norm_act(choice: _Choice) -> tuple[str, Layer]:
    p, activate = choice.p if choice.variant % 3 == 0 else 0, choice.activate()
    label = f"{choice.activation} p={p}"
    if choice.module:

        def build(library: Any) -> nn.Module:
            dropout = [library.Dropout(p)] if p else []
            return library.Sequential(_norm_module(library, choice), choice.activation_module(), *dropout)

        return label, replace(_modules(build, choice), scales=(1, 1, 0.1))
    fused, plain = _norm_function(F.batch_norm_act, choice), _norm_function(stock_F.batch_norm, choice)

    def ours(input: Tensor, weight: Tensor, bias: Tensor, slope: Tensor | None = None) -> Tensor:
        return fused(input, weight, bias, activation=choice.activation, slope=slope, p=p)

    def stock(input: Tensor, weight: Tensor, bias: Tensor, *slope: Tensor) -> Tensor:
        output = activate(plain(input, weight, bias), *slope)
        return stock_F.dropout(output, p, choice.training) if p else output

    shapes = [choice.shape, choice.vector, choice.vector, *choice.slopes()]
    return label, Layer(ours, stock, shapes, 0, scales=(1, 1, 0.1))


def _layer_norm(choice: _Choice) -> tuple[str, Layer]:
    def stock(input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        total = stock_F.dropout(input, choice.p, choice.training) + residual
        return stock_F.layer_norm(total, choice.vector, weight, bias)

    ours = partial(F.dropout_add_layer_norm, p=choice.p, training=choice.training)
    return f"p={choice.p}", Layer(ours, stock, [choice.channels_last] * 2 + [choice.vector] * 2, 0)


LAYERS: dict[str, Callable[[_Choice], tuple[str, Layer]]] = {
    "dropout": _dropout,
    "channel_dropout": _channel_dropout,
    "drop_path": _drop_path,
    "prelu": _prelu,
    "maxout": _maxout,
    "highway": _highway,
    "bias_act_dropout": _bias_act_dropout,
    "batch_norm": _batch_norm,
    "batch_norm_act": _batch_norm_act,
    "dropout_add_layer_norm": _layer_norm,
}
_FUNCTIONS_ONLY = ("highway", "dropout_add_layer_norm")  # a highway module is mostly its matrix product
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
    choice = _Choice(
        _shape(rng, elements, rng.choice([3, 4] if op == "channel_dropout" else [2, 3, 4])),
        training=mode == "training",
        module=rng.random() < 0.5 and op not in _FUNCTIONS_ONLY,
        p=rng.choice([0.1, 0.25, 0.5]),
        activation=rng.choice(["prelu", "prelu", "relu", *ACTIVATIONS]),
        variant=rng.randrange(30),
    )
    (detail, timed), (_, checked) = LAYERS[op](choice), LAYERS[op](replace(choice, p=0.0))
    timed = replace(timed, layout=layout, backward=mode != "no_grad")
    checked = replace(checked, layout=layout, ill_conditioned=True)
    words = [dims(timed.shapes[0]), layout, "module" if choice.module else "function", detail]
    return Draw(op, " ".join(words).strip(), mode, math.prod(timed.shapes[0]), dtype, threads, timed, checked)
