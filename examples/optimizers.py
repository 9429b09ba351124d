"""SGD, momentum, Adagrad, RMSprop and Adam, each at the best of four learning rates."""

import argparse
from functools import partial

import torch
from common.data import Data
from common.experiment import Experiment
from common.models import perceptron
from common.results import Measurement, Results, plot_band, plot_curves
from common.training import error, train
from matplotlib.axes import Axes

import torchtricks as tt

WIDTH, DEPTH = 64, 2
OPTIMIZERS = {
    "SGD": (tt.optim.SGD, (0.03, 0.1, 0.3, 1.0)),
    "momentum": (partial(tt.optim.SGD, momentum=0.9), (0.003, 0.01, 0.03, 0.1)),
    "Adagrad": (tt.optim.Adagrad, (0.003, 0.01, 0.03, 0.1)),
    "RMSprop": (tt.optim.RMSprop, (0.0003, 0.001, 0.003, 0.01)),
    "Adam": (tt.optim.Adam, (0.0003, 0.001, 0.003, 0.01)),
}


def measure(data: Data, args: argparse.Namespace) -> Measurement:
    results = {}
    for name, (make_optimizer, rates) in OPTIMIZERS.items():
        runs = []
        for rate in rates:
            torch.manual_seed(args.seed)
            model = tt.nn.init.initialize(perceptron(WIDTH, DEPTH)).to(args.device)
            optimizer = make_optimizer(model.parameters(), lr=rate)
            losses = list(train(model, optimizer, data.training, args, f"{name} at {rate}"))
            runs.append((error(model, data.validation), rate, losses, model))
        _, rate, losses, model = min(runs, key=lambda run: run[0])
        results[name] = {
            "rate chosen": str(rate),
            "training loss": losses,
            "last epoch's loss": losses[-1],
            "test error (%)": error(model, data.test),
            "by rate": [run[0] for run in runs],
        }
    return results


def draw(results: Results, left: Axes, right: Axes) -> None:
    plot_curves(left, results, "training loss", "epoch")
    for name, (_, rates) in OPTIMIZERS.items():
        plot_band(right, rates, results[name]["by rate"], name)
    best = min(row["by rate"].min() for row in results.values())
    # A rate that diverges runs off the top.
    right.set(
        xscale="log", xlabel="learning rate", ylabel="validation error (%)", ylim=(best - 0.5, best + 6)
    )


main = Experiment("optimizers", __doc__, measure, draw, epochs=4).main

if __name__ == "__main__":
    main()
