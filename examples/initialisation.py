"""Xavier against He initialisation in a ReLU network of 30 layers, with and without batch norm."""

import argparse

import torch
from common.data import Data
from common.experiment import Experiment
from common.models import perceptron, relu_layer
from common.results import Measurement, Results, plot_curves
from common.training import probe, train_and_score
from matplotlib.axes import Axes
from torch import nn

import torchtricks as tt

WIDTH, DEPTH, RATE = 64, 30, 0.003


def normalised_layer(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), tt.nn.BatchNorm1d(outputs), nn.ReLU()]


VARIANTS = {
    "Xavier": ("xavier", relu_layer),
    "He": ("he", relu_layer),
    "Xavier + batch norm": ("xavier", normalised_layer),
    "He + batch norm": ("he", normalised_layer),
}


def measure(data: Data, args: argparse.Namespace) -> Measurement:
    results = {}
    for name, (scheme, layer) in VARIANTS.items():
        torch.manual_seed(args.seed)
        model = tt.nn.init.initialize(perceptron(WIDTH, DEPTH - 1, layer), scheme).to(args.device)
        start = [row.scale for row in probe(model, data.training, "ReLU")]
        scores = train_and_score(model, RATE, data, args, name)
        results[name] = {"activation scale at the start": start, **scores}
    return results


def draw(results: Results, left: Axes, right: Axes) -> None:
    plot_curves(left, results, "training loss", "epoch")
    plot_curves(right, results, "activation scale at the start", "layer")
    right.set_yscale("log")


main = Experiment("initialisation", __doc__, measure, draw, epochs=5).main

if __name__ == "__main__":
    main()
