"""The table of an optimizer step's tensors, laid out as for the native kernels (csrc/kernels.h)."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from torchtricks.backends.native import Plan, torch_device
from torchtricks.backends.triton.launch import widened

# A table is 8-byte cells: the group's `Hyper`s, and then one `Slot` after another.
LR, WEIGHT_DECAY, DECOUPLED, MAXIMIZE, L1, MAX_WEIGHT_NORM, MAX_GRAD_NORM, EMA_DECAY, OWN = map(
    tl.constexpr, range(9)
)
HYPERS = tl.constexpr(14)
PARAM, GRAD, STATE0, STATE1, STATE2, EMA, REMAINDER, SCALES = map(tl.constexpr, range(8))
COUNTER, WIDE_COUNTER, STEPS_TAKEN, OUTER, CHANNELS, INNER = map(tl.constexpr, range(10, 16))
CONSTRAINED, TASK_CHANNELS, FIRST_TASK, SLOT_CELLS = map(tl.constexpr, range(16, 20))
AS_PARAMETER, FLOAT32, BFLOAT16, INT8 = map(tl.constexpr, range(4))  # `StateFormat`

_DTYPES = (tl.float32, tl.float16, tl.bfloat16, tl.float64)
_BLOCK = 1024

# A CUDA graph copies these to the device again at each replay.
_captured_tables: list[Tensor] = []


@triton.jit
def find_task(table: tensor, count: tensor) -> tuple[tensor, tensor, tensor]:
    """This program's slot, and the range of channels that it owns there."""
    task = tl.program_id(0)
    low, high = task * 0, task * 0 + count
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(table + HYPERS + middle * SLOT_CELLS + FIRST_TASK) <= task
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    slot = table + HYPERS + low * SLOT_CELLS
    first = (task - tl.load(slot + FIRST_TASK)) * tl.load(slot + TASK_CHANNELS)
    return slot, first, tl.minimum(first + tl.load(slot + TASK_CHANNELS), tl.load(slot + CHANNELS))


@triton.jit
def whole_blocks_end(addresses: tensor, start: tensor, end: tensor, BLOCK: tl.constexpr) -> tensor:
    """Where the aligned whole blocks of [start, end) end."""
    return tl.where((addresses & 15 == 0) & (start & 7 == 0), start + ((end - start) & -BLOCK), start)


@triton.jit
def pointer(
    slot: tensor, CELL: tl.constexpr, start: tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tensor:
    address = (tl.load(slot + CELL) + start * (DTYPE.primitive_bitwidth // 8)).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def read(at: tensor, valid: tensor, BLOCK: tl.constexpr) -> tensor:
    """`valid` is None for a whole block, which then loads 16 bytes at a time."""
    if valid is None:
        x = tl.load(at + tl.arange(0, BLOCK))
    else:
        x = tl.load(at + tl.arange(0, BLOCK), valid, 0.0)
    return widened(x)


@triton.jit
def read_integers(
    slot: tensor, CELL: tl.constexpr, i: tensor, valid: tensor, DTYPE: tl.constexpr, BLOCK: tl.constexpr
) -> tensor:
    at = pointer(slot, CELL, i, DTYPE, valid is None) + tl.arange(0, BLOCK)
    if valid is None:
        x = tl.load(at)
    else:
        x = tl.load(at, valid, 0)
    return x.to(tl.int32)


@triton.jit
def write(slot: tensor, CELL: tl.constexpr, i: tensor, valid: tensor, x: tensor, DTYPE: tl.constexpr) -> None:
    tl.store(pointer(slot, CELL, i, DTYPE, valid is None) + tl.arange(0, x.shape[0]), x.to(DTYPE), valid)


@triton.jit
def scales_of(slot: tensor, K: tl.constexpr, i: tensor, BLOCK: tl.constexpr) -> tuple[tensor, tensor]:
    """The addresses of a block's scales, and which exist."""
    index = (i >> 5) + tl.arange(0, BLOCK // 32)
    scales = tl.load(slot + SCALES + K).to(tl.pointer_type(tl.uint8))
    return scales + index, index * 32 < tl.load(slot + CHANNELS)


@triton.jit
def steps_taken(slot: tensor) -> tensor:
    counter = tl.load(slot + COUNTER)
    if counter == 0:
        steps = tl.load(slot + STEPS_TAKEN).to(tl.float64, bitcast=True)
    elif tl.load(slot + WIDE_COUNTER) != 0:
        steps = tl.load(counter.to(tl.pointer_type(tl.float64)))
    else:
        steps = tl.load(counter.to(tl.pointer_type(tl.float32))).to(tl.float64)
    return steps


def _upload(hypers: tuple[Any, ...], slots: bytes, device: torch.device) -> Tensor:
    # The host never waits for a value that is on a GPU, this one or another.
    resident = {k: x for k, x in enumerate(hypers) if isinstance(x, Tensor) and x.device.type == device.type}
    numbers = [
        float(hypers[k]) if k < len(hypers) and k not in resident else 0.0 for k in range(HYPERS.value)
    ]
    table = torch.frombuffer(bytearray(struct.pack(f"{len(numbers)}d", *numbers) + slots), dtype=torch.int64)
    if device.type == "cuda":
        table = table.pin_memory()
        if torch.cuda.is_current_stream_capturing():
            _captured_tables.append(table)
    table = table.to(device, non_blocking=True)
    for k, value in resident.items():
        table.view(torch.float64)[k].copy_(value.reshape(()))
    return table


class Batch(NamedTuple):
    table: Tensor
    slots: int
    tasks: int
    constants: dict[str, Any]
    storage: dict[str, Any]
    has_counters: bool


def batches(plan: Plan, device: int, for_update: bool) -> Iterator[Batch]:
    for dtype, state_format, master, hypers, keys, slots, tasks in plan.export_batches(device, for_update):
        table = _upload(hypers if for_update else (), slots, torch_device(device))
        counters = memoryview(slots).cast("q")[COUNTER.value :: SLOT_CELLS.value]
        storage = {
            "HAS": sum(1 << k for k, key in enumerate(keys[:4]) if key),
            "FORMAT": state_format,
            "MASTER": master,
        }
        yield Batch(
            table, len(counters), tasks, {"DTYPE": _DTYPES[dtype], "BLOCK": _BLOCK}, storage, any(counters)
        )
