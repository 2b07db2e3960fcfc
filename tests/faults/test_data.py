"""Data is read as its author meant it, or the doubt is named."""

import io
import os
import struct
import zlib

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings
from onert_train.data.tables import read_table
from tests.faults.material import FIVE, blob_model, flower_model, write_folders
from tests.support import Recorder, blobs, cnn, needs_linux, require

ROWS = [[0.5, 2.25, -1.0, 1], [1.5, 0.75, 3.0, 0], [2.5, 0.25, 1.0, 1], [0.25, 4.0, 1.5, 0]]


def csv_text(header, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in ([header] if header else []) + rows)


def table(tmp_path, text, column=None, encoding="utf-8"):
    (tmp_path / "t.csv").write_text(text, encoding)
    return np.column_stack([part.array for part in read_table(tmp_path / "t.csv", column)]).tolist()


@pytest.mark.parametrize(
    ("header", "message"), [("F,label,e,d,c,b,a", None), ("x,label,e,d,c,b,a", "cannot be matched")]
)
def test_validation_columns_match_by_name(tmp_path, header, message):
    x, y = blobs()
    parts = {"a,b,c,d,e,f,label": np.c_[x, y], header: np.c_[x[:, 5], y, x[:, 4::-1]]}
    for name, (titles, values) in zip("tv", parts.items(), strict=True):
        np.savetxt(tmp_path / f"{name}.csv", values, delimiter=",", header=titles, comments="")
    data = Data.open(tmp_path / "t.csv", validation=Data.open(tmp_path / "v.csv"))
    if message:
        with pytest.raises(DataError, match=message):
            blob_model().fit(data)
    else:
        assert blob_model().fit(data).before.loss == pytest.approx(
            blob_model().evaluate(Data(x, y)).loss
        )


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ([0, 1, 2, 0], None),
        ([0, 1, 2, 3], None),
        ([400, 450, 500, "fruit"], "ab"),
        ([999.5, 987.1, 702.3, "kind"], "ab"),
    ],
)
def test_a_header_of_numbers_is_doubted(tmp_path, header, labels):
    rows = [[*row[:3], labels[row[3]] if labels else row[3]] for row in ROWS]
    with pytest.raises(DataError, match=r"line 1 .* may be a header"):
        table(tmp_path, csv_text(header, rows), -1)
    assert len(table(tmp_path, csv_text([*header[:3], "label"], rows))) == 4


def test_samples_that_count_are_no_header(tmp_path):
    rows = [[0, 1, 1], [0, 0, 0], [1, 0, 1], [1, 1, 0]]
    assert table(tmp_path, csv_text(None, rows), -1) == rows


@pytest.mark.parametrize(
    ("header", "index", "column"),
    [
        (["", "a", "b", "c", "label"], range(4), None),
        (["Unnamed: 0", "a", "b", "c", "label"], [7, 3, 9, 1], None),
        (['""', '"a"', '"b"', '"c"', '"y"'], ['"1"', '"2"', '"3"', '"4"'], "y"),
        (["a", "b", "c", "label"], ["Mazda", "Fiat", "Volvo", "Lotus"], None),
        (["", 0, 1, 2, 3], range(4), -1),
    ],
)
def test_an_index_column_is_no_feature(tmp_path, header, index, column):
    rows = [[name, *row] for name, row in zip(index, ROWS, strict=True)]
    assert table(tmp_path, csv_text(header, rows), column) == ROWS


def test_a_named_column_too_many_is_pointed_out(tmp_path):
    x, y = blobs()
    np.savetxt(
        tmp_path / "t.csv", np.c_[range(60), x, y], header="id a b c d e f label", comments=""
    )
    with pytest.raises(DataError, match="count as features: id, a"):
        blob_model().evaluate(Data.open(tmp_path / "t.csv"))


def test_excels_code_page_is_harmless_in_a_header_and_named_in_a_label(tmp_path):
    header = ["°C", "µm", "c", "label"]
    assert table(tmp_path, csv_text(header, ROWS), encoding="cp1252") == ROWS
    with pytest.raises(DataError, match=r"line 2 .* not UTF-8"):
        table(tmp_path, csv_text(header, [[1, 2, 3, "café"]]), encoding="cp1252")


@pytest.mark.parametrize("form", ["{part}/{side}", "set/{part}/{side}", "{part}/{side}_{part}"])
@pytest.mark.parametrize("is_archive", [True, False])
def test_parts_in_folders_are_parts(tmp_path, form, is_archive):
    parts = {"train": blobs(60), "test": blobs(9)}
    arrays = {
        form.format(part=p, side=s): a for p in parts for s, a in zip("xy", parts[p], strict=True)
    }
    np.savez(path := tmp_path / "d.npz", **arrays)
    for name, array in {} if is_archive else arrays.items():
        (file := tmp_path / f"{name}.npy").parent.mkdir(parents=True, exist_ok=True)
        np.save(file, array)
        path = file.parents[1]
    info = blob_model().fit(Data.open(path), Settings(epochs=0)).info
    assert (info.samples, info.validation_samples) == (60, 9)


