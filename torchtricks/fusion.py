"""Converting a model in place. Only classes change, so parameters, buffers, hooks and sharing stay."""

from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import torch

from torchtricks import nn

Model = TypeVar("Model", bound=torch.nn.Module)

_NAMES = (
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "PReLU",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Sequential",
)
_OURS: dict[type, type] = {getattr(torch.nn, name): getattr(nn, name) for name in _NAMES}
_STOCK = {ours: stock for stock, ours in _OURS.items()}


def fuse(model: Model) -> Model:
    """Give stock dropout, PReLU, batch norm and Sequential modules our classes, by exact type."""
    for module in _modules("fuse", model):
        kind: Any = type(module)
        if kind in _OURS:
            module.__class__ = _OURS[kind]
        elif issubclass(kind, torch.nn.Sequential) and kind.forward is torch.nn.Sequential.forward:
            with suppress(TypeError):  # a class that refuses subclasses keeps stock's forward
                module.__class__ = _fused_subclass(kind)
    return model


def unfuse(model: Model) -> Model:
    """Give our modules the stock classes. Those that stock PyTorch cannot express stay as they are."""
    for module in _modules("unfuse", model):
        kind = type(module)
        if (kind is nn.Dropout and module.shared_dims) or (kind is nn.PReLU and module.dim != 1):
            continue
        if kind in _STOCK:
            module.__class__ = _STOCK[kind]
        elif "_unfused" in vars(kind):
            module.__class__ = kind._unfused
    return model


def _modules(function: str, model: torch.nn.Module) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: expected a torch.nn.Module, but got {type(model).__name__}")
    return list(model.modules())


@cache
def _fused_subclass(original: type) -> type:
    """A subclass of Sequential that keeps its name and its own methods, and gains our `forward`."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()  # pickle cannot find this class by name

    members = {"_unfused": original, "__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (original, nn.Sequential), members)


def _blank(original: type) -> Any:
    """Pickled models name this function."""
    return object.__new__(_fused_subclass(original))
