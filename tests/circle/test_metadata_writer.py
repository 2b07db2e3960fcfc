"""Written TFLite metadata has what MediaPipe requires. benchmarks/runtimes.py runs it there."""

import io
import zipfile

import pytest

from onert_train import Data, Settings, load
from onert_train.circle import metadata_schema as meta
from onert_train.circle.flatbuffer import Table
from onert_train.circle.metadata_reader import parse_metadata_table
from onert_train.circle.metadata_schema import (
    SubgraphMetadataField,
    TensorMetadataField,
    UnionField,
)
from tests.builders.task_datasets import write_detection_dataset
from tests.builders.task_models import make_named_table, make_ssd, with_subgraph_metadata
from tests.builders.trained_classifiers import flower_images, write_flower_folders
from tests.number_types import convert_model
from tests.support import blobs, cnn, mlp, state_of

NEW_HEAD = Settings(num_classes="auto", epochs=0)


def read_tensor_tables(model, field):
    root = parse_metadata_table(state_of(load(model.to_bytes())).file)
    return root.tables(meta.ModelMetadataField.SUBGRAPHS)[0].tables(field)


def get_content_type(table):
    return table.table(TensorMetadataField.CONTENT).get(UnionField.TYPE, "B")


def test_a_uint8_classifier_without_metadata_gets_image_properties(tmp_path):
    model = convert_model(cnn(), "uint8", flower_images(["iris"])[0] / 127.5 - 1, "tflite")
    model.fit(write_flower_folders(tmp_path, ["iris", "rose"]), NEW_HEAD)
    (image,) = read_tensor_tables(model, SubgraphMetadataField.INPUTS)
    assert get_content_type(image) == meta.IMAGE
    properties = image.table(TensorMetadataField.CONTENT).table(UnionField.VALUE)
    assert properties.get(meta.IMAGE_COLOR_SPACE, "b") == meta.RGB


@pytest.mark.parametrize(
    ("is_from_tensorflow_2", "names"),
    [
        (False, ["location", "category", "score", "number of detections"]),
        (True, ["score", "location", "number of detections", "category"]),
    ],
)
def test_an_ssd_gets_its_output_names_and_box_properties(tmp_path, is_from_tensorflow_2, names):
    model = make_ssd(shares_heads=is_from_tensorflow_2)
    model.fit(write_detection_dataset(tmp_path, counts=[4]), NEW_HEAD)
    outputs = read_tensor_tables(model, SubgraphMetadataField.OUTPUTS)
    assert [table.text(TensorMetadataField.NAME) for table in outputs] == names
    assert get_content_type(outputs[names.index("location")]) == meta.BOUNDING_BOX


def test_a_new_head_drops_the_score_calibration():
    unit = Table(children={UnionField.VALUE: Table()})
    unit.set(UnionField.TYPE, "B", meta.CALIBRATION_UNIT)
    file = make_named_table("sigmoids.csv").set(meta.FileField.TYPE, "b", meta.SCORE_CALIBRATION)
    fields = {TensorMetadataField.PROCESS_UNITS: [unit], TensorMetadataField.FILES: [file]}
    subgraph = Table(children={SubgraphMetadataField.OUTPUTS: [make_named_table("y", fields)]})
    model = with_subgraph_metadata(mlp(), subgraph, {"sigmoids.csv": b"1,1,0\n" * 3})
    model.fit(Data(*blobs(classes=2), labels=["a", "b"]), NEW_HEAD)
    (output,) = read_tensor_tables(model, SubgraphMetadataField.OUTPUTS)
    assert not output.tables(TensorMetadataField.PROCESS_UNITS)
    assert zipfile.ZipFile(io.BytesIO(model.to_bytes())).namelist() == ["labels.txt"]
