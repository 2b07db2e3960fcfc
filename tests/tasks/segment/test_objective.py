"""How mask files become the per-pixel targets of a segmenter. An ignored pixel has class -1."""

import numpy as np
import pytest

from onert_train import DataError
from onert_train.data.augmentation import Augmentation
from onert_train.data.feed import BatchIndex
from tests.builders.task_datasets import generate_scenes, write_file, write_segmentation_dataset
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


def test_augmentation_transforms_a_mask_with_its_image(tmp_path):
    augmentation = Augmentation(seed=0, epoch=0, flip=False, crop=False, jitter=True)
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
            lambda root: write_file(root / "masks/03.png", np.zeros((9, 30), np.uint8)),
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
