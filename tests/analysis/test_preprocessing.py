"""The pixel range and the resizing that a graph or its exporter implies."""

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, load
from tests.builders.task_datasets import write_file
from tests.builders.task_models import make_ssd, make_yolo
from tests.builders.trained_classifiers import with_normalization
from tests.support import assert_close, cnn, run_litert
from tests.tasks.detect.helpers import letterbox, with_ultralytics_metadata

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 12, 12, 3), np.uint8)


def make_rescaling(*steps):
    b = GraphBuilder()
    x = b.input(PIXELS.shape)
    for operator, constant in steps:
        x = b.op(operator, x, np.float32(np.ravel(constant)))
    return b.build(b.op("ABS", x), format="tflite")


@pytest.mark.parametrize(
    ("steps", "divisor"),
    [
        ([("MUL", 1 / 255)], 1),
        ([("DIV", 127.5), ("SUB", 1)], 1),
        ([("SUB", [124, 117, 104])], 1),
        ([("MUL", 2), ("ADD", -1)], 255),
        ([("SUB", [0.485, 0.456, 0.406]), ("DIV", [0.229, 0.224, 0.225])], 255),
    ],
)
def test_a_rescaling_in_the_graph_gives_the_range(steps, divisor):
    model = make_rescaling(*steps)
    (expected,) = run_litert(model.to_bytes(), [PIXELS / divisor])
    assert_close(model.predict(PIXELS)[0], expected[0])


@pytest.mark.parametrize("steps", [[], [("MUL", 0.9)], [("MUL", 255)], [("MUL", -1)]])
def test_other_arithmetic_gives_no_range(steps):
    with pytest.raises(DataError, match="does not say which range it takes"):
        make_rescaling(*steps).predict(PIXELS)


def test_the_metadata_takes_precedence_over_the_graph():
    model = with_normalization(make_rescaling(("MUL", 1 / 255)), [0], [2])
    assert_close(model.predict(PIXELS)[0], PIXELS / 510)


def test_an_ultralytics_classifier_gets_a_central_crop_from_0_to_1(tmp_path):
    model = with_ultralytics_metadata(cnn(), "classify", "abc")
    path = write_file(tmp_path / "a/1.png", np.pad(PIXELS[0], [(0, 0), (4, 4), (0, 0)]))
    (expected,) = run_litert(model.to_bytes(), [PIXELS / 255])
    assert_close(model.predict(path)[0], expected[0])
    assert_close(model.predict(PIXELS)[0], expected[0])
    model.fit(Data(PIXELS, [0]), Settings(epochs=0))
    assert_close(load(model.to_bytes()).predict(path)[0], expected[0])


@pytest.mark.parametrize(("make_model", "is_letterboxed"), [(make_yolo, True), (make_ssd, False)])
def test_only_a_yolo_is_letterboxed_by_default(tmp_path, make_model, is_letterboxed):
    model = make_model()
    path = write_file(tmp_path / "a.png", np.resize(PIXELS, (54, 96, 3)))
    from_file = model.predict(path)[0]
    assert np.allclose(from_file, model.predict(letterbox(path, 48)[None])[0]) == is_letterboxed
    stretched = model.predict(Data.open([path], resize="stretch"))[0]
    assert np.allclose(from_file, stretched) != is_letterboxed
