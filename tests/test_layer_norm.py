import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.common import (
    DTYPES,
    LAYOUTS,
    all_dtypes,
    assert_matches,
    assert_same_op,
    check_gradients,
    kept,
    randn,
    saved_bytes,
    seeded,
)
from torchtricks.nn import functional as F


def check(x, residual, weight=None, bias=None, p=0.25, **options):
    keep, sum_dtype = kept(x.contiguous(), p), torch.promote_types(x.dtype, residual.dtype)

    def oracle(x, residual, weight, bias):
        total = x * keep + residual
        # The sum is rounded to its dtype before it is normalised, as in the chain of stock ops.
        total = total + (rounded.double() - total).detach()
        return torch.nn.functional.layer_norm(total, x.shape[-1:], weight, bias)

    _, rounded = seeded(F.dropout_add_layer_norm)(x, residual, p=p, return_sum=True)
    assert rounded.dtype == sum_dtype
    assert_matches(rounded, x.double() * keep + residual.double())
    ours = seeded(lambda *args: F.dropout_add_layer_norm(*args, p=p))
    scale = 4 * (rounded.double().var(-1, correction=0) + 1e-5).rsqrt().max().item() if x.numel() else 1
    y = assert_same_op(ours, oracle, x, residual, weight, bias, scale=scale, **options)
    with torch.no_grad():
        assert torch.equal(ours(x, residual, weight, bias), y)
    assert y.dtype == sum_dtype


@all_dtypes
@pytest.mark.parametrize("shape", [(1, 1), (37, 5), (3, 7, 64), (19, 100), (3, 2053), (20,), (0, 8)], ids=str)
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_shapes(device, dtype, shape, p):
    check(*(randn(*s, device=device, dtype=dtype) for s in (shape, shape, shape[-1:], shape[-1:])), p=p)


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 12), st.integers(8, 40)),
    dtype=st.sampled_from(DTYPES),
    needs=st.sampled_from(list(itertools.product([True, False], repeat=4))[:-1]),
    data=st.data(),
)
def test_any_strides_and_requested_gradients(device, shape, dtype, needs, data):
    layouts = st.sampled_from(list(LAYOUTS.values()))
    shapes = shape, shape, shape[-1:], shape[-1:]
    args = [
        randn(*s, device=device, dtype=dtype, layout=data.draw(layouts), grad=n)
        for s, n in zip(shapes, needs, strict=True)
    ]
    check(*args, grad_layout=data.draw(layouts))


@pytest.mark.parametrize(
    "dtypes", list(itertools.product([torch.bfloat16, torch.float32], repeat=3)), ids=str
)
@pytest.mark.parametrize("needs_input", [True, False])
def test_mixed_precision(device, dtypes, needs_input):
    x = randn(5, 32, device=device, dtype=dtypes[0], grad=needs_input)
    check(x, randn(5, 32, device=device, dtype=dtypes[1]), randn(32, device=device, dtype=dtypes[2]))


def test_autocast_gives_the_dtype_of_stock_ops(device):
    x, weight = randn(4, 16, device=device, dtype=torch.bfloat16), randn(16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(
            F.dropout_add_layer_norm(x, x, weight), torch.nn.functional.layer_norm(x + x, (16,), weight)
        )


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize(
    "use",
    [lambda y, total: y, lambda y, total: total**2, lambda y, total: y * total],
    ids=["output", "sum", "both"],
)
def test_gradcheck(device, p, use):
    op = seeded(lambda *args: use(*F.dropout_add_layer_norm(*args, p=p, return_sum=True)))
    check_gradients(
        op, *(randn(*s, device=device, dtype=torch.float64) for s in [(3, 11), (11,), (11,), (11,)])
    )


def test_keeps_the_sum_one_bit_an_element_and_two_numbers_a_row(kernel_device):
    x = randn(8, 64, device=kernel_device)
    assert (
        saved_bytes(lambda x: F.dropout_add_layer_norm(x, x, p=0.1), x)
        == 8 * 64 * 4 + 8 * 64 // 8 + 8 * 2 * 4
    )


def test_eval_mode_does_not_drop(device):
    x = randn(4, 16, device=device)
    assert torch.equal(F.dropout_add_layer_norm(x, x, p=0.5, training=False, return_sum=True)[1], 2 * x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"residual": torch.ones(2)}, RuntimeError, r"residual.*\(2,\)"),
        ({"weight": torch.ones(2)}, RuntimeError, r"weight.*\(2,\)"),
        ({"bias": torch.ones(1, 3)}, RuntimeError, r"bias.*\(1, 3\)"),
        ({"p": -1}, ValueError, "got -1"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=f"dropout_add_layer_norm.*{message}"):
        F.dropout_add_layer_norm(**{"input": torch.ones(2, 3), "residual": torch.ones(2, 3), **options})


@pytest.mark.parametrize("width", [3, 100, 777])
def test_a_constant_row_gives_zeros(kernel_device, width):
    x = torch.full((2, width), 1000.1, device=kernel_device)
    assert not F.dropout_add_layer_norm(x, torch.zeros_like(x)).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_small_calls_on_no_forced_back_end_are_as_accurate(dtype):
    x, weight, bias = (randn(*shape, device="cpu", dtype=dtype) for shape in [(2000, 16), (16,), (16,)])
    assert_same_op(
        lambda x, *affine: F.dropout_add_layer_norm(x, torch.zeros_like(x), *affine),
        lambda x, *affine: torch.nn.functional.layer_norm(x, (16,), *affine),
        x,
        weight,
        bias,
        scale=4.0,
    )
