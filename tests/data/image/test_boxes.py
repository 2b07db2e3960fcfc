"""Boxes follow the rotation, flips and crops of their images."""

import numpy as np
import pytest

from onert_train import Data
from onert_train.data.augmentation import Augmentation
from onert_train.data.dataset import Dataset
from onert_train.data.feed import BatchIndex
from onert_train.data.image.boxes import BoxFeed
from onert_train.data.image.column import ImageColumn
from onert_train.data.image.framing import Framing
from onert_train.messages import Notifier
from onert_train.settings import Resizing
from tests.builders.task_datasets import (
    OBJECT_COLOURS,
    generate_scenes,
    to_voc_xml,
    write_detection_dataset,
    write_file,
)
from tests.support import Recorder, require

Image = require("PIL.Image")


def open_for_detection(path):
    data = Data.open(path)
    return data.load("boxes")


def get_box_column(data):
    """Return the targets of a `Data`, or of a path that is opened for detection."""
    return (data if isinstance(data, Dataset) else open_for_detection(data)).targets[0].column


def test_empty_boxes_and_unannotated_images_are_reported(tmp_path):
    image, objects = next(generate_scenes(1))
    recorder = Recorder()
    for stem in "abc":
        write_file(tmp_path / f"{stem}.png", image)
    write_file(
        tmp_path / "A.XML",
        to_voc_xml([*objects, (0, 5, 5, 5, 9)]).replace("blue", "Blue", 1).replace("Blue", "blue"),
    )
    write_file(tmp_path / "b.xml", to_voc_xml([]))
    dataset = open_for_detection(tmp_path)
    column = get_box_column(dataset)
    column.inspect(Notifier(recorder.on_note))
    assert column.starts.tolist() == [0, 1, 1]
    assert recorder.said("A.XML, line 5")
    (left_out,) = dataset.contents.get().left_out
    assert left_out.files == [tmp_path / "c.png"]
    assert "without an annotation" in left_out.message


@pytest.mark.parametrize(
    ("orientation", "is_labelled_upright"),
    [*((tag, True) for tag in range(1, 9)), *((tag, False) for tag in range(5, 9))],
)
def test_boxes_follow_the_exif_rotation_of_their_image(tmp_path, orientation, is_labelled_upright):
    image, objects = next(generate_scenes(1))
    tags = Image.Exif()
    tags[274] = orientation
    Image.fromarray(image).save(tmp_path / "a.jpg", exif=tags, quality=100, subsampling=0)
    upright = require("PIL.ImageOps").exif_transpose(Image.open(tmp_path / "a.jpg"))
    ys, xs = np.nonzero(np.asarray(upright)[..., 2] > 200)
    upright_objects = [(0, xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)]
    write_file(
        tmp_path / "a.xml",
        to_voc_xml(upright_objects, upright.size) if is_labelled_upright else to_voc_xml(objects),
    )
    corners = np.array(upright_objects)[:, [2, 1, 4, 3]] / (upright.size[::-1] * 2)
    np.testing.assert_allclose(get_box_column(tmp_path).boxes, corners, atol=1e-6)


@pytest.mark.parametrize(
    "switches", [(True, False, False), (False, True, False), (False, False, True)]
)
@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
def test_boxes_are_augmented_with_their_image(tmp_path, switches, resize):
    contents = open_for_detection(write_detection_dataset(tmp_path, counts=(1,)))
    images, column = contents.inputs[0].column, contents.targets[0].column
    assert isinstance(images, ImageColumn)
    framing = Framing(images, (200, 200), Resizing(resize))
    distinct_boxes = set()
    for epoch in range(12):
        batch = BatchIndex(np.arange(1), Augmentation(0, epoch, *switches))
        flip, window, *_ = framing.draw_params(batch, 0)
        image = images.load(0, (200, 200, 3), window)[:, :: -1 if flip else 1]
        ys, xs = np.nonzero(image[..., 2] > (OBJECT_COLOURS[0][2] + 120) / 2)
        corners = BoxFeed(column, [0], framing).read(batch)[0, 0, 2:]
        if len(ys):
            visible_corners = np.array([ys.min(), xs.min(), ys.max() + 1, xs.max() + 1]) / 200
            np.testing.assert_allclose(corners, visible_corners, atol=0.015)
            distinct_boxes.add(corners.tobytes())
    assert len(distinct_boxes) > 1
