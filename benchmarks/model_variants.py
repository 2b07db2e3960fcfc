"""Published models in other forms that users have: without metadata, or from another exporter.

It needs the `mediapipe` package, whose schemas build them.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import flatbuffers
import litert_lm_builder
import numpy as np
from mediapipe.tasks.metadata import metadata_schema_py_generated as meta
from mediapipe.tasks.metadata import object_detector_metadata_schema_py_generated as detector
from mediapipe.tasks.metadata import schema_py_generated as tflite

from onert_train import load


def make_table(table_type: type, **fields: object) -> Any:
    """Return a table of the flatbuffers object API, whose constructors take no arguments."""
    table = table_type()
    for name, value in fields.items():
        setattr(table, name, value)
    return table


def serialize(table: Any, file_identifier: bytes) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(table.Pack(builder), file_identifier)
    return bytes(builder.Output())


def serialize_detector_options(anchors: np.ndarray) -> bytes:
    """Return MediaPipe's DETECTOR_METADATA for the COCO SSD, with these anchors."""
    fixed_anchors = [
        make_table(detector.FixedAnchorT, yCenter=y, xCenter=x, height=height, width=width)
        for y, x, height, width in anchors
    ]
    schema = make_table(detector.FixedAnchorsSchemaT, anchors=fixed_anchors)
    decoding = make_table(
        detector.TensorsDecodingOptionsT,
        applyExponentialOnBoxSize=True,
        xScale=10,
        yScale=10,
        wScale=5,
        hScale=5,
        numClasses=91,
        numBoxes=len(anchors),
        numCoords=4,
        numValuesPerKeypoint=2,
    )
    options = make_table(
        detector.ObjectDetectorOptionsT,
        ssdAnchorsOptions=make_table(detector.SsdAnchorsOptionsT, fixedAnchorsSchema=schema),
        tensorsDecodingOptions=decoding,
    )
    return serialize(options, b"V001")


def convert_to_model_maker_form(ssd: Path) -> bytes:
    """Return the SSD as Model Maker exports its detectors, built with MediaPipe's own schemas.

    That is in float32, with raw boxes and scores as outputs, anchors in the metadata, and a class
    for the background.
    """
    source = load(ssd)
    source.dequantize()
    model = tflite.ModelT.InitFromPackedBuf(source.to_bytes())
    graph = model.subgraphs[0]
    postprocess = graph.operators.pop()
    boxes, scores, anchors_index = postprocess.inputs
    graph.outputs = [boxes, scores]
    model.operatorCodes = [
        tflite.OperatorCodeT() if code.customCode else code for code in model.operatorCodes
    ]
    anchors = model.buffers[graph.tensors[anchors_index].buffer].data.view(np.float32)

    metadata_buffer = model.buffers[model.metadata[0].buffer]
    metadata = meta.ModelMetadataT.InitFromPackedBuf(metadata_buffer.data.tobytes())
    subgraph = metadata.subgraphMetadata[0]
    location, category, score, _ = subgraph.outputTensorMetadata
    score.associatedFiles = category.associatedFiles
    score.associatedFiles[0].type = meta.AssociatedFileType.TENSOR_AXIS_LABELS
    subgraph.outputTensorMetadata = [location, score]
    subgraph.outputTensorGroups = None
    options = list(serialize_detector_options(anchors.reshape(-1, 4)))
    subgraph.customMetadata = [
        make_table(meta.CustomMetadataT, name="DETECTOR_METADATA", data=options)
    ]
    metadata_buffer.data = np.frombuffer(serialize(metadata, b"M001"), np.uint8)

    content = io.BytesIO(serialize(model, b"TFL3"))
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("labelmap.txt", "\n".join(["background", *source.labels]))
    return content.getvalue()


def strip_metadata(path: Path) -> bytes:
    """Return a model without its TFLite metadata and the files that are appended to it."""
    model = tflite.ModelT.InitFromPackedBuf(path.read_bytes())
    model.metadata = [entry for entry in model.metadata or [] if entry.name != b"TFLITE_METADATA"]
    return serialize(model, b"TFL3")


def give_float_input(path: Path) -> bytes:
    """Return a model that begins with Quantize, with the float input of Ultralytics' exports."""
    model = tflite.ModelT.InitFromPackedBuf(path.read_bytes())
    graph = model.subgraphs[0]
    tensor = graph.tensors[graph.inputs[0]]
    tensor.type = tflite.TensorType.FLOAT32
    tensor.quantization = None
    return serialize(model, b"TFL3")


def add_ultralytics_metadata(content: bytes, task: str, size: int, num_classes: int) -> bytes:
    """Return a model with the `metadata.json` that Ultralytics appends to its exports."""
    metadata = {
        "author": "Ultralytics",
        "task": task,
        "stride": 32,
        "batch": 1,
        "imgsz": [size, size],
        "names": {index: f"class{index}" for index in range(num_classes)},
    }
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("metadata.json", json.dumps(metadata))
    return file.getvalue()


def replace_chat_template(bundle_path: Path, template: str, folder: Path) -> Path:
    """Write a copy of a LiteRT-LM bundle with another chat template, and return its path."""
    template_path = folder / "template.jinja"
    template_path.write_text(template)
    parts = litert_lm_builder.unpack(str(bundle_path), str(folder / "parts"))
    return Path(litert_lm_builder.pack(parts, str(folder / bundle_path.name), str(template_path)))
