import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchtricks as tt
from tests.common import seeded
from tests.conftest import HAS_GPU
from torchtricks import _C, backends
from torchtricks.backends import selection
from torchtricks.nn import functional as F


def everything(_=None):
    """Results of each driver, on enough data for several threads."""
    generator = torch.Generator().manual_seed(0)
    found = []
    for shape in [(900, 300), (9, 5, 4001)]:
        x, grad = (torch.randn(shape, generator=generator) for _ in range(2))
        for slopes in (1, shape[1]):
            weight = torch.randn(slopes, generator=generator, requires_grad=True)
            found += torch.autograd.grad(F.prelu(x.requires_grad_(), weight), (x, weight), grad)
        x.grad = grad
        optimizer = tt.optim.Adam([x], max_grad_norm=1.0, max_weight_norm=5.0)
        optimizer.step()
        found += [x.detach(), optimizer.grad_norm]
    return found


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_results_do_not_depend_on_the_thread_count(threads):
    runs = []
    for count in (1, 2, 5):
        threads(count)
        runs.append([*everything(), seeded(F.dropout)(torch.ones(300_001), 0.3)])
    torch.testing.assert_close(runs[1:], [runs[0], runs[0]], rtol=0, atol=0)


def test_calls_from_several_python_threads():
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(everything, range(8))), [everything()] * 8, rtol=0, atol=0)


def run_in_worker():
    torch.set_num_threads(1)  # as DataLoader's workers do: OpenMP's own threads do not survive a fork
    with torch.no_grad():
        os._exit(int(F.dropout(torch.ones(100_000)).max() != 2))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_after_compute(threads):
    threads(2)
    everything()
    worker = multiprocessing.get_context("fork").Process(target=run_in_worker, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_large_cpu_tensors_get_the_best_instruction_set():
    assert backends.select("test", torch.ones(10_000)) is next(iter(_C.cpu.values()))
    assert [backends.too_small("test", 4096, torch.ones(size)) for size in (10, 10_000)] == [True, False]


def test_a_forced_back_end_raises_where_it_cannot_serve():
    with tt.backend("cuda"), pytest.raises(RuntimeError, match=r"dropout.*'cuda'"):
        F.dropout(torch.ones(3))
    with tt.backend("cpu"):
        with pytest.raises(RuntimeError, match=r"dropout.*'cpu'.*plain"):
            F.dropout(torch.ones(3, dtype=torch.complex64))
        with pytest.raises(RuntimeError, match=r"torch\.func"):
            torch.vmap(F.dropout, randomness="same")(torch.ones(2, 3))


def test_forcing_nests_and_ends():
    x = torch.ones(3)
    with tt.backend("reference"):
        with pytest.raises(KeyError), tt.backend("cpu"):
            assert backends.select("test", x) is not None
            raise KeyError
        assert backends.select("test", x) is None
    assert backends.select("test", x) is not None


def test_bad_names(monkeypatch):
    with pytest.raises(ValueError, match="'gpu'"), tt.backend("gpu"):
        pass
    monkeypatch.setenv("TORCHTRICKS_ISA", "mmx")
    with pytest.raises(ValueError, match="'mmx'"), tt.backend("cpu"):
        F.dropout(torch.ones(3))


def test_a_gpu_prefers_cuda_then_triton_then_the_reference(monkeypatch):
    cuda, triton = object(), object()
    for offers, expected in [((cuda, triton), cuda), (("no", triton), triton), (("no", "no"), None)]:
        monkeypatch.setattr(selection, "_chosen", {})
        for name, offer in zip(("cuda", "triton"), offers, strict=True):
            monkeypatch.setitem(selection.PROVIDERS, name, lambda device, offer=offer: offer)
        assert backends.for_device("test", 0) is expected


def test_statuses_explain_what_is_missing():
    rows = {row.name: row for row in backends.statuses()}
    assert rows["cpu"].default_for == "CPU tensors"
    assert HAS_GPU or not (rows["cuda"].available or rows["triton"].available)
    assert all(row.detail for row in rows.values())


@pytest.mark.parametrize(
    "change",
    [
        {"output": torch.empty(4, 7)},
        {"output": torch.empty(8, 4).t()},
        {"output": torch.empty(4, 8, dtype=torch.float16)},
        {"output": None},
        {"input": torch.ones(4, 16)[:, ::2]},
        {"input": torch.ones(4, 8).to_sparse()},
        {"input": "text"},
        {"slope": torch.ones(7)},
        {"mask": torch.empty(0, dtype=torch.int32)},
        {"dim": 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_native_code_checks_what_it_is_handed(change):
    good = {
        "input": torch.ones(4, 8),
        "slope": torch.ones(8),
        "mask": None,
        "output": torch.empty(4, 8),
        "dim": 1,
    }
    input, slope, mask, output, dim = (good | change).values()
    with pytest.raises(RuntimeError, match=f"bias_act_dropout: {next(iter(change))}"):
        _C.cpu["baseline"].bias_act_dropout(input, None, slope, None, None, mask, output, dim, 3, 0.0, 0, 1.0)
