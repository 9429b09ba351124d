"""The result of `diagnose`: its flags, its advice, its table and its plot."""

import io
import math
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Group

Verdict = Literal["underfitting", "overfitting", "on target"]

# How far the gradient may shrink or grow on its way back from the last layer.
_GRADIENT_RANGE = 1e3
_ADVICE: dict[Verdict | None, tuple[str, tuple[str, ...]]] = {
    None: ("", ()),
    "on target": ("Both errors meet the target.", ()),
    "underfitting": (
        "The training error misses the target, which regularisation will not mend. Change:",
        ("activation", "initialisation", "optimizer"),
    ),
    "overfitting": (
        "The training error meets the target, but the validation error does not. Add:",
        ("dropout", "regularisation", "early stopping"),
    ),
}


def judge(train: float | None, validation: float | None, target: float | None) -> Verdict | None:
    if train is None and validation is None and target is None:
        return None
    if train is None or validation is None or target is None or not math.isfinite(target):
        raise ValueError(
            "diagnose: train_error, validation_error and a finite target_error go together, "
            f"but got {train}, {validation} and {target}"
        )
    if not train <= target:  # NaN misses
        return "underfitting"
    return "on target" if validation <= target else "overfitting"


@dataclass
class Layer:
    """One call of one module."""

    name: str
    """The module's path in the model."""
    kind: str
    """The name of its class."""
    scale: float
    """The root mean square of the output."""
    dead: float
    """The share of units that are zero on the whole batch."""
    gradient_norm: float | None = None
    """Of the module's own parameters."""
    output_gradient_norm: float | None = None
    """Of the gradient with respect to the output."""


@dataclass(repr=False)
class Diagnosis:
    """Print it for a table, or call `plot`."""

    loss: float
    layers: list[Layer]
    verdict: Verdict | None
    """None unless `diagnose` was given the three errors."""

    @property
    def remedies(self) -> tuple[str, ...]:
        """What to change or add, given the verdict."""
        return _ADVICE[self.verdict][1]

    @property
    def vanishing(self) -> list[str]:
        """The names of the layers that the gradient barely reaches."""
        return [layer.name for layer, flag in self._flags() if flag == "vanishing"]

    @property
    def exploding(self) -> list[str]:
        """The names of the layers where the gradient is huge or not finite."""
        return [layer.name for layer, flag in self._flags() if flag == "exploding"]

    def _flags(self) -> list[tuple[Layer, str]]:
        # Parameter gradients cannot tell: a badly scaled stack makes them all small, or all large, alike.
        norms = (layer.output_gradient_norm for layer in reversed(self.layers))
        last = next((norm for norm in norms if norm is not None), 0.0)

        def flag(layer: Layer) -> str:
            norm = layer.output_gradient_norm
            if norm is None:
                return ""
            if not math.isfinite(norm + (layer.gradient_norm or 0)) or norm > last * _GRADIENT_RANGE > 0:
                return "exploding"
            return "vanishing" if norm <= last / _GRADIENT_RANGE else ""

        return [(layer, flag(layer)) for layer in self.layers]

    def __rich__(self) -> "Group":
        from rich.console import Group
        from rich.table import Column, Table
        from rich.text import Text

        figures = [Column(name, justify="right") for name in ("scale", "dead", "gradient", "at output")]
        table = Table("layer", "type", *figures, "flag", box=None, pad_edge=False)
        for layer, flag in self._flags():
            norms = (layer.gradient_norm, layer.output_gradient_norm)
            cells = ["" if norm is None else f"{norm:.1e}" for norm in norms]
            table.add_row(
                Text(layer.name), layer.kind, f"{layer.scale:.1e}", f"{layer.dead:.0%}", *cells, flag
            )
        lines = [f"Loss: {self.loss:.4g}"]
        if self.verdict is not None:
            lines.append(_ADVICE[self.verdict][0])
            lines += [f"- {remedy}" for remedy in self.remedies]
        return Group(table, *lines)

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """The table as three charts, saved to `path` if there is one."""
        try:
            from torchtricks.diagnosis.plot import draw
        except ModuleNotFoundError as error:
            raise ImportError("Diagnosis.plot needs matplotlib: pip install 'torchtricks[plot]'") from error
        figure = draw(self._flags())
        if path is not None:
            figure.savefig(path)
        return figure
