"""An experiment's results over seeds, as a table and as curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from rich import box
from rich.table import Table

# By variant, then by quantity. A measurement holds numbers and curves; results hold a row of them per seed.
Measurement = dict[str, dict[str, Any]]
Results = dict[str, dict[str, np.ndarray]]


def gather(runs: list[Measurement]) -> Results:
    return {
        variant: {name: np.array([run[variant][name] for run in runs]) for name in quantities}
        for variant, quantities in runs[0].items()
    }


def tabulate(results: Results) -> Table:
    """The mean and standard deviation over seeds of each quantity that is one number; text is listed."""
    names = {name: None for row in results.values() for name, values in row.items() if values.ndim == 1}
    table = Table("", *names, box=box.MARKDOWN)
    for variant, row in results.items():
        table.add_row(variant, *(_summarise(row[name]) if name in row else "" for name in names))
    return table


def _summarise(values: np.ndarray) -> str:
    if values.dtype.kind == "U":
        return ", ".join(values)
    digits = 3 if values.mean() < 1 else 2
    spread = f" ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{spread}"


def plot_curves(axes: Axes, results: Results, quantity: str, xlabel: str) -> None:
    """For each variant that has the curve, its mean over seeds within a band from the least to the most."""
    for variant, row in results.items():
        if quantity in row:
            plot_band(axes, range(1, row[quantity].shape[1] + 1), row[quantity], variant)
    axes.set(xlabel=xlabel, ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(fontsize="small")


def plot_band(axes: Axes, x: Sequence[float], rows: np.ndarray, label: str) -> None:
    (line,) = axes.plot(x, rows.mean(0), ".-", label=label)
    axes.fill_between(x, rows.min(0), rows.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
