"""AdamW on bfloat16 weights, plain and with master weights and 8-bit state, beside float32.

Weights, gradients and state are stored as each variant says. The passes themselves compute in float32, which
isolates the optimizer, and which any CPU does quickly.
"""

import argparse
import inspect
from collections.abc import Callable

import torch
from common.data import Data, Split
from common.experiment import Experiment
from common.models import perceptron
from common.results import Measurement, Results, plot_curves
from common.training import error, train
from matplotlib.axes import Axes
from torch import Tensor, nn

import torchtricks as tt

VARIANTS: dict[str, tuple[torch.dtype, Callable[..., torch.optim.Optimizer], dict]] = {
    "float32": (torch.float32, torch.optim.AdamW, {"fused": True}),
    "master, int8": (torch.bfloat16, tt.optim.AdamW, {"master_weights": True, "state_dtype": torch.int8}),
    "plain bfloat16": (torch.bfloat16, torch.optim.AdamW, {"fused": True}),
}
BYTES, CONTEXT, WIDTH = 128, 64, 64


class Widened(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input: Tensor) -> Tensor:
        weights = {name: param.float() for name, param in self.model.named_parameters()}
        return torch.func.functional_call(self.model, weights, input)


class LanguageModel(nn.Module):
    """Two transformer layers that predict the next character."""

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(BYTES, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        x = self.characters(text.long()) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x).mT


def python_source(windows: int, device: str) -> Split:
    """Text that every installation has."""
    text = "".join(map(inspect.getsource, (argparse, inspect))).encode("ascii", "ignore")
    rows = torch.tensor(list(text), device=device).unfold(0, CONTEXT + 1, CONTEXT)[:windows]
    return Split(rows[:, :-1].float(), rows[:, 1:])


def measure(data: Data, args: argparse.Namespace) -> Measurement:
    text = python_source(len(data.training.labels) // 20, args.device)
    text_args = argparse.Namespace(**vars(args) | {"batch_size": 16})
    results = {}
    for name, (dtype, make_optimizer, options) in VARIANTS.items():
        torch.manual_seed(args.seed)
        models = [Widened(model).to(args.device, dtype) for model in (perceptron(128, 2), LanguageModel())]
        images, language = (
            list(train(model, make_optimizer(model.parameters(), lr=1e-3, **options), split, own_args, name))
            for model, split, own_args in zip(models, (data.training, text), (args, text_args), strict=True)
        )
        results[name] = {
            "image loss": images,
            "language loss": language,
            "final image loss": images[-1],
            "test error (%)": error(models[0], data.test),
            "final language loss": language[-1],
        }
    return results


def draw(results: Results, left: Axes, right: Axes) -> None:
    plot_curves(left, results, "image loss", "epoch")
    plot_curves(right, results, "language loss", "epoch")


main = Experiment("low_precision", __doc__, measure, draw, epochs=5).main

if __name__ == "__main__":
    main()
