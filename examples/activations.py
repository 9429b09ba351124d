"""Sigmoid, ReLU, leaky ReLU, PReLU and maxout in a deep perceptron, with each layer's gradient norm."""

import argparse

import torch
from common.data import Data
from common.experiment import Experiment
from common.models import perceptron
from common.results import Measurement, Results, plot_curves
from common.training import probe, train_and_score
from matplotlib.axes import Axes
from torch import nn

import torchtricks as tt

WIDTH, DEPTH, RATE = 64, 8, 0.01
LAYERS = {
    "sigmoid": lambda inputs, outputs: [nn.Linear(inputs, outputs), nn.Sigmoid()],
    "ReLU": lambda inputs, outputs: [nn.Linear(inputs, outputs), nn.ReLU()],
    "leaky ReLU": lambda inputs, outputs: [nn.Linear(inputs, outputs), nn.LeakyReLU(0.01)],
    "PReLU": lambda inputs, outputs: [nn.Linear(inputs, outputs), tt.nn.PReLU(outputs)],
    "maxout": lambda inputs, outputs: [tt.nn.MaxoutLinear(inputs, outputs, pieces=2)],
}


def measure(data: Data, args: argparse.Namespace) -> Measurement:
    results = {}
    for name, layer in LAYERS.items():
        torch.manual_seed(args.seed)
        model = perceptron(WIDTH, DEPTH, layer)
        tt.nn.init.initialize(model, "xavier" if name == "sigmoid" else "he").to(args.device)
        start = [row.gradient_norm for row in probe(model, data.training, "Linear")]
        scores = train_and_score(model, RATE, data, args, name)
        results[name] = {"gradient norm at the start": start, **scores}
    return results


def draw(results: Results, left: Axes, right: Axes) -> None:
    plot_curves(left, results, "training loss", "epoch")
    plot_curves(right, results, "gradient norm at the start", "layer")
    left.set_yscale("log")
    right.set_yscale("log")


main = Experiment("activations", __doc__, measure, draw, epochs=6).main

if __name__ == "__main__":
    main()
