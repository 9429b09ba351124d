import warnings

import pytest
import torch

import torchtricks as tt
from tests.common import all_dtypes, all_layouts, check_gradients, randn, seeded
from torchtricks.nn import functional as F

LAYERS = [
    (tt.nn.Dropout(0.5, shared_dims=(0,)), (5, 8, 9), (0,)),
    (tt.nn.Dropout(0.5, shared_dims=[1, -1]), (8, 3, 9, 2), (1, 3)),
    (tt.nn.Dropout1d(0.5), (8, 9, 4), (2,)),
    (tt.nn.Dropout2d(0.5), (8, 9, 2, 3), (2, 3)),
    (tt.nn.Dropout3d(0.5), (8, 9, 2, 1, 3), (2, 3, 4)),
    (tt.nn.DropPath(0.5), (70, 2, 3), (1, 2)),
]


@all_dtypes
@pytest.mark.parametrize(("layer", "shape", "shared"), LAYERS, ids=lambda x: type(x).__name__)
def test_one_mask_along_the_shared_dims(device, dtype, layer, shape, shared):
    x = randn(*shape, device=device, dtype=dtype)
    y = layer.train()(x)
    (factors,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(y, x * factors)
    assert set(factors.unique().tolist()) == {0.0, 2.0}
    for dim in range(x.dim()):
        assert torch.equal(factors.amin(dim), factors.amax(dim)) == (dim in shared)
    assert layer.eval()(x) is x


@all_layouts
@pytest.mark.parametrize("inplace", [False, True])
def test_layout_and_inplace(device, layout, inplace):
    x = randn(4, 6, 3, 5, device=device, layout=layout, grad=False)
    strides = torch.nn.functional.dropout2d(layout(x.clone()), inplace=inplace).stride()
    y = F.dropout2d(x, inplace=inplace)
    assert (y is x, y.stride()) == (inplace, strides)


def test_rate():
    dropped = (F.drop_path(torch.ones(2**16, 2), 0.2)[:, 0] == 0).float().mean()
    assert abs(dropped - 0.2) < 4 * 0.4 / 2**8


def test_gradcheck(device):
    check_gradients(
        seeded(lambda x: F.dropout(x, shared_dims=(1,)) ** 2),
        randn(5, 3, 4, device=device, dtype=torch.float64),
    )


@pytest.mark.parametrize("name", ["Dropout1d", "Dropout2d", "Dropout3d"])
@pytest.mark.parametrize("rank", range(1, 7))
def test_every_rank_as_stock(name, rank):
    def outcome(library):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                return seeded(getattr(library.nn, name)(0.5))(torch.ones((3,) * rank)).tolist(), len(caught)
            except RuntimeError as error:
                return str(error)

    assert outcome(tt) == outcome(torch)


def test_bad_arguments():
    with pytest.raises(IndexError, match=r"dropout.*got 2"):
        F.dropout(torch.ones(2, 2), shared_dims=(2,), training=False)
    with pytest.raises(TypeError, match="shared_dims"):
        F.dropout(torch.ones(2, 2), shared_dims=0)
    with pytest.raises(ValueError, match=r"DropPath.*1\.5"):
        tt.nn.DropPath(1.5)


@pytest.mark.parametrize(
    "layer", [tt.nn.DropPath(0.5), tt.nn.Dropout(shared_dims=[1]), tt.nn.Dropout1d()], ids=str
)
def test_vmap_draws_different_masks_for_one_input(layer):
    x = torch.ones(64, 2, 3)
    first, second = torch.vmap(lambda _: layer(x), randomness="different")(torch.arange(2))
    assert not torch.equal(first, second)
