"""`--resize`: how an image is fitted to an input, and how predictions return to the image."""

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, load
from tests.builders.task_datasets import generate_scenes, write_file, write_segmentation_dataset
from tests.builders.task_models import make_segmenter, make_ssd
from tests.data.image.test_feed import identity_model
from tests.support import require, run_litert
from tests.tasks.segment.helpers import read_batch

Image = require("PIL.Image")


def write_noise(path, width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    write_file(path, pixels)
    return pixels


def read_input(path, resize, size=16):
    data = Data.open([path], resize=resize, input_range="0..255")
    return identity_model((1, size, size, 3)).predict(data)[0][0]


@pytest.mark.parametrize("size", [(32, 18), (18, 32), (50, 17), (7, 4), (32, 32)])
def test_letterboxing_pads_as_ultralytics_does(tmp_path, size):
    write_noise(path := tmp_path / "a.png", *size)
    expected = require("benchmarks.reference_metrics").letterbox(path, 16)
    np.testing.assert_allclose(read_input(path, "letterbox"), expected, atol=1)


def test_cropping_keeps_the_centre(tmp_path):
    pixels = write_noise(tmp_path / "a.png", 28, 16)
    np.testing.assert_array_equal(read_input(tmp_path / "a.png", "crop"), pixels[:, 6:22])


@pytest.mark.parametrize("size", [(28, 16), (131, 97), (9, 40), (8, 8)])
def test_the_default_is_to_stretch_without_antialiasing_as_litert_does(tmp_path, size):
    pixels = write_noise(tmp_path / "a.png", *size)
    b = GraphBuilder()
    resized = b.op(
        "RESIZE_BILINEAR", b.input((1, *pixels.shape)), [16, 16], half_pixel_centers=True
    )
    (expected,) = run_litert(b.build(resized, format="tflite").to_bytes(), [pixels[None]])
    for resize in None, "stretch":
        np.testing.assert_allclose(read_input(tmp_path / "a.png", resize), expected[0, 0], atol=1)


def test_the_written_file_remembers_antialiasing(tmp_path):
    (tmp_path / "a").mkdir()
    pixels = write_noise(path := tmp_path / "a/a.png", 131, 97)
    b = GraphBuilder()
    model = b.build(b.op("CONV_2D", b.input((1, 16, 16, 3)), np.eye(3)[:, None, None], np.zeros(3)))
    data = Data.open([path], interpolation="antialias", input_range="0..255")
    model.fit(data, Settings(task="reconstruct", epochs=0))
    expected = Image.fromarray(pixels).resize((16, 16), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(load(model.to_bytes()).predict([path])[0][0], expected, atol=1e-3)


def test_an_unknown_mode_is_refused(tmp_path):
    with pytest.raises(DataError, match="--resize must be one of stretch, letterbox, crop"):
        Data.open(tmp_path, resize="pad")


@pytest.mark.parametrize("resize", ["letterbox", "crop"])
def test_the_written_file_remembers_the_mode(cli, tmp_path, resize):
    make_segmenter(3).save(tmp_path / "m.tflite")
    images = write_segmentation_dataset(tmp_path / "data", count=2) / "images"
    cli("m.tflite", "--data", "data", "--resize", resize, "--epochs", 0, "-o", "out.tflite")
    source = load(tmp_path / "m.tflite")
    (remembered,) = load(tmp_path / "out.tflite").predict(images)
    np.testing.assert_array_equal(remembered, source.predict(Data.open(images, resize=resize))[0])
    assert not np.allclose(remembered, source.predict(images)[0])


def test_a_mask_is_letterboxed_with_its_image_and_the_padding_is_void(tmp_path):
    data = Data.open(write_segmentation_dataset(tmp_path), resize="letterbox")
    images, masks = read_batch(data)
    assert (masks[:, :6] == -1).all() and (masks[:, 42:] == -1).all()
    drawn = (images[..., 2] > 175) + 2 * (images[..., 0] > 175)
    assert np.mean(drawn[:, 6:42] == masks[:, 6:42]) > 0.99


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("is_portrait", [False, True])
def test_a_predicted_mask_covers_the_original_image(tmp_path, resize, is_portrait):
    b = GraphBuilder()
    model = b.build(b.op("SOFTMAX", b.input((1, 32, 32, 3))))  # The class is the brightest channel.
    classes = np.zeros((32, 64), int)
    classes[8:24, 24:44] = 2
    seen = np.zeros(classes.shape, bool)
    seen[:, slice(16, 48) if resize == "crop" else slice(None)] = True
    if is_portrait:
        classes, seen = classes.T, seen.T
    path = write_file(tmp_path / "a.png", 255 * np.eye(3, dtype=np.uint8)[classes])
    data = Data.open([path], resize=resize, input_range="0..1", labels=list("rgb"))
    (regions,) = model.predict(data).answers
    assert [region.label for region in regions] == ["r", "b"]
    for region, index in zip(regions, (0, 2), strict=True):
        mask = Image.fromarray(region.mask).resize(classes.shape[::-1], Image.Resampling.NEAREST)
        np.testing.assert_array_equal(mask, (classes == index) & seen)


@pytest.mark.parametrize(
    ("resize", "scale", "shift"),
    [("stretch", (4 / 3, 1), (0, 0)), ("letterbox", (4 / 3, 4 / 3), (0, -8)), ("crop", 1, (8, 0))],
)
def test_predicted_boxes_are_in_the_pixels_of_the_original_image(tmp_path, resize, scale, shift):
    path = write_file(tmp_path / "a.png", next(generate_scenes(1))[0])
    model = make_ssd()
    (in_input,) = model.predict(read_input(path, resize, 48)[None], min_score=0).answers
    (in_image,) = model.predict(Data.open([path], resize=resize), min_score=0).answers
    expected = np.reshape([found.box for found in in_input], (-1, 2)) * scale + shift
    actual = np.reshape([found.box for found in in_image], (-1, 2))
    assert len(actual)
    np.testing.assert_allclose(actual.clip(0, (64, 48)), expected.clip(0, (64, 48)), atol=1e-3)
