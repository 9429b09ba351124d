"""The training loop, and what is measured before and after it."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn

import torchtricks as tt
from common.data import Data, Split
from torchtricks.diagnosis import Layer


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: Split, args: argparse.Namespace, label: str
) -> Iterator[float]:
    """Train with a cosine schedule, and yield each epoch's mean loss. Stop iterating to stop early."""
    images, labels = data
    steps = args.epochs * math.ceil(len(images) / args.batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    # A generator of its own gives every model the same batches, whatever its dropout draws.
    shuffler = torch.Generator().manual_seed(args.seed)
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(f"{label}, seed {args.seed}", total=steps)
        for _ in range(args.epochs):
            model.train()
            total = images.new_zeros(())
            order = torch.randperm(len(images), generator=shuffler).to(images.device)
            for batch in order.split(args.batch_size):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images.index_select(0, batch)), labels[batch])
                loss.backward()
                optimizer.step()
                schedule.step()
                total.add_(loss.detach(), alpha=len(batch))
                bar.advance(task)
            yield float(total) / len(images)  # also waits for a GPU to finish


def train_and_score(
    model: nn.Module, rate: float, data: Data, args: argparse.Namespace, label: str
) -> dict[str, Any]:
    """Train by SGD with momentum: each epoch's loss, and the errors at the end."""
    optimizer = tt.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    return {
        "training loss": list(train(model, optimizer, data.training, args, label)),
        "training error (%)": error(model, data.training),
        "test error (%)": error(model, data.test),
    }


def probe(model: nn.Module, data: Split, kind: str) -> list[Layer]:
    """What one batch shows about the layers of one class."""
    report = tt.diagnose(model, data.rows(0, 512), nn.functional.cross_entropy)
    return [layer for layer in report.layers if layer.kind == kind]


@torch.no_grad()
def error(model: nn.Module, data: Split) -> float:
    """The percentage of wrong answers, in eval mode."""
    return error_of(model.eval()(data.images), data)


def error_of(scores: torch.Tensor, data: Split) -> float:
    return 100 * int((scores.argmax(1) != data.labels).sum()) / len(data.labels)
