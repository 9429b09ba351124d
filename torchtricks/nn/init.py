"""He and Xavier initialisation of a whole model."""

import math
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from torchtricks.nn.highway import HighwayStack
from torchtricks.nn.maxout import Maxout, MaxoutLinear

__all__ = ["initialize"]

Model = TypeVar("Model", bound=nn.Module)

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_RECTIFIERS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.RReLU, nn.PReLU, Maxout)


@torch.no_grad()
def initialize(
    model: Model,
    scheme: Literal["he", "xavier"] = "he",
    *,
    distribution: Literal["normal", "uniform"] = "normal",
    mode: Literal["fan_in", "fan_out", "fan_avg"] | None = None,
    slope: float = 0.0,
    generator: torch.Generator | None = None,
) -> Model:
    """Redraw the weights of every linear and convolutional layer, zero their biases, and return the model.

    `mode` defaults to "fan_in" for "he" and "fan_avg" for "xavier". "he" takes its slope from the rectifier
    next to each layer, or from `slope` where it finds none. Highway gate biases go back to `gate_bias`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"initialize: model must be a Module, but got {type(model).__name__}")
    if mode is None:
        mode = "fan_in" if scheme == "he" else "fan_avg"
    for name, value, choices in (
        ("scheme", scheme, ["he", "xavier"]),
        ("distribution", distribution, ["normal", "uniform"]),
        ("mode", mode, ["fan_in", "fan_out", "fan_avg"]),
    ):
        if value not in choices:
            raise ValueError(f"initialize: {name} must be one of {choices}, but got {value!r}")
    if not math.isfinite(slope):
        raise ValueError(f"initialize: slope must be finite, but got {slope}")
    for name, layer in model.named_modules():
        if isinstance(layer, _LAYERS):
            _check_weight(name or type(layer).__name__, layer)

    for layer, neighbour in _layers(model):
        fan_in, fan_out = _fans(layer)
        if isinstance(neighbour, HighwayStack):  # the candidate and the gates are separate matrices
            fan_out /= len(layer.weight) / neighbour.features
        if scheme == "he":
            forward, backward = _shares_passed(neighbour, slope)
            fan_in, fan_out = fan_in * forward, fan_out * backward
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]
        std = fan**-0.5 if fan else 0.0
        if distribution == "normal":
            nn.init.normal_(layer.weight, std=std, generator=generator)
        else:
            nn.init.uniform_(layer.weight, -math.sqrt(3) * std, math.sqrt(3) * std, generator=generator)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    for module in model.modules():
        if isinstance(module, HighwayStack):
            module.reset_gates()
    return model


def _check_weight(name: str, layer: nn.Module) -> None:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is None:
        raise ValueError(f"initialize: the weight of {name!r} is computed; initialise before parametrising")
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"initialize: {name!r} is lazy; run one batch through the model first")


def _layers(model: nn.Module) -> Iterator[tuple[Any, nn.Module | None]]:
    """Each layer, with the module that holds its nonlinearity, going by the order of registration."""
    # Duplicates stay, since one activation often serves many layers.
    modules = [module for _, module in model.named_modules(remove_duplicate=False)]
    chain = [module for module in modules if isinstance(module, _LAYERS + _RECTIFIERS)]
    parents = {child: parent for parent in modules for child in parent.children()}
    owners = {
        layer: owner
        for owner in modules
        if isinstance(owner, HighwayStack | MaxoutLinear)
        for layer in owner.modules()
    }
    for index, layer in enumerate(chain):
        if not isinstance(layer, _LAYERS):
            continue
        nearby = chain[index + 1 : index + 2] + chain[:index][-1:]
        parent = parents.get(layer)
        # Outside a Sequential, order says little: `self.activation` may be defined anywhere.
        while parent is not None and not isinstance(parent, nn.Sequential):
            nearby += parent.children()
            parent = parents.get(parent)
        rectifier = next((module for module in nearby if isinstance(module, _RECTIFIERS)), None)
        yield layer, owners.get(layer, rectifier)


def _fans(layer: Any) -> tuple[float, float]:
    """How many weights feed one output, and how many one input feeds, on average."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    taps, stride = math.prod(layer.kernel_size) / layer.groups, math.prod(layer.stride)
    if layer.transposed:
        return layer.in_channels * taps / stride, layer.out_channels * taps
    return layer.in_channels * taps, layer.out_channels * taps / stride


def _shares_passed(module: nn.Module | None, slope: float) -> tuple[float, float]:
    """The share of a Gaussian signal's mean square that a nonlinearity passes on, forward and backward."""
    if isinstance(module, Maxout | MaxoutLinear):
        return _mean_square_of_maximum(module.pieces), 1 / module.pieces
    if isinstance(module, HighwayStack):
        slope = {None: 1.0, "leaky_relu": 0.01}.get(module.activation, 0.0)
    elif isinstance(module, nn.PReLU):
        slope = module.init if module.weight.is_meta else float(module.weight.float().square().mean().sqrt())
    elif isinstance(module, nn.LeakyReLU):
        slope = module.negative_slope
    elif isinstance(module, nn.RReLU):
        slope = (module.lower + module.upper) / 2
    elif module is not None:
        slope = 0.0
    share = (1 + slope**2) / 2
    return share, share


def _mean_square_of_maximum(pieces: int) -> float:
    """E[max(z₁ … zₖ)²] for independent standard normals, by quadrature."""
    z = torch.linspace(-8, 8, 401, dtype=torch.float64, device="cpu")
    density = pieces * torch.special.ndtr(z) ** (pieces - 1) * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return float(torch.trapezoid(z * z * density, z))
