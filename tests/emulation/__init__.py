"""Builds the real CUDA sources for the host, against the stand-in headers of this folder."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from filelock import FileLock

from torchtricks import _C

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
# A misaligned packet faults on a GPU, so it must here too.
FLAGS = [
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-shared",
    "-fno-strict-aliasing",
    "-fsanitize=alignment",
    "-fno-sanitize-recover",
    *os.environ.get("CXXFLAGS", "").split(),
]


@functools.cache
def cuda_kernels():
    sources = [
        *CSRC.glob("*.h"),
        *CSRC.glob("ops/*"),
        *CSRC.glob("cuda/*"),
        *HERE.glob("*.h"),
    ]
    digest = hashlib.sha256(
        b"".join([*map(Path.read_bytes, sorted(sources)), *map(str.encode, FLAGS)])
    ).hexdigest()[:16]
    library = ROOT / "build" / "emulation" / f"{digest}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            includes = [f"-I{folder}" for folder in (HERE, CSRC, CSRC / "cuda")]
            partial = library.with_suffix(".partial")
            compiler = os.environ.get("CXX", "c++")
            subprocess.run(
                [compiler, *FLAGS, *includes, "-x", "c++", CSRC / "cuda/kernels.cu", "-o", partial],
                check=True,
            )
            partial.rename(library)
    return _C.Backend(ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(library), "tt_cuda_kernels")))
