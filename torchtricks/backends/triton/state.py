"""Reading and writing optimizer state in each of its formats."""

import triton
import triton.language as tl
from triton.language import tensor

from torchtricks.backends.triton import packing, rules
from torchtricks.backends.triton.slots import (
    AS_PARAMETER,
    BFLOAT16,
    FLOAT32,
    INT8,
    STATE0,
    pointer,
    read,
    read_integers,
    scales_of,
    write,
)


@triton.jit
def read_state(
    slot: tensor, K: tl.constexpr, i: tensor, valid: tensor,
    DTYPE: tl.constexpr, RULE: tl.constexpr, FORMAT: tl.constexpr, BLOCK: tl.constexpr,
) -> tensor:  # fmt: skip
    if FORMAT == INT8:
        at, exists = scales_of(slot, K, i, BLOCK)
        codes = read_integers(slot, STATE0 + K, i, valid, tl.int8, BLOCK)
        x = packing.decode(codes, tl.load(at, exists, 0).to(tl.int32), rules.is_signed(RULE, K))
    else:
        stored: tl.constexpr = (
            DTYPE if FORMAT == AS_PARAMETER else tl.float32 if FORMAT == FLOAT32 else tl.bfloat16
        )
        x = read(pointer(slot, STATE0 + K, i, stored, valid is None), valid, BLOCK)
    return x


@triton.jit
def write_state(
    slot: tensor, K: tl.constexpr, i: tensor, valid: tensor, x: tensor, hashes: tensor,
    DTYPE: tl.constexpr, RULE: tl.constexpr, FORMAT: tl.constexpr,
) -> None:  # fmt: skip
    if FORMAT == INT8:
        if valid is not None:
            x = tl.where(valid, x, 0.0)
        codes, scales = packing.encode(x, rules.is_signed(RULE, K), packing.noise(hashes, K, 19))
        at, exists = scales_of(slot, K, i, x.shape[0])
        write(slot, STATE0 + K, i, valid, codes, tl.int8)
        tl.store(at, scales.to(tl.uint8), exists)
    elif FORMAT == BFLOAT16:
        bits = packing.round_to_bfloat16(x, packing.noise(hashes, K, 16))
        write(slot, STATE0 + K, i, valid, bits, tl.int16)
    else:
        write(slot, STATE0 + K, i, valid, x, DTYPE if FORMAT == AS_PARAMETER else tl.float32)
