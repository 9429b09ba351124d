"""Random against grid search over three hyper-parameters, with 27 trials each."""

import argparse
import itertools

import numpy as np
import torch
from common.data import Data
from common.experiment import Experiment
from common.models import perceptron, relu_layer
from common.results import Measurement, Results, plot_curves
from common.training import error, train
from matplotlib.axes import Axes

import torchtricks as tt

WIDTH, LEVELS = 64, 3
SPACE = {"lr": (1e-4, 1.0, "log"), "weight_decay": (1e-7, 1e-2, "log"), "dropout": (0.0, 0.5)}


def grid() -> list[dict[str, float]]:
    """Evenly spaced levels from end to end of each range."""
    axes = [(np.geomspace if log else np.linspace)(low, high, LEVELS) for low, high, *log in SPACE.values()]
    return [dict(zip(SPACE, map(float, point), strict=True)) for point in itertools.product(*axes)]


def measure(data: Data, args: argparse.Namespace) -> Measurement:
    trials = []

    def objective(params: dict[str, float]) -> float:
        torch.manual_seed(args.seed)
        model = perceptron(WIDTH, 1, lambda *sizes: [*relu_layer(*sizes), tt.nn.Dropout(params["dropout"])])
        tt.nn.init.initialize(model).to(args.device)
        groups = tt.optim.param_groups(model, weight_decay=params["weight_decay"])
        optimizer = tt.optim.SGD(groups, lr=params["lr"], momentum=0.9)
        list(train(model, optimizer, data.training, args, f"trial {len(trials) + 1}"))
        trials.append((error(model, data.validation), error(model, data.test), params["lr"]))
        return trials[-1][0]

    # Shuffled, so that the grid's curve does not depend on which of its axes comes first.
    points = list(np.random.default_rng(args.seed).permutation(grid()))
    for params in points:
        objective(params)
    tt.random_search(objective, SPACE, len(points), seed=args.seed, progress=False)

    results = {}
    for name, rows in (("grid", trials[: len(points)]), ("random", trials[len(points) :])):
        validation, test, rates = np.array(rows).T
        results[name] = {
            "validation error (%)": validation.min(),
            "test error (%)": test[validation.argmin()],
            "best validation error so far (%)": np.minimum.accumulate(validation).tolist(),
            "errors": validation.tolist(),
            "rates": rates.tolist(),
        }
    return results


def draw(results: Results, left: Axes, right: Axes) -> None:
    plot_curves(left, results, "best validation error so far (%)", "trials")
    best = min(row["errors"].min() for row in results.values())
    left.set_ylim(best - 0.5, best + 6)
    for name, row in results.items():
        right.scatter(row["rates"], row["errors"], s=12, alpha=0.6, label=name)
    right.set(xscale="log", xlabel="learning rate", ylabel="validation error (%)")
    right.legend(fontsize="small")


main = Experiment("search", __doc__, measure, draw, epochs=1).main

if __name__ == "__main__":
    main()
