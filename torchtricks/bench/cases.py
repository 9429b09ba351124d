"""The rows of ``torchtricks bench``, each with the speed-up it aims for on a CPU in float32."""

from collections.abc import Iterator
from functools import partial

from torchtricks.bench.fused_layers import fused_layer_cases
from torchtricks.bench.layers import dropout, prelu
from torchtricks.bench.model import TrainingStep
from torchtricks.bench.norms import norm_cases
from torchtricks.bench.optimizers import Step, resnet50_shapes, small_shapes
from torchtricks.bench.workload import FASTEST, SIZES, Case, dims

FUSED = "fused=True"


def _dropout() -> Iterator[Case]:
    for p in (0.5, 0.1):
        for size, (matrix, _) in SIZES.items():
            target = {"eager": 0.9} if size == "tiny" else {FASTEST: 20}
            quick = p == 0.5 or size == "medium"
            yield Case("dropout", f"{dims(matrix)} p={p}", dropout(matrix, p), target, quick)


def _prelu() -> Iterator[Case]:
    for size, (matrix, images) in SIZES.items():
        target = {"eager": 0.9} if size == "tiny" else {FASTEST: 2}
        case = partial(Case, "prelu", targets=target, quick=size == "medium")
        yield case(dims(matrix), prelu(matrix), quick=True)
        yield case(f"{dims(matrix)} shared", prelu(matrix, shared=True))
        yield case(f"{dims(images)} NCHW", prelu(images))
        yield case(f"{dims(images)} NHWC", prelu(images, layout="channels_last"))


def _optimizers() -> Iterator[Case]:
    adam = partial(Step, "Adam", passes=7)
    yield Case("adam", "300 small", adam(small_shapes), {FUSED: 5}, quick=True)
    yield Case("adam", "ResNet-50", adam(resnet50_shapes), {FUSED: 1}, quick=True)

    rmsprop = partial(Step, "RMSprop", passes=5)
    yield Case("rmsprop", "300 small", rmsprop(small_shapes), {FASTEST: 10}, quick=True)
    yield Case("rmsprop", "ResNet-50", rmsprop(resnet50_shapes), {FASTEST: 2.5}, quick=True)

    sgd = partial(Step, "SGD", passes=5, options={"momentum": 0.9})
    yield Case("sgd", "300 small", sgd(small_shapes), {FUSED: 4}, quick=True)
    yield Case("sgd", "ResNet-50", sgd(resnet50_shapes), {FASTEST: 1})

    adagrad = partial(Step, "Adagrad", passes=5)
    yield Case("adagrad", "300 small", adagrad(small_shapes), {FUSED: 4}, quick=True)
    yield Case("adagrad", "ResNet-50", adagrad(resnet50_shapes), {FASTEST: 1})

    recipe = partial(Step, "AdamW", passes=10, clip=True, ema_decay=0.9)
    yield Case("clip_adamw_ema", "300 small", recipe(small_shapes))
    yield Case("clip_adamw_ema", "ResNet-50", recipe(resnet50_shapes), {FASTEST: 1.4}, quick=True)

    # A limit that most rows exceed, so that the rescaling is paid for.
    regularised = partial(sgd, l1=0.1, max_weight_norm=0.25)
    yield Case("sgd_l1_maxnorm", "300 small", regularised(small_shapes), {FASTEST: 2}, quick=True)
    yield Case("sgd_l1_maxnorm", "ResNet-50", regularised(resnet50_shapes), {FASTEST: 2})


def _models() -> Iterator[Case]:
    step = TrainingStep((784, 1024, 1024, 1024, 10), batch=128)
    yield Case("mlp", "784-1024x3-10, batch 128", step, {"eager": 1.5}, quick=True)


CASES = [*_dropout(), *_prelu(), *fused_layer_cases(), *norm_cases(), *_optimizers(), *_models()]
