"""L1, L2, early stopping, dropout and max-norm; and weight scaling against Monte Carlo averaging."""

import argparse
import math

import torch
from common.data import Data, Split
from common.experiment import Experiment
from common.models import perceptron, relu_layer
from common.results import Measurement, Results, plot_band, plot_curves
from common.training import error, error_of, train
from matplotlib.axes import Axes
from torch import nn

import torchtricks as tt

WIDTH, DEPTH, RATE, PATIENCE = 256, 2, 0.03, 5
MASKS = (1, 2, 5, 10, 20, 50)
# The dropout rate of the hidden units, and the regularisers of the weights.
VARIANTS = {
    "none": (0.0, {}),
    "L1": (0.0, {"l1": 2e-5}),
    "L2": (0.0, {"weight_decay": 1e-3}),
    "early stopping": (0.0, {}),
    "dropout": (0.3, {}),
    "dropout + max-norm": (0.3, {"max_weight_norm": 1.5}),
}


def build(p: float) -> nn.Module:
    model = perceptron(WIDTH, DEPTH, lambda *sizes: [*relu_layer(*sizes), tt.nn.Dropout(p)])
    return tt.nn.init.initialize(model)


@torch.no_grad()
def monte_carlo_errors(model: nn.Module, data: Split) -> list[float]:
    """The error of the mean prediction over each number of dropout masks."""
    model.train()
    sums = torch.stack([model(data.images).softmax(1) for _ in range(max(MASKS))]).cumsum(0)
    return [error_of(sums[count - 1], data) for count in MASKS]


def measure(data: Data, args: argparse.Namespace) -> Measurement:
    results: Measurement = {}
    for name, (p, regularisers) in VARIANTS.items():
        torch.manual_seed(args.seed)
        model = build(p).to(args.device)
        optimizer = tt.optim.SGD(tt.optim.param_groups(model, **regularisers), lr=RATE, momentum=0.9)
        stopper = tt.EarlyStopping(model, patience=PATIENCE) if name == "early stopping" else None
        curve = [math.nan] * args.epochs
        for epoch, _ in enumerate(train(model, optimizer, data.training, args, name)):
            curve[epoch] = error(model, data.validation)
            if stopper and stopper.step(curve[epoch]):
                break
        if stopper:
            stopper.restore()
        results[name] = row = {
            "training error (%)": error(model, data.training),
            "test error (%)": error(model, data.test),
            "test loss": nn.functional.cross_entropy(model(data.test.images), data.test.labels).item(),
        }
        if stopper:
            row["epoch kept"] = stopper.best_step
        else:  # early stopping's curve is the start of the unregularised one
            row["validation error (%)"] = curve
        if p:
            row["Monte Carlo"] = monte_carlo_errors(model, data.test)
            row[f"test error, {MASKS[-1]} masks (%)"] = row["Monte Carlo"][-1]
    return results


def draw(results: Results, left: Axes, right: Axes) -> None:
    plot_curves(left, results, "validation error (%)", "epoch")
    plot_band(right, MASKS, results["dropout"]["Monte Carlo"], "Monte Carlo averaging")
    right.axhline(results["dropout"]["test error (%)"].mean(), color="black", ls="--", label="weight scaling")
    right.set(xscale="log", xlabel="dropout masks averaged", ylabel="test error (%)")
    right.set_xticks(MASKS, map(str, MASKS))
    right.legend(fontsize="small")


main = Experiment("regularisation", __doc__, measure, draw, epochs=20).main

if __name__ == "__main__":
    main()
