"""A remembered call must never stand in for one that differs from it."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import torchtricks as tt
from tests.common import LAYOUTS, assert_matches, seeded
from torchtricks import backends
from torchtricks.nn import functional as F
from torchtricks.ops import calls


def chain(x, bias, **options):
    return F.bias_act_dropout(x, bias, activation="tanh", **options)


OPS = {
    "dropout": lambda x, v: F.dropout(x, 0.3),
    "prelu": F.prelu,
    "maxout": lambda x, v: F.maxout(x, 2),
    "highway": lambda x, v: F.highway(x, x, x),
    "chain": lambda x, v: chain(x, v, p=0.3),
    "batch_norm": lambda x, v: F.batch_norm(x, None, None, v, v, True),
    "batch_norm_act": lambda x, v: F.batch_norm_act(x, None, None, v, v, True, activation="relu", p=0.3),
    "layer_norm": lambda x, v: F.dropout_add_layer_norm(x, x, v, v, p=0.3),
}
all_ops = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@all_ops
def test_a_repeated_call_skips_the_choice_and_keeps_no_tensor(op):
    with tt.backend("cpu"), mock.patch.object(backends, "select", wraps=backends.select) as select:
        x, v = torch.randn(6, 8), torch.randn(8)
        op(x, v)
        gone = weakref.ref(x), weakref.ref(v)
        x, v = torch.randn(6, 8), torch.randn(8)
        again = seeded(op)(x, v)
        assert select.call_count == 1
        select.reset_mock()
    gc.collect()
    assert [ref() for ref in gone] == [None, None]
    with tt.backend("reference"):
        assert_matches(again, seeded(op)(x, v), 10)


@all_ops
def test_calls_that_differ_in_any_way_get_their_own_result(op):
    def results():
        found = []
        for dtype in (torch.float32, torch.bfloat16):
            for layout in LAYOUTS.values():
                for tracked in (False, True):
                    for context in (torch.enable_grad, torch.no_grad, lambda: torch.autocast("cpu")):
                        torch.manual_seed(0)
                        x, v = layout(torch.randn(8, 8).to(dtype)), torch.randn(8).to(dtype)
                        with context():
                            y = op(x.requires_grad_(tracked), v)
                        found.append((y.tolist(), y.dtype, y.stride(), y.requires_grad))
        return found

    with tt.backend("cpu"):
        with mock.patch.object(calls, "signature", lambda *_: None):
            expected = results()
        assert results() == results() == expected


def test_each_call_draws_its_own_mask(device):
    x = torch.ones(200, device=device)
    assert not torch.equal(F.dropout(x), F.dropout(x))


def test_an_option_that_is_a_tensor_is_read_each_time():
    x, p = torch.ones(10_000), torch.tensor(0.5)
    assert F.dropout(x, p).max() == 2
    assert F.dropout(x, p.fill_(0.75)).max() == 4


def test_equal_options_of_another_type_are_checked_again():
    x = torch.ones(2, 4)
    F.maxout(x, 2)
    with pytest.raises(ValueError, match=r"2\.0"):
        F.maxout(x, 2.0)


def test_forcing_a_back_end_forgets_the_choice():
    x, bias = torch.ones(2, 4), torch.ones(4)
    chain(x, bias)
    with tt.backend("cuda"), pytest.raises(RuntimeError, match="forced"):
        chain(x, bias)
    assert type(chain(x.requires_grad_(), bias).grad_fn).__name__ == "BiasActDropoutBackward"
    with tt.backend("reference"):
        assert type(chain(x, bias).grad_fn).__name__ == "TanhBackward0"


def test_ever_new_shapes_fill_no_memory(monkeypatch):
    monkeypatch.setattr(calls, "_MOST_REMEMBERED", 4)
    prepare = mock.Mock(side_effect=lambda x: calls.Call(torch.neg, (x,), ()))
    op = calls.remembered(prepare, tensors=1)
    for size in [1, 2, 1, 3, 4, 5, 1]:
        op(torch.ones(size))
    assert [len(call.args[0]) for call in prepare.call_args_list] == [1, 2, 3, 4, 5, 1]


def test_a_choice_made_for_the_compiler_is_not_remembered():
    x = torch.ones(3, 11, requires_grad=True)
    compiled = torch.compile(lambda x, p: chain(x, None, p=p), backend="eager")
    with pytest.raises(ValueError, match=r"1\.5"):
        compiled(x, 1.5)  # from now on, Dynamo compiles the inner frames one by one
    compiled(x, 0.5)
    torch.compiler.reset()
    assert type(chain(x, None, p=0.5).grad_fn).__name__ == "BiasActDropoutBackward"


def test_forcing_within_a_compiled_function_compiles_once():
    def forced(x):
        with tt.backend("reference"):
            return F.maxout(x, 2)

    graphs = []
    compiled = torch.compile(forced, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        compiled(torch.ones(2, 4))
    assert len(graphs) == 1
