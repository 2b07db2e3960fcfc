"""Each switch in `Passes` works on its own, and changes no gradient."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import GraphBuilder
from onert_train.compiler.passes import Passes
from tests.compiler.support import build_residual_network, list_op_names
from tests.support import NO_PASSES, assert_close, gradient_of, make_trainer, normal

TO_NHWC = [0, 2, 3, 1]
TO_NCHW = [0, 3, 1, 2]
PADDING = [[0, 0], [1, 2], [2, 1], [0, 0]]
LAYOUT_PASSES = [
    "cancel_transposes",
    "fold_pads",
    "fuse_layers",
    "share_views",
    "in_place",
    "reuse_memory",
]


def build_nchw_model():
    """Return a CNN as TICO converts it from PyTorch: with explicit pads and transposes."""
    b = GraphBuilder()

    def in_nhwc(x, layer):
        return b.op("TRANSPOSE", layer(b.op("TRANSPOSE", x, TO_NHWC)), TO_NCHW)

    def conv(x):
        padded = b.op("PAD", x, PADDING)
        filters = normal(4, 3, 3, b.shape(x)[3]) / 4
        return b.op("CONV_2D", padded, filters, normal(4, seed=x), padding="VALID")

    def max_pool(x):
        padded = b.op("PADV2", x, PADDING, np.float32([-np.inf]))
        return b.op("MAX_POOL_2D", padded, filter_h=3, filter_w=3, stride_h=2)

    def average_pool(x):
        return b.op("AVERAGE_POOL_2D", b.op("PAD", x, PADDING), filter_h=3, filter_w=3, stride_h=2)

    x = b.op("RELU", in_nhwc(b.input((1, 3, 6, 7)), conv))
    x = in_nhwc(b.op("MUL", x, normal(1, 4, 1, 1)), conv)
    x = b.op("ADD", in_nhwc(x, max_pool), in_nhwc(x, average_pool))
    flat = b.op("RESHAPE", b.op("TANH", x), [1, -1])
    y = b.op("FULLY_CONNECTED", flat, normal(3, int(np.prod(b.shape(x)))) / 9)
    return b.build(b.op("RELU6", b.op("ADD", y, np.float32([2, 3, 4]))))


@pytest.mark.parametrize("name", vars(Passes()))
def test_each_pass_can_be_switched_off_or_on_alone(name):
    model, x, y = build_residual_network()
    expected, _ = gradient_of(make_trainer(model, x, y, NO_PASSES, np.float64))
    for passes in Passes(**{name: False}), replace(NO_PASSES, **{name: True}):
        gradients, _ = gradient_of(make_trainer(model, x, y, passes, batch_size=1))
        assert_close(gradients, expected, 2e-5)


@pytest.mark.parametrize("name", LAYOUT_PASSES)
def test_each_layout_pass_saves_steps_or_memory_and_changes_no_gradient(name, backend):
    def make_nchw_trainer(passes, *arguments, **settings):
        x, y = normal(5, 3, 6, 7), normal(5, 3)
        return make_trainer(build_nchw_model(), x, y, passes, *arguments, **settings)

    def count_buffers(trainer):
        return len(set(trainer.plan.arena.offsets.values()))

    reference = make_nchw_trainer(NO_PASSES, np.float64)
    without_pass = make_nchw_trainer(Passes(**{name: False}), backend=backend, threads=1)
    only_pass = make_nchw_trainer(replace(NO_PASSES, **{name: True}), backend=backend)
    all_passes = make_nchw_trainer(Passes(), backend=backend, threads=1)
    for trainer in without_pass, only_pass, all_passes:
        assert_close(gradient_of(trainer)[0], gradient_of(reference)[0])
    saved_steps = len(list_op_names(without_pass)) - len(list_op_names(all_passes))
    assert saved_steps >= 0
    if saved_steps == 0:
        assert count_buffers(only_pass) < count_buffers(make_nchw_trainer(NO_PASSES))


def test_all_pads_inner_transposes_and_activations_are_removed():
    op_names = list_op_names(make_trainer(build_nchw_model(), normal(2, 3, 6, 7), normal(2, 3)))
    assert op_names.count("Transpose") == 2
    assert op_names.count("Pad") == 0
    assert op_names.count("Clamp") == 0
