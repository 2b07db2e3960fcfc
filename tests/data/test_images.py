import shutil
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, load
from onert_train.circle.tree import Table, Vector, serialize
from onert_train.data.given import contents_of
from onert_train.edits.export import serialized
from onert_train.graph.ir import Quantization
from onert_train.model import state_of
from tests.support import Recorder, assert_close, cnn, require

Image = require("PIL.Image")
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)


def identity(shape, dtype=None):
    b = GraphBuilder()
    y = b.op("RESHAPE", b.input(shape), list(shape))
    for i in (0, y) if dtype else ():
        b._tensors[i] = replace(
            b._tensors[i],
            dtype=np.dtype(dtype),
            quantization=Quantization(np.float32([0.5]), np.array([3])),
        )
    return b.build(y)


def folder_with(tmp_path, image, name="p.png", **options):
    (tmp_path / "a").mkdir(exist_ok=True)
    image.save(tmp_path / "a" / name, **options)
    return Data.open(tmp_path)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1", "I;16"])
def test_modes_become_the_models_channels(tmp_path, mode):
    image = (
        Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(PIXELS).convert(mode)
    )
    expected = PIXELS[..., :1].repeat(3, 2) if mode == "I;16" else np.asarray(image.convert("RGB"))
    data = folder_with(tmp_path, image, "P.PNG")
    np.testing.assert_array_equal(identity((1, 4, 6, 3)).predict(data)[0][0], expected)
    np.testing.assert_array_equal(
        identity((1, 3, 4, 6)).predict(data)[0][0], expected.transpose(2, 0, 1)
    )
    assert identity((1, 9, 2, 1)).predict(data)[0].shape == (1, 9, 2, 1)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = folder_with(tmp_path, Image.fromarray(np.rot90(PIXELS)), exif=exif)
    np.testing.assert_array_equal(identity((1, 4, 6, 3)).predict(data)[0][0], PIXELS)


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 0), ("int8", -128)])
def test_pixels_span_a_quantized_input(tmp_path, dtype, shift):
    (y,) = identity((1, 4, 6, 3), dtype).predict(folder_with(tmp_path, Image.fromarray(PIXELS)))
    assert_close(y, (PIXELS[None].astype(int) + shift - 3) / 2)


def test_the_metadatas_normalisation_is_used_and_announced(tmp_path):
    options = Table(children={0: Vector.of([100], "<f4"), 1: Vector.of([50], "<f4")})
    unit = Table(children={1: options}).set(0, "B", 1)
    root = Table(children={3: [Table(children={2: [Table(children={4: [unit]})]})]})
    metadata = {"TFLITE_METADATA": b"".join(serialize(root, b"M001"))}
    (tmp_path / "m.circle").write_bytes(
        b"".join(serialized(state_of(identity((1, 4, 6, 3))), metadata))
    )
    model, notes = load(tmp_path / "m.circle"), Recorder()
    assert_close(
        model.predict(folder_with(tmp_path, Image.fromarray(PIXELS)), None, notes)[0],
        PIXELS[None] / 50 - 2,
    )
    assert notes.said("mean 100, std 50")
    assert_close(model.predict(Data.open(tmp_path, input_std=255))[0], PIXELS[None] / 255)


@pytest.fixture
def photos(tmp_path):
    for channel, name in enumerate(["red", "green", "blue"]):
        (tmp_path / name / ".thumbnails").mkdir(parents=True)
        for stray in ".DS_Store", "Thumbs.db", "._0.jpg", ".thumbnails/0.jpg":
            (tmp_path / name / stray).write_bytes(b"\0")
        for i in range(8):
            pixels = np.roll(PIXELS, i, 1) // 4
            pixels[..., channel] += 150
            Image.fromarray(pixels).resize((30 + i, 20)).save(tmp_path / name / f"{i}.jpg")
    return tmp_path


def test_a_folder_trains_with_sorted_classes_and_repeatable_augmentation(photos):
    def trained(**settings):
        model, notes = cnn(), Recorder()
        history = model.fit(
            Data.open(photos, input_std=255),
            Settings(learning_rate=0.01, epochs=8, batch_size=8, **settings),
            notes,
        )
        assert notes.said("0 blue, 1 green, 2 red")
        assert history.epochs[-1].accuracy == 1
        return model.to_bytes()

    assert trained(flip=True, crop=True) == trained(flip=True, crop=True)
    assert len({trained(), trained(flip=True), trained(crop=True)}) == 3


def test_a_damaged_picture_or_an_empty_class_is_named(photos):
    (photos / "red" / "3.jpg").write_bytes(b"not a picture")
    with pytest.raises(DataError, match=r"3\.jpg cannot be read"):
        cnn().fit(Data.open(photos))
    (photos / "empty").mkdir()
    with pytest.raises(DataError, match="empty has no pictures"):
        cnn().fit(Data.open(photos))


@pytest.mark.parametrize(
    "parts", ["train test", "Training Testing", "train_set validation", "seg_train seg_test"]
)
def test_train_and_test_folders_are_not_classes(photos, tmp_path_factory, parts):
    folder, notes = tmp_path_factory.mktemp("split"), Recorder()
    for part in parts.split():
        shutil.copytree(photos, folder / part)
    info = cnn().fit(Data.open(folder), Settings(epochs=0), notes).info
    assert (info.samples, info.validation_samples) == (24, 24)
    assert notes.said("0 blue, 1 green, 2 red")


def test_folders_have_one_order_and_spelling_on_every_system(tmp_path):
    for name in "e\u0301clair", "Zebra", "apple", "fig":
        (tmp_path / name).mkdir()
        require("PIL.Image").new("RGB", (4, 4)).save(tmp_path / name / "1.png")
    (_, labels), *_ = contents_of(Data.open(tmp_path)).targets
    assert labels.whole().tolist() == ["Zebra", "apple", "fig", "\u00e9clair"]
