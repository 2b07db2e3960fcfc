"""Label files that TFLITE_METADATA names, and metadata that is damaged."""

import io
import zipfile
from pathlib import Path

import numpy as np

from onert_train import Data, Settings
from onert_train.circle import metadata_schema as meta
from onert_train.circle.flatbuffer import Table, Vector, serialize
from onert_train.circle.metadata_schema import FileField, TensorMetadataField
from onert_train.transforms.export import serialize_model
from tests.circle.helpers import X, Y, append_text_files
from tests.support import Recorder, mlp, run_litert, state_of


def make_file_with_metadata(content):
    return b"".join(serialize_model(state_of(mlp()), {"TFLITE_METADATA": content}))


def make_file_with_labels(is_calibrated=False):
    """Return a model whose metadata names names.txt as labels, and scores.txt as calibration."""
    file_types = {"names.txt": meta.AXIS_LABELS}
    if is_calibrated:
        file_types["scores.txt"] = meta.SCORE_CALIBRATION
    files = [
        Table(children={FileField.NAME: Vector.from_text(name)}).set(FileField.TYPE, "b", file_type)
        for name, file_type in file_types.items()
    ]
    output = Table(children={TensorMetadataField.FILES: files})
    subgraph = Table(children={meta.SubgraphMetadataField.OUTPUTS: [output]})
    root = Table(children={meta.ModelMetadataField.SUBGRAPHS: [subgraph]})
    return make_file_with_metadata(b"".join(serialize(root, b"M001")))


def test_damaged_metadata_gives_a_warning_and_stays_in_the_file(cli):
    garbage = b"\xff" * 40
    Path("m.tflite").write_bytes(make_file_with_metadata(garbage))
    np.savez("d.npz", x=X, y=Y)
    commands = [
        ("predict", "m.tflite", "-o", "p.npy"),
        ("eval", "m.tflite"),
        ("m.tflite", "--learning-rate", 0.01, "--input-std", 2, "-o", "out.tflite"),
    ]
    for command in commands:
        result = cli(*command, "--data", "d.npz")
        assert "TFLITE_METADATA is damaged" in result.out + result.err
    assert garbage in Path("out.tflite").read_bytes()


def test_the_label_file_is_updated_for_a_new_head(load_bytes):
    content = append_text_files(
        make_file_with_labels(is_calibrated=True), names="a\nb\nc\n", other="x"
    )
    model = load_bytes(content)
    model.replace_head(2)
    recorder = Recorder()
    model.fit(Data(X, np.array(["dog", "cat"])[Y % 2]), Settings(learning_rate=0.1), recorder)
    archive = zipfile.ZipFile(io.BytesIO(model.to_bytes()))
    assert archive.read("names.txt") == b"cat\ndog\n"
    assert archive.read("other.txt") == b"x"
    assert recorder.said("other.txt stays as it is")
    assert "scores.txt" not in archive.namelist()
    assert run_litert(model.to_bytes(), [X])[0].shape == (60, 1, 2)


def test_class_names_map_to_outputs_by_the_label_file(load_bytes):
    model = load_bytes(append_text_files(make_file_with_labels(), names="zebra\nyak\nant\n"))
    x, y = X[Y > 0], Y[Y > 0]
    names = np.array(["zebra", "yak", "ant"])[y]
    assert model.evaluate(Data(x, names)).loss == model.evaluate(Data(x, y)).loss


def test_a_label_file_that_is_not_appended_is_named(load_bytes):
    recorder = Recorder()
    load_bytes(make_file_with_labels()).predict(X, None, recorder)
    assert recorder.said("names the label file names.txt, which is not appended")
