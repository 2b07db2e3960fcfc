"""Images are converted to a model's channels, layout and scale."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, load
from onert_train.circle.flatbuffer import Table, Vector, serialize
from onert_train.graph.ir import Quantization
from onert_train.transforms.export import serialize_model
from tests.support import Recorder, assert_close, require, state_of

Image = require("PIL.Image")
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)


def identity_model(shape, dtype=None):
    """Return a model that outputs its input, which is quantized if there is a `dtype`."""
    b = GraphBuilder()
    y = b.op("RESHAPE", b.input(shape), list(shape))
    if dtype:
        for i in 0, y:
            b._tensors[i] = replace(
                b._tensors[i],
                dtype=np.dtype(dtype),
                quantization=Quantization(np.float32([0.5]), np.array([3])),
            )
    return b.build(y)


def save_as_dataset(tmp_path, image, name="p.png", input_range=None, **options):
    (tmp_path / "a").mkdir(exist_ok=True)
    image.save(tmp_path / "a" / name, **options)
    return Data.open(tmp_path, input_range=input_range)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1", "I;16"])
def test_any_pillow_mode_is_converted_to_the_models_channels(tmp_path, mode):
    image = (
        Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(PIXELS).convert(mode)
    )
    expected = PIXELS[..., :1].repeat(3, 2) if mode == "I;16" else np.asarray(image.convert("RGB"))
    data = save_as_dataset(tmp_path, image, "P.PNG", input_range="0..255")
    np.testing.assert_array_equal(identity_model((1, 4, 6, 3)).predict(data)[0][0], expected)
    np.testing.assert_array_equal(
        identity_model((1, 3, 4, 6)).predict(data)[0][0], expected.transpose(2, 0, 1)
    )
    assert identity_model((1, 9, 2, 1)).predict(data)[0].shape == (1, 9, 2, 1)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = save_as_dataset(
        tmp_path, Image.fromarray(np.rot90(PIXELS)), input_range="0..255", exif=exif
    )
    np.testing.assert_array_equal(identity_model((1, 4, 6, 3)).predict(data)[0][0], PIXELS)


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 0), ("int8", -128)])
def test_pixels_span_the_range_of_a_quantized_input(tmp_path, dtype, shift):
    (y,) = identity_model((1, 4, 6, 3), dtype).predict(
        save_as_dataset(tmp_path, Image.fromarray(PIXELS))
    )
    assert_close(y, (PIXELS[None].astype(int) + shift - 3) / 2)


def test_normalisation_from_the_metadata_is_used_and_reported(tmp_path):
    options = Table(
        children={0: Vector.from_values([100], "<f4"), 1: Vector.from_values([50], "<f4")}
    )
    unit = Table(children={1: options}).set(0, "B", 1)
    root = Table(children={3: [Table(children={2: [Table(children={4: [unit]})]})]})
    metadata = {"TFLITE_METADATA": b"".join(serialize(root, b"M001"))}
    (tmp_path / "m.circle").write_bytes(
        b"".join(serialize_model(state_of(identity_model((1, 4, 6, 3))), metadata))
    )
    model = load(tmp_path / "m.circle")
    recorder = Recorder()
    assert_close(
        model.predict(save_as_dataset(tmp_path, Image.fromarray(PIXELS)), None, recorder)[0],
        PIXELS[None] / 50 - 2,
    )
    assert recorder.said("mean 100, std 50")
    assert_close(model.predict(Data.open(tmp_path, input_std=255))[0], PIXELS[None] / 255)
