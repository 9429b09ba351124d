"""Fashion-MNIST as whole tensors, so that no loader hides the cost of a step."""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from torchvision.datasets import FashionMNIST
from torchvision.datasets.utils import extract_archive

PIXELS, CLASSES = 784, 10
PIXEL_MEAN, PIXEL_STD = 0.286, 0.353


class Split(NamedTuple):
    images: Tensor
    labels: Tensor

    def rows(self, start: int | None, stop: int | None) -> "Split":
        return Split(self.images[start:stop], self.labels[start:stop])


class Data(NamedTuple):
    training: Split
    validation: Split
    test: Split


def load(args: argparse.Namespace) -> list[Split]:
    """The training and test sets."""
    if args.archives is None:
        return _read(args.root, args.device, download=True)
    with tempfile.TemporaryDirectory() as root:
        raw = Path(root, "FashionMNIST", "raw")
        raw.mkdir(parents=True)
        for name, _ in FashionMNIST.resources:
            extract_archive(args.archives / name, raw)
        return _read(root, args.device, download=False)


def archives(text: str) -> Path:
    """An argparse type: a folder that holds the four .gz files."""
    if missing := [name for name, _ in FashionMNIST.resources if not Path(text, name).is_file()]:
        raise argparse.ArgumentTypeError(f"{text} lacks {', '.join(missing)}")
    return Path(text)


def _read(root: Path | str, device: str, *, download: bool) -> list[Split]:
    splits = []
    for is_training in (True, False):
        dataset = FashionMNIST(root, train=is_training, download=download)
        images = (dataset.data.flatten(1) / 255 - PIXEL_MEAN) / PIXEL_STD
        splits.append(Split(images.to(device), dataset.targets.to(device)))
    return splits
