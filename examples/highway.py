"""Plain against highway networks, from 10 to 100 layers deep."""

import argparse

import numpy as np
import torch
from common.data import CLASSES, PIXELS, Data
from common.experiment import Experiment
from common.models import perceptron, relu_layer
from common.results import Measurement, Results, plot_band
from common.training import error, train
from matplotlib.axes import Axes
from torch import nn

import torchtricks as tt

DEPTHS, RATE = (10, 20, 50, 100), 0.01
# A layer of either kind then has about 5,100 parameters.
PLAIN_WIDTH, HIGHWAY_WIDTH = 71, 50


def plain(depth: int) -> nn.Module:
    return perceptron(PLAIN_WIDTH, depth)


def highway(depth: int) -> nn.Module:
    # The deeper the stack, the more each layer must carry for the input to reach the end.
    stack = tt.nn.Highway(HIGHWAY_WIDTH, depth - 1, gate_bias=-float(np.log(depth)))
    return nn.Sequential(*relu_layer(PIXELS, HIGHWAY_WIDTH), stack, nn.Linear(HIGHWAY_WIDTH, CLASSES))


def measure(data: Data, args: argparse.Namespace) -> Measurement:
    results = {}
    for build in (plain, highway):
        for depth in DEPTHS:
            name = f"{build.__name__} {depth}"
            torch.manual_seed(args.seed)
            model = tt.nn.init.initialize(build(depth)).to(args.device)
            # Clipping keeps one bad step from deciding the result for a deep plain network.
            optimizer = tt.optim.SGD(model.parameters(), lr=RATE, momentum=0.9, max_grad_norm=2.0)
            *_, loss = train(model, optimizer, data.training, args, name)
            results[name] = {"last epoch's loss": loss, "test error (%)": error(model, data.test)}
    return results


def draw(results: Results, left: Axes, right: Axes) -> None:
    for axes, quantity in ((left, "last epoch's loss"), (right, "test error (%)")):
        for kind in ("plain", "highway"):
            rows = np.column_stack([results[f"{kind} {depth}"][quantity] for depth in DEPTHS])
            plot_band(axes, DEPTHS, rows, kind)
        axes.set(xlabel="hidden layers", xticks=DEPTHS, ylabel=quantity, ylim=0)
        axes.legend(fontsize="small")


main = Experiment("highway", __doc__, measure, draw, epochs=4).main

if __name__ == "__main__":
    main()
