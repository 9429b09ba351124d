"""The one place that picks among the back ends."""

from torchtricks.backends.selection import (
    TRACED,
    Kernels,
    backend,
    check_tensor,
    for_device,
    fuses_matmuls,
    mirrors_kernels,
    reference_forced,
    reselect,
    select,
    transformed,
    unserved,
)
from torchtricks.backends.status import Status, statuses

__all__ = [
    "TRACED",
    "Kernels",
    "Status",
    "backend",
    "check_tensor",
    "for_device",
    "fuses_matmuls",
    "mirrors_kernels",
    "reference_forced",
    "reselect",
    "select",
    "statuses",
    "transformed",
    "unserved",
]
