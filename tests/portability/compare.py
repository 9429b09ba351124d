"""Compare what two builds of probe.cpp have printed."""

import sys
from pathlib import Path

import torch

from tests.common import DTYPES, TOLERANCE


def results(path):
    found = {}
    for line in Path(path).read_text().splitlines():
        name, dtype, digits = line.split()
        dtype = torch.uint8 if dtype == "bits" else DTYPES[int(dtype)]
        found[name] = torch.frombuffer(bytearray.fromhex(digits), dtype=dtype)
    return found


if __name__ == "__main__":
    first, second = map(results, sys.argv[1:])
    assert first and first.keys() == second.keys()
    for name, x in first.items():
        # Only one of the processors fuses products and sums.
        rtol, atol = 0.0, 0.0
        if x.is_floating_point():
            rtol = TOLERANCE[x.dtype]
            atol = TOLERANCE[torch.promote_types(x.dtype, torch.float32)] * x.abs().max().item()
        assert x.any(), f"{name} was not written"
        torch.testing.assert_close(second[name], x, rtol=rtol, atol=atol, msg=f"{name}: {{}}".format)
    print(f"All {len(first)} results agree.")