def test_a_test_part_never_stands_in_for_an_unknown_training_part(tmp_path):
    x, y = blobs()
    np.savez(tmp_path / "d.npz", images=x, classes=y, x_test=x, y_test=y)
    with pytest.raises(DataError, match="needs x and y"):
        blob_model().fit(Data.open(tmp_path / "d.npz"))


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("drawing.svg", b"<svg/>", "a single picture"),
        ("x.pdf", b"%PDF", "a .pdf file"),
        ("t.xlsx", b"PK\5\6" + bytes(18), "as CSV"),
    ],
)
def test_a_file_that_is_no_data_set_is_named(cli, project, name, content, what):
    (project / name).write_bytes(content)
    error = cli("m.tflite", "--data", name, status=1).err
    assert what in error and "--data takes" in error and "damaged" not in error


def seen(tmp_path, write, suffix, shape=(2, 4)):
    """What a model with one channel gets of a picture, and the notes."""
    (tmp_path / "a").mkdir()
    write(tmp_path / "a" / f"1{suffix}")
    b, notes = GraphBuilder(), Recorder()
    model = b.build(b.op("ABS", b.input((1, *shape, 1))))
    return model.predict(Data.open(tmp_path), observer=notes)[0][0, ..., 0], notes


def tiff(samples, bits, photometric=1):
    """One row twice, in a depth that Pillow cannot write."""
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


GREYS = np.array([[0, 64, 128, 255]] * 2)


@pytest.mark.parametrize(
    ("content", "warns"),
    [
        (tiff([0, 1024, 2048, 4095], 12), False),
        (tiff([65535, 49151, 32767, 0], 16, photometric=0), False),
        (tiff([255, 191, 127, 0], 8, photometric=0), False),
        (GREYS.astype(np.int32), True),
        (GREYS.astype(np.int32) * 257, True),
        (GREYS.astype(np.float32) / 255, True),
        (GREYS.astype(np.float32), True),
    ],
    ids=["12 bits", "16 inverted", "8 inverted", "int32", "wide int32", "unit floats", "floats"],
)
def test_deep_pictures_look_as_in_a_viewer(tmp_path, content, warns):
    def write(path):
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            require("PIL.Image").fromarray(content).save(path)

    pixels, notes = seen(tmp_path, write, ".tif")
    assert pixels == pytest.approx(GREYS, abs=1) and notes.said("no standard white") == warns


def test_12_bits_in_a_png_of_16_get_a_warning(tmp_path):
    picture = require("PIL.Image").fromarray((GREYS * 16).astype(np.uint16))
    assert seen(tmp_path, picture.save, ".png")[1].said("nearly black")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "expected"), [(0, [255, 0]), (255, [0, 255])])
def test_ink_on_a_transparent_ground_shows(tmp_path, mode, ink, expected):
    pixels = np.full((2, 4, 4), ink, np.uint8)
    pixels[..., 3] = [0, 255, 0, 255]
    picture = require("PIL.Image").fromarray(pixels).convert(mode)
    assert seen(tmp_path, picture.save, ".png")[0].tolist() == [expected * 2] * 2


def test_a_rotated_jpeg_with_a_mistyped_tag(tmp_path):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    top_is_white = np.repeat(np.uint8([255, 0]), 16 * 16).reshape(32, 16)
    picture = require("PIL.Image").fromarray(top_is_white)
    pixels, _ = seen(tmp_path, lambda path: picture.save(path, exif=exif), ".jpg", (16, 32))
    assert pixels[:, :14].max() < 9 and pixels[:, 18:].min() > 246


@needs_linux
def test_a_class_folder_whose_name_is_not_utf_8(cli, tmp_path):
    cnn().save("m.tflite")
    write_folders(
        tmp_path / "photos", {os.fsdecode(b"caf\xe9"): "rose", os.fsdecode(b"caf\xe8"): "iris"}
    )
    more = ["--num-classes", "auto", "--validation-split", 0.2, "--report", "r.json"]
    cli("m.tflite", "--data", "photos", *more, "-o", "out.tflite")
    assert "accuracy 100.00%" in cli("eval", "out.tflite", "--data", "photos").out


@pytest.mark.parametrize("form", ["JPEG", "PNG", "BMP"])
@pytest.mark.parametrize("part", ["train", "val"])
def test_a_cut_off_picture_is_named_before_training(tmp_path, part, form):
    for name in "train", "val":
        write_folders(tmp_path / name, FIVE)
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    require("PIL.Image").fromarray(noise).save(content := io.BytesIO(), form)
    (tmp_path / part / "rose" / f"cut.{form}").write_bytes(content.getvalue()[:-900])
    with pytest.raises(DataError, match=f"cut.{form} cannot be read"):
        flower_model().fit(
            Data.open(tmp_path), Settings(learning_rate=0.01, batch_size=1), notes := Recorder()
        )
    assert notes.steps == 0


def test_a_huge_photo_is_refused_with_the_limit(tmp_path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">II5B", 16320, 12240, 8, 2, 0, 0, 0))
    write_folders(tmp_path, FIVE)
    (tmp_path / "rose" / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(DataError, match=r"huge.png is above the limit of 178 megapixels; scale"):
        flower_model().fit(Data.open(tmp_path))
