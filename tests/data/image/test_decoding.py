"""Images look as they do in a viewer, and damaged ones are refused."""

import io
import struct
import zlib

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings
from tests.builders.trained_classifiers import FLOWER_CLASSES, flower_model, write_flower_folders
from tests.support import Recorder, require

GREYS = np.array([[0, 64, 128, 255]] * 2)


def read_as_model_input(tmp_path, write, suffix, shape=(2, 4)):
    """Return the pixels that a one-channel model gets from an image, and the run's messages."""
    (tmp_path / "a").mkdir()
    write(tmp_path / "a" / f"1{suffix}")
    b = GraphBuilder()
    recorder = Recorder()
    model = b.build(b.op("ABS", b.input((1, *shape, 1))))
    data = Data.open(tmp_path, input_range="0..255")
    return model.predict(data, observer=recorder)[0][0, ..., 0], recorder


def encode_tiff(samples, bits, photometric=1):
    """Return a TIFF with two equal rows, in a bit depth that Pillow cannot write."""
    row = int("".join(f"{value:0{bits}b}" for value in samples), 2).to_bytes(
        bits * len(samples) // 8
    )
    row = np.array(samples, "<u2").tobytes() if bits == 16 else row
    tags = {
        256: len(samples),
        257: 2,
        258: bits,
        259: 1,
        262: photometric,
        273: 110,
        278: 2,
        279: 2 * len(row),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + 2 * row


@pytest.mark.parametrize(
    "content",
    [
        encode_tiff([0, 1024, 2048, 4095], 12),
        encode_tiff([65535, 49151, 32767, 0], 16, photometric=0),
        encode_tiff([255, 191, 127, 0], 8, photometric=0),
        GREYS.astype(np.float32) / 255,
    ],
    ids=["12 bits", "16 inverted", "8 inverted", "unit floats"],
)
def test_high_bit_depth_images_look_as_in_a_viewer(tmp_path, content):
    def write(path):
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            require("PIL.Image").fromarray(content).save(path)

    pixels, recorder = read_as_model_input(tmp_path, write, ".tif")
    assert pixels == pytest.approx(GREYS, abs=1) and not recorder.said("Warning")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (GREYS.astype(np.int32), "32-bit integers have no standard white"),
        (GREYS.astype(np.int32) * 257, "32-bit integers have no standard white"),
        (GREYS.astype(np.float32), "its floats reach 255, but white is 1"),
    ],
    ids=["int32", "wide int32", "floats"],
)
def test_an_image_whose_white_is_unknown_is_refused(tmp_path, values, message):
    with pytest.raises(DataError, match=f"1.tif .*{message}; save it with 8 or 16 bits"):
        read_as_model_input(tmp_path, require("PIL.Image").fromarray(values).save, ".tif")


def test_12_bits_in_a_png_of_16_get_a_warning(tmp_path):
    image = require("PIL.Image").fromarray((GREYS * 16).astype(np.uint16))
    assert read_as_model_input(tmp_path, image.save, ".png")[1].said("nearly black")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "expected"), [(0, [255, 0]), (255, [0, 255])])
def test_a_drawing_on_a_transparent_background_stays_visible(tmp_path, mode, ink, expected):
    pixels = np.full((2, 4, 4), ink, np.uint8)
    pixels[..., 3] = [0, 255, 0, 255]
    image = require("PIL.Image").fromarray(pixels).convert(mode)
    assert read_as_model_input(tmp_path, image.save, ".png")[0].tolist() == [expected * 2] * 2


def test_a_jpeg_is_rotated_despite_a_mistyped_exif_tag(tmp_path):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    top_is_white = np.repeat(np.uint8([255, 0]), 16 * 16).reshape(32, 16)
    image = require("PIL.Image").fromarray(top_is_white)
    pixels, _ = read_as_model_input(
        tmp_path, lambda path: image.save(path, exif=exif), ".jpg", (16, 32)
    )
    assert pixels[:, :14].max() < 9 and pixels[:, 18:].min() > 246


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "BMP"])
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_truncated_image_is_reported_before_training(tmp_path, split, image_format):
    for name in "train", "val":
        write_flower_folders(tmp_path / name, FLOWER_CLASSES)
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    require("PIL.Image").fromarray(noise).save(content := io.BytesIO(), image_format)
    (tmp_path / split / "rose" / f"cut.{image_format}").write_bytes(content.getvalue()[:-900])
    with pytest.raises(DataError, match=f"cut.{image_format} cannot be read"):
        flower_model().fit(
            Data.open(tmp_path, input_range="-1..1"),
            Settings(learning_rate=0.01, batch_size=1),
            recorder := Recorder(),
        )
    assert recorder.steps == 0


def test_a_huge_image_is_refused_with_the_limit(tmp_path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">II5B", 16320, 12240, 8, 2, 0, 0, 0))
    write_flower_folders(tmp_path, FLOWER_CLASSES)
    (tmp_path / "rose" / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(DataError, match=r"huge.png is above the limit of 178 megapixels; scale"):
        flower_model().fit(Data.open(tmp_path))
