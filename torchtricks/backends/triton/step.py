"""The multi-tensor optimizer step."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from torchtricks.backends.native import Plan
from torchtricks.backends.triton import packing, rules
from torchtricks.backends.triton.launch import launch, root, widened
from torchtricks.backends.triton.slots import (
    AS_PARAMETER,
    CHANNELS,
    CONSTRAINED,
    COUNTER,
    DECOUPLED,
    EMA,
    EMA_DECAY,
    GRAD,
    HYPERS,
    INNER,
    INT8,
    L1,
    LR,
    MAX_GRAD_NORM,
    MAX_WEIGHT_NORM,
    MAXIMIZE,
    OUTER,
    OWN,
    PARAM,
    REMAINDER,
    SCALES,
    SLOT_CELLS,
    WEIGHT_DECAY,
    WIDE_COUNTER,
    batches,
    find_task,
    pointer,
    read,
    read_integers,
    steps_taken,
    whole_blocks_end,
    write,
)
from torchtricks.backends.triton.state import read_state, write_state

# Off the aligned path each element needs its own address and mask in every tensor, so a whole block spills.
RAGGED_BLOCK = tl.constexpr(256)


@triton.jit
def is_skipped(grad_norm: tensor) -> tensor:
    skipped = tl.full((), 0, tl.int1)
    if grad_norm is not None:
        skipped = (tl.load(grad_norm) < float("inf")) == 0
    return skipped


@triton.jit
def average(
    slot: tensor, i: tensor, valid: tensor, weight: tensor, rate: tensor, BLOCK: tl.constexpr
) -> None:
    ema = pointer(slot, EMA, i, weight.dtype, valid is None)
    tl.store(ema + tl.arange(0, BLOCK), rules.lerp(read(ema, valid, BLOCK), weight, rate), valid)


@triton.jit
def update_block(
    slot: tensor, i: tensor, valid: tensor, common: tl.tuple, own: tl.tuple, DTYPE: tl.constexpr,
    RULE: tl.constexpr, HAS: tl.constexpr, FORMAT: tl.constexpr, MASTER: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    grad_scale, l2, shrink, l1, ema_rate, number = common
    remainder: tl.constexpr = tl.int8 if FORMAT == INT8 else tl.int16
    if MASTER:
        low = read_integers(slot, REMAINDER, i, valid, remainder, BLOCK) << (8 if FORMAT == INT8 else 0)
        weight = packing.join(read_integers(slot, PARAM, i, valid, tl.int16, BLOCK), low, DTYPE)
    else:
        weight = read(pointer(slot, PARAM, i, DTYPE, valid is None), valid, BLOCK)
    grad = read(pointer(slot, GRAD, i, DTYPE, valid is None), valid, BLOCK) * grad_scale
    s0 = read_state(slot, 0, i, valid, DTYPE, RULE, FORMAT, BLOCK) if HAS & 1 else grad
    s1 = read_state(slot, 1, i, valid, DTYPE, RULE, FORMAT, BLOCK) if HAS & 2 else grad
    s2 = read_state(slot, 2, i, valid, DTYPE, RULE, FORMAT, BLOCK) if HAS & 4 else grad
    grad = tl.where(l2 != 0, grad + weight * l2, grad)
    grad += tl.where(weight > 0, l1, tl.where(weight < 0, -l1, 0.0))
    weight, s0, s1, s2 = rules.update(weight * shrink, grad, s0, s1, s2, own, RULE, HAS)

    hashes = packing.hashes(i + tl.arange(0, BLOCK), number)
    if FORMAT == INT8:
        tl.debug_barrier()  # several threads read each scale before one writes it
    if HAS & 1:
        write_state(slot, 0, i, valid, s0, hashes, DTYPE, RULE, FORMAT)
    if HAS & 2:
        write_state(slot, 1, i, valid, s1, hashes, DTYPE, RULE, FORMAT)
    if HAS & 4:
        write_state(slot, 2, i, valid, s2, hashes, DTYPE, RULE, FORMAT)
    if MASTER:
        high, low = packing.split(weight, packing.noise(hashes, 3, 8) if FORMAT == INT8 else 0, DTYPE)
        write(slot, PARAM, i, valid, high, tl.int16)
        write(slot, REMAINDER, i, valid, low >> (8 if FORMAT == INT8 else 0), remainder)
    else:
        write(slot, PARAM, i, valid, weight, DTYPE)
        weight = widened(weight.to(DTYPE))
    if HAS & 8:  # noqa: SIM102 (the outer test is resolved at compile time)
        if tl.load(slot + CONSTRAINED) == 0:
            average(slot, i, valid, weight, ema_rate, BLOCK)


@triton.jit
def constrain(
    slot: tensor,
    channel: tensor,
    limit: tensor,
    ema_rate: tensor,
    DTYPE: tl.constexpr,
    HAS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Max-norm, and then the average, on one weight vector."""
    inner, channels = tl.load(slot + INNER), tl.load(slot + CHANNELS)
    lanes = tl.arange(0, BLOCK)
    squares = tl.zeros((BLOCK,), limit.dtype)
    for o in range(tl.load(slot + OUTER)):
        for k in range(0, inner, BLOCK):
            weight = read(
                pointer(slot, PARAM, (o * channels + channel) * inner + k, DTYPE, False),
                k + lanes < inner,
                BLOCK,
            )
            squares += weight * weight
    norm = root(tl.sum(squares))
    scale = tl.where(norm > limit, limit / (norm + 1e-7), 1.0)
    if (norm > limit) | (HAS & 8 != 0):
        for o in range(tl.load(slot + OUTER)):
            for k in range(0, inner, BLOCK):
                i = (o * channels + channel) * inner + k
                param = pointer(slot, PARAM, i, DTYPE, False)
                scaled = (read(param, k + lanes < inner, BLOCK) * scale).to(DTYPE)
                tl.store(param + lanes, scaled, k + lanes < inner)
                if HAS & 8:
                    average(slot, i, k + lanes < inner, widened(scaled), ema_rate, BLOCK)


