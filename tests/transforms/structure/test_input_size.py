"""A resized model must equal the same network when it is built for that size."""

import math

import numpy as np
import pytest

from onert_train import GraphBuilder, ModelError, Settings, SettingsError, load
from onert_train.analysis.model_info import find_detector
from onert_train.graph.ops.grids import Level, resize_anchors
from onert_train.graph.ops.resizing_rules import Extent
from onert_train.transforms.structure.input_size import with_input_size
from tests.builders import task_models
from tests.builders.task_models import add_conv
from tests.support import (
    assert_close,
    dense,
    mlp,
    needs_shared,
    normal,
    run_litert,
    shared_model,
    state_of,
)


def resize(model, *size):
    return load(bytes(with_input_size(state_of(model), size).file.data))


def make_classifier(height, width):
    b = GraphBuilder()
    x = add_conv(b, b.input((1, height, width, 3)), 8, stride=2)
    _, rows, columns, _ = b.shape(x)
    x = b.op("AVERAGE_POOL_2D", x, filter_h=rows, filter_w=columns, padding="VALID")
    return b.build(dense(b, b.op("RESHAPE", x, [1, 8]), 3), format="tflite")


def make_segmenter(height, width):
    b = GraphBuilder()
    x = add_conv(b, b.input((1, height, width, 3)), 4, stride=2)
    half = b.shape(x)[1:3]
    pooled = b.op("RESIZE_BILINEAR", b.op("MEAN", x, [1, 2], keep_dims=True), half)
    coarse = b.op("RESIZE_NEAREST_NEIGHBOR", add_conv(b, x, 4, stride=2), half)
    x = add_conv(b, b.op("CONCATENATION", x, pooled, coarse, axis=3), 3)
    x = b.op("RESIZE_BILINEAR", x, [height, width])
    return b.build(b.op("RESHAPE", x, [1, height * width, 3]), format="tflite")


@pytest.mark.parametrize("size", [(16, 16), (40, 40), (16, 32), (21, 13)])
@pytest.mark.parametrize("make", [make_classifier, make_segmenter])
def test_pools_resizes_and_reshapes_follow(make, size):
    x = normal(2, *size, 3)
    resized = resize(make(24, 24), *size)
    assert_close(run_litert(resized.to_bytes(), [x]), run_litert(make(*size).to_bytes(), [x]))


@pytest.mark.parametrize("in_pixels", [False, True])
@pytest.mark.parametrize("split_op", ["STRIDED_SLICE", "SLICE", "SPLIT_V"])
def test_a_yolo_finds_the_same_boxes_in_the_corner_of_a_larger_image(in_pixels, split_op):
    model = task_models.make_yolo(split_op=split_op, in_pixels=in_pixels)
    image = np.abs(normal(1, 144, 144, 3)) * 100
    corners = []
    for side in 48, 96, 144:
        resized = model if side == 48 else resize(model, side, side)
        rows = run_litert(resized.to_bytes(), [image[:, :side, :side]])[0][0, 0].T
        rows[:, :4] *= 1 if in_pixels else side
        cells = side // 8
        assert len(rows) == sum(math.ceil(side / stride) ** 2 for stride in (8, 16, 32))
        corners.append(rows[: cells**2].reshape(cells, cells, -1)[:2, :2])
    assert_close(corners[1:], corners[:1] * 2, 1e-4)


@pytest.mark.parametrize("make", [task_models.make_ssd, task_models.make_mediapipe_detector])
def test_anchors_keep_their_place_and_size_in_pixels(make):
    model = make()
    resized = resize(model, 96, 96)
    old = find_detector(state_of(model)).anchors * 48
    new = find_detector(state_of(resized)).anchors * 96
    assert len(new) == 4 * len(old)
    assert np.abs(old[:, None] - new).max(axis=2).min(axis=1).max() < 1e-3
    assert run_litert(resized.to_bytes(), [normal(1, 96, 96, 3)])


def test_a_flattened_image_is_refused_by_its_operator():
    b = GraphBuilder()
    x = b.op("RESHAPE", add_conv(b, b.input((1, 8, 8, 3)), 4), [1, -1])
    with pytest.raises(ModelError, match=r"cannot take an input of 16x16.*FullyConnected"):
        resize(b.build(dense(b, x, 3)), 16, 16)


def test_the_same_positions_in_another_layout_are_refused():
    with pytest.raises(ModelError, match=r"Reshape.*another layout"):
        resize(resize(task_models.make_yolo(), 64, 96), 96, 64)


def test_a_slice_of_half_the_image_is_refused():
    b = GraphBuilder()
    x = b.op("SLICE", b.input((1, 8, 8, 3)), [0, 0, 0, 0], [1, 4, 8, 3])
    with pytest.raises(ModelError, match=r"Slice.*4 of 8"):
        resize(b.build(b.op("MEAN", x, [1, 2])), 16, 16)


def test_anchors_at_a_fixed_stride_keep_it():
    anchors = np.array([[y, x, 0.5, 0.5] for y in (0, 0.4, 0.8) for x in (0, 0.4, 0.8)])
    level = Level(Extent(3, 5), Extent(3, 5))
    resized = resize_anchors(anchors, [level], [Extent(320, 640)] * 2)
    assert_close(resized[:5, 1] * 640, [0, 128, 256, 384, 512])


def test_a_model_without_an_image_input_is_refused():
    with pytest.raises(SettingsError, match="needs an image input"):
        resize(mlp(), 16, 16)


@pytest.mark.parametrize("size", [0, 4097, (8, 8, 8), 9.5, "96"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(SettingsError, match=r"input.size"):
        Settings(input_size=size)


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "mobilenet_v1_0.25_224_1_metadata_1",
        "deeplabv3_float",
        "ssd_mobilenet_v1_coco_uint8",
        "openmv_yolov8n_192",
    ],
)
def test_a_published_model_runs_at_another_size(name):
    model = load(shared_model(name))
    resized = resize(model, 96, 128)
    assert resized.inputs[0].shape == (1, 96, 128, 3)
    assert resized.labels == model.labels
    outputs = run_litert(resized.to_bytes(), [normal(1, 96, 128, 3)], accelerated=True)
    assert all(np.isfinite(output).all() for output in outputs)


@needs_shared
def test_a_dequantized_yolo_is_resized_although_its_grid_was_rounded():
    model = load(shared_model("openmv_yolov8n_192"))
    model.dequantize()
    graph = state_of(resize(model, 256, 256)).graph
    assert graph.tensors[graph.outputs[0]].shape == (1, 5, 32**2 + 16**2 + 8**2)
