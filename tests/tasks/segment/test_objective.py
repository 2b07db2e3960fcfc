"""How mask files become the per-pixel targets of a segmenter. An ignored pixel has class -1."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from onert_train.data.augmentation import Augmentation
from onert_train.data.feed import BatchIndex
from tests.builders.task_datasets import (
    draw_mask,
    generate_scenes,
    write_file,
    write_segmentation_dataset,
)
from tests.builders.task_models import make_segmenter
from tests.support import SHARED, needs_shared
from tests.tasks.segment.helpers import (
    MASK_ENCODINGS,
    MASK_GREYS,
    Image,
    make_true_masks,
    read_batch,
)


@pytest.mark.parametrize("encoding", MASK_ENCODINGS)
def test_every_mask_encoding_gives_the_same_classes(tmp_path, encoding):
    _, masks = read_batch(write_segmentation_dataset(tmp_path, MASK_ENCODINGS[encoding]))
    np.testing.assert_array_equal(masks, make_true_masks())


@pytest.mark.parametrize(
    "mask_path", ["Labels/{}_mask.PNG", "SegmentationClass/{}.bmp", "images/{}_mask.png"]
)
def test_masks_are_found_under_common_names(tmp_path, mask_path):
    _, masks = read_batch(write_segmentation_dataset(tmp_path, mask_path=mask_path))
    np.testing.assert_array_equal(masks, make_true_masks())


def upscale_bilinear(mask):
    return Image.fromarray(MASK_GREYS[mask]).resize((128, 96), Image.Resampling.BILINEAR)


@pytest.mark.parametrize(
    ("encode", "mask_path"),
    [(upscale_bilinear, "masks/{}.png"), (MASK_ENCODINGS["grey"], "masks/{}.jpg")],
)
def test_interpolation_and_jpeg_artefacts_do_not_become_classes(tmp_path, encode, mask_path):
    _, masks = read_batch(write_segmentation_dataset(tmp_path, encode, mask_path=mask_path))
    expected = make_true_masks()
    assert masks.max() == 2
    assert np.mean(masks == expected) > 0.9
    assert np.mean((masks != expected) & (masks >= 0)) < 0.01


@pytest.mark.parametrize(("void_label", "settings"), [(255, {}), (9, {"ignore_label": 9})])
def test_void_label_is_ignored(tmp_path, void_label, settings):
    def void_top_half(mask):
        mask[:24] = void_label
        return mask

    _, masks = read_batch(write_segmentation_dataset(tmp_path, void_top_half), **settings)
    assert (masks[:, :24] == -1).all()
    assert (masks[:, 24:] == make_true_masks()[:, 24:]).all()


def test_augmentation_transforms_a_mask_with_its_image(tmp_path, monkeypatch):
    # The objects are found by their colours.
    monkeypatch.setattr("onert_train.data.augmentation.MAX_COLOUR_CHANGE", 0)
    augmentation = Augmentation(seed=0, view=0, flip=False, crop=False, jitter=True)
    images, masks = read_batch(
        write_segmentation_dataset(tmp_path), batch=BatchIndex(np.arange(12), augmentation)
    )
    is_blue = images[..., 2] > 175
    is_red = images[..., 0] > 175
    assert np.mean(is_blue + 2 * is_red == masks.clip(0)) > 0.99
    assert np.mean(make_true_masks() == masks) < 0.99
    assert masks.min() == -1


def replace_masks_with_photos(root):
    image, _ = next(generate_scenes(1))
    for path in root.glob("masks/*"):
        write_file(path, image)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "masks/03.png").unlink(), "03.png has no mask"),
        (lambda root: (root / "images/03.png").unlink(), "03.png has no image"),
        (
            lambda root: write_file(root / "masks/03.png", np.eye(9, 30, dtype=np.uint8)),
            "03.png is 30x9",
        ),
        (
            lambda root: write_file(root / "masks/03.png", np.full((48, 64), 7, np.uint8)),
            "8 classes",
        ),
        (replace_masks_with_photos, "is no mask"),
    ],
)
def test_bad_masks_are_reported(tmp_path, damage, message):
    damage(write_segmentation_dataset(tmp_path))
    with pytest.raises(DataError, match=message):
        read_batch(tmp_path, num_classes=None)


@pytest.mark.parametrize(
    ("line_value", "area_value", "classes"),
    [(1, 255, (1, -1)), (255, 0, (1, 0)), (90, 200, (1, 2))],
)
def test_thin_line_is_a_class_and_not_an_artefact(tmp_path, line_value, area_value, classes):
    def draw_line_and_area(mask):
        mask[:] = 0
        mask[10:12] = line_value
        mask[30:] = area_value
        return mask

    _, masks = read_batch(write_segmentation_dataset(tmp_path, draw_line_and_area))
    assert (masks[0, 10, 0], masks[0, 40, 0]) == classes


def write_mixed_foregrounds(root, get_split=lambda row: ""):
    """Write four masks, of which two mark the foreground with 1 and two with 255."""
    for row, (image, objects) in enumerate(generate_scenes(4)):
        foreground = np.uint8(1 if row < 2 else 255)
        write_file(root / get_split(row) / f"images/{row}.png", image)
        write_file(
            root / get_split(row) / f"masks/{row}.png", (draw_mask(objects) > 0) * foreground
        )
    return root


def test_masks_that_mark_the_foreground_in_two_ways_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"0.png has class indices, but .*2.png has only 0 and 255"):
        read_batch(write_mixed_foregrounds(tmp_path))
    _, masks = read_batch(tmp_path, ignore_label=255)
    assert np.unique(masks[2:]).tolist() == [-1, 0]


@pytest.mark.parametrize("splits", [("train", "val"), ("val", "train")])
def test_splits_that_mark_the_foreground_in_two_ways_are_refused(tmp_path, splits):
    write_mixed_foregrounds(tmp_path, lambda row: splits[row // 2])
    with pytest.raises(DataError, match=r"has the value (1|255), which is none of the classes"):
        make_segmenter(2).fit(tmp_path, Settings(epochs=0))


@pytest.mark.parametrize("encoding", ["index", "16 bits", "grey", "colour"])
@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
@pytest.mark.parametrize("shape", [(9, 30), (1, 1)])
def test_an_empty_mask_fits_an_image_of_any_size(tmp_path, encoding, resize, shape):
    encode = MASK_ENCODINGS[encoding]
    write_segmentation_dataset(tmp_path, encode, count=4)
    write_file(tmp_path / "masks/03.png", encode(np.zeros(shape, np.uint8)))
    _, masks = read_batch(Data.open(tmp_path, resize=resize))
    assert (masks[3, 6:42] == 0).all()
    assert masks[:3].max() == 2


@needs_shared
def test_a_real_empty_mask_of_another_aspect_is_read():
    _, masks = read_batch(SHARED / "faults/empty_mask")
    assert sorted(masks.max(axis=(1, 2))) == [0, 1]