@triton.jit(do_not_specialize=["count"])
def update_kernel(
    table: tensor, count: tensor, grad_norm: tensor, DTYPE: tl.constexpr, RULE: tl.constexpr,
    HAS: tl.constexpr, FORMAT: tl.constexpr, MASTER: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if is_skipped(grad_norm):
        return
    slot, first, last = find_task(table, count)
    compute: tl.constexpr = tl.float64 if DTYPE == tl.float64 else tl.float32  # noqa: SIM300
    hypers = table.to(tl.pointer_type(tl.float64))
    lr, decay, decoupled = tl.load(hypers + LR), tl.load(hypers + WEIGHT_DECAY), tl.load(hypers + DECOUPLED)
    grad_scale = 1 - 2 * tl.load(hypers + MAXIMIZE)
    if grad_norm is not None:
        grad_scale *= tl.minimum(
            tl.load(hypers + MAX_GRAD_NORM) / (tl.load(grad_norm) + tl.full((), 1e-6, tl.float64)), 1.0
        )
    ema_rate = (1 - tl.load(hypers + EMA_DECAY)).to(compute)
    l2, shrink = (decay * (1 - decoupled)).to(compute), (1 - lr * decay * decoupled).to(compute)
    step = steps_taken(slot) + 1
    number = (step if FORMAT != AS_PARAMETER else lr * 0).to(tl.int64)  # without a count the step is infinite
    common = grad_scale.to(compute), l2, shrink, tl.load(hypers + L1).to(compute), ema_rate, number
    own = [value.to(compute) for value in rules.prepare(lr, hypers + OWN, step, RULE)]

    addresses = tl.load(slot + PARAM)
    for cell in tl.static_range(GRAD, SCALES):
        addresses |= tl.load(slot + cell)
    inner, channels = tl.load(slot + INNER), tl.load(slot + CHANNELS)
    for o in range(tl.load(slot + OUTER)):
        start, end = (o * channels + first) * inner, (o * channels + last) * inner
        middle = whole_blocks_end(addresses, start, end, BLOCK)
        for i in range(start, middle, BLOCK):
            update_block(slot, i, None, common, own, DTYPE, RULE, HAS, FORMAT, MASTER, BLOCK)
        for i in range(middle, end, RAGGED_BLOCK):
            valid = i + tl.arange(0, RAGGED_BLOCK) < end
            update_block(slot, i, valid, common, own, DTYPE, RULE, HAS, FORMAT, MASTER, RAGGED_BLOCK)
    if tl.load(slot + CONSTRAINED) != 0:
        tl.debug_barrier()
        for channel in range(first, last):
            constrain(
                slot, channel, tl.load(hypers + MAX_WEIGHT_NORM).to(compute), ema_rate, DTYPE, HAS, BLOCK
            )


@triton.jit
def count_kernel(table: tensor, grad_norm: tensor) -> None:
    """A launch of its own, because every program of the update reads the old count."""
    slot = table + HYPERS + tl.program_id(0) * SLOT_CELLS
    counter = tl.load(slot + COUNTER)
    if (counter != 0) & (is_skipped(grad_norm) == 0):
        steps = steps_taken(slot) + 1
        tl.debug_barrier()  # every warp reads before one writes
        if tl.load(slot + WIDE_COUNTER) != 0:
            tl.store(counter.to(tl.pointer_type(tl.float64)), steps)
        else:
            tl.store(counter.to(tl.pointer_type(tl.float32)), steps)


def update(plan: Plan, device: int, grad_norm: Tensor | None) -> None:
    # Given no limit, NVIDIA's assembler picks a lower one of its own, and spills to meet it.
    nvidia = (
        not triton.knobs.runtime.interpret
        and triton.runtime.driver.active.get_current_target().backend == "cuda"
    )
    tuning = {"maxnreg": 168} if nvidia else {}
    for table, count, tasks, constants, storage, has_counters in batches(plan, device, True):
        constants |= storage | tuning | {"RULE": plan.rule}
        launch(update_kernel, tasks, table.device, table, count, grad_norm, **constants)
        if has_counters:
            launch(count_kernel, count, table.device, table, grad_norm, num_warps=1)
