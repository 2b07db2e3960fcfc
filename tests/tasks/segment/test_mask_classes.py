"""The classes in masks are matched to the model's by name."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, load
from tests.builders.task_datasets import (
    draw_mask,
    generate_scenes,
    write_file,
    write_segmentation_dataset,
)
from tests.builders.task_models import make_segmenter
from tests.support import needs_shared, shared_model
from tests.tasks.segment.helpers import MASK_COLOURS, MASK_ENCODINGS, make_true_masks, read_batch


def write_named_masks(root, encoding, names):
    write_segmentation_dataset(root, MASK_ENCODINGS[encoding], count=4)
    if encoding == "colour":
        colours = [",".join(map(str, colour)) for colour in MASK_COLOURS]
        lines = [f"{name}:{colour}::" for name, colour in zip(names, colours, strict=True)]
        write_file(root / "labelmap.txt", "\n".join(lines))
    else:
        lines = [f"{index}, {name}" for index, name in enumerate(names)]
        write_file(root / "_classes.csv", "\n".join(["Pixel Value, Class", *lines]))
    return root


def make_named_segmenter(folder, names):
    model = make_segmenter(len(names))
    data = Data.open(write_segmentation_dataset(folder, count=4), labels=names)
    model.fit(data, Settings(epochs=0))
    return load(model.to_bytes())


@pytest.mark.parametrize("encoding", ["index", "palette", "colour"])
@pytest.mark.parametrize("class_count", [3, 4])
def test_masks_with_other_class_names_need_a_new_head(tmp_path, encoding, class_count):
    names = ["background", "aeroplane", "bicycle", "bird"][:class_count]
    model = make_named_segmenter(tmp_path / "first", names)
    folder = write_named_masks(tmp_path / "second", encoding, ["ground", "disc", "box"])
    with pytest.raises(DataError, match=r"lacks \(ground, disc, box\).*--num-classes auto"):
        model.fit(folder, Settings(epochs=0))
    model.fit(folder, Settings(epochs=0, num_classes="auto"))
    assert model.labels == ["ground", "disc", "box"]


@pytest.mark.parametrize("encoding", ["index", "palette", "colour"])
def test_masks_with_some_of_the_models_classes_are_matched_by_name(tmp_path, encoding):
    model = make_named_segmenter(tmp_path / "first", ["background", "cat", "dog", "bird"])
    folder = write_named_masks(tmp_path / "second", encoding, ["background", "bird", "cat"])
    _, masks = read_batch(folder, model, num_classes=None)
    np.testing.assert_array_equal(masks, np.array([0, 3, 1])[make_true_masks(4)])


@needs_shared
def test_deeplab_refuses_masks_with_other_class_names(tmp_path):
    folder = write_named_masks(tmp_path, "index", ["ground", "disc", "box"])
    with pytest.raises(DataError, match="its own are background, aeroplane, bicycle"):
        load(shared_model("deeplabv3_float")).fit(folder)


def test_the_users_labels_set_the_order_of_named_classes(tmp_path):
    folder = write_named_masks(tmp_path, "index", ["ground", "disc", "box"])
    _, masks = read_batch(Data.open(folder, labels=["ground", "box", "disc"]))
    np.testing.assert_array_equal(masks, np.array([0, 2, 1])[make_true_masks(4)])


def test_validation_masks_are_matched_by_their_own_legend(tmp_path):
    training = write_named_masks(tmp_path / "a", "index", ["ground", "disc", "box"])
    validation = tmp_path / "b"
    for row, (image, objects) in enumerate(generate_scenes(4, seed=1)):
        write_file(validation / f"images/{row}.png", image)
        write_file(validation / f"masks/{row}.png", np.uint8([0, 2, 1])[draw_mask(objects)])
    write_file(validation / "classes.csv", "0,ground\n1,box\n2,disc")
    model = make_segmenter()
    data = Data.open(training, validation=Data.open(validation))
    settings = Settings(num_classes="auto", epochs=30, learning_rate=0.02, augment=False)
    history = model.fit(data, settings)
    assert history.after.metrics == pytest.approx(model.evaluate(validation).metrics)


def test_the_users_labels_may_rename_classes_but_not_also_move_them(tmp_path):
    folder = write_named_masks(tmp_path, "index", ["ground", "disc", "box"])
    _, masks = read_batch(Data.open(folder, labels=["floor", "disc", "box"]))
    np.testing.assert_array_equal(masks, make_true_masks(4))
    with pytest.raises(DataError, match=r"'disc' is class 1 in the masks .* class 2 in --labels"):
        read_batch(Data.open(folder, labels=["floor", "box", "disc"]))
