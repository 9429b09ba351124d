"""Each layer beside its stock twin, built for any shape, mode and interface."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as stock_F

import torchtricks as tt
from torchtricks.bench import fused_layers
from torchtricks.bench.layers import Layer
from torchtricks.bench.workload import Shape
from torchtricks.nn import functional as F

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
class Choice:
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


def _modules(build: Callable[[Any], nn.Module], choice: Choice) -> Layer:
    return Layer(build(tt.nn).train(choice.training), build(nn).train(choice.training), [choice.shape], 0)


def _dropout(choice: Choice, name: str = "Dropout") -> tuple[str, Layer]:
    if choice.module:
        return f"p={choice.p}", _modules(lambda library: getattr(library, name)(choice.p), choice)
    ours, stock = (
        partial(getattr(library, name.lower()), p=choice.p, training=choice.training)
        for library in (F, stock_F)
    )
    return f"p={choice.p}", Layer(ours, stock, [choice.shape], 0)


def _channel_dropout(choice: Choice) -> tuple[str, Layer]:
    return _dropout(choice, f"Dropout{len(choice.shape) - 2}d")


class _Calls(nn.Module):
    """A stock function behind a module, as users write one."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input)


def _drop_path(choice: Choice) -> tuple[str, Layer]:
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


def _prelu(choice: Choice) -> tuple[str, Layer]:
    slopes = choice.shape[1] if choice.variant % 3 else 1
    if choice.module:
        return f"{slopes} slopes", _modules(lambda library: library.PReLU(slopes), choice)
    return f"{slopes} slopes", Layer(F.prelu, stock_F.prelu, [choice.shape, (slopes,)], 0)


def _maxout(choice: Choice) -> tuple[str, Layer]:
    pieces, grouping = (2, 3, 4, 5, 16)[choice.variant % 5], fused_layers.GROUPINGS[choice.variant % 3 == 0]
    batch, channels, *sides = choice.shape
    units = max(channels // pieces, 1)
    layer = fused_layers.maxout(
        (max(batch * channels // (units * pieces), 1), units * pieces, *sides), pieces, grouping
    )
    if choice.module:
        layer = replace(layer, ours=tt.nn.Maxout(pieces, grouping=grouping), stock=_Calls(layer.stock))
    return f"{pieces} {grouping}", layer


def _highway(choice: Choice) -> tuple[str, Layer]:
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


def _bias_act_dropout(choice: Choice) -> tuple[str, Layer]:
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


def _norm_module(library: Any, choice: Choice) -> nn.Module:
    return getattr(library, "BatchNorm2d" if len(choice.shape) == 4 else "BatchNorm1d")(choice.shape[1])


def _norm_function(function: Callable[..., Tensor], choice: Choice) -> Callable[..., Tensor]:
    """``function``, with running statistics in the dtype and on the device of its weight."""
    running: dict[torch.dtype, tuple[Tensor, Tensor]] = {}

    def call(input: Tensor, weight: Tensor, bias: Tensor, **tail: Any) -> Tensor:
        if weight.dtype not in running:
            running[weight.dtype] = torch.zeros_like(weight), torch.ones_like(weight)
        return function(input, *running[weight.dtype], weight, bias, choice.training, **tail)

    return call


def _batch_norm(choice: Choice) -> tuple[str, Layer]:
    if choice.module:
        return "", _modules(partial(_norm_module, choice=choice), choice)
    ours, stock = (_norm_function(library.batch_norm, choice) for library in (F, stock_F))
    return "", Layer(ours, stock, [choice.shape, choice.vector, choice.vector], 0)


def _batch_norm_act(choice: Choice) -> tuple[str, Layer]:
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


def _layer_norm(choice: Choice) -> tuple[str, Layer]:
    def stock(input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        total = stock_F.dropout(input, choice.p, choice.training) + residual
        return stock_F.layer_norm(total, choice.vector, weight, bias)

    ours = partial(F.dropout_add_layer_norm, p=choice.p, training=choice.training)
    return f"p={choice.p}", Layer(ours, stock, [choice.channels_last] * 2 + [choice.vector] * 2, 0)


LAYERS: dict[str, Callable[[Choice], tuple[str, Layer]]] = {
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
FUNCTIONS_ONLY = ("highway", "dropout_add_layer_norm")  # a highway module is mostly its matrix product
