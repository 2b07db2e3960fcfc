"""Trains a model of each kind briefly, and checks that MediaPipe runs it with its new class names.

It needs the `mediapipe` package.
"""

import argparse
import io
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import mediapipe
import numpy as np
import soundfile
from mediapipe.tasks.metadata import metadata_schema_py_generated as meta
from mediapipe.tasks.metadata import object_detector_metadata_schema_py_generated as detector
from mediapipe.tasks.metadata import schema_py_generated as tflite
from mediapipe.tasks.python import audio, text, vision
from mediapipe.tasks.python.components.containers import AudioData
from PIL import Image

from onert_train import Data, Model, Settings, load

from . import reference_metrics
from .common import add_shared_option, read_banking77
from .jobs import DEEPLAB, SSD

SHORT_RUN = {"num_classes": "auto", "epochs": 1, "head_first": 3}
YAMNET_SAMPLE_RATE = 16000
YAMNET_WINDOW_LENGTH = 15600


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


def convert_to_model_maker_form(ssd: Path) -> Model:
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
    return load(content.getvalue())


def create_task(task_type: Any, options_type: type, model: Model, **options: object) -> Any:
    base_options = mediapipe.tasks.BaseOptions(model_asset_buffer=model.to_bytes())
    return task_type.create_from_options(options_type(base_options, **options))


def read_image(path: Path) -> mediapipe.Image:
    return mediapipe.Image(mediapipe.ImageFormat.SRGB, np.asarray(Image.open(path).convert("RGB")))


def check_detector(model: Model, root: Path) -> str:
    history = model.fit(root, Settings(num_classes="auto", epochs=3, head_first=5))
    options = {"max_results": 100, "score_threshold": 0.01}
    task = create_task(vision.ObjectDetector, vision.ObjectDetectorOptions, model, **options)

    def to_coco(detection: Any) -> reference_metrics.Detection:
        category = detection.categories[0]
        box = detection.bounding_box
        label = model.labels.index(category.category_name)
        return label, category.score, [box.origin_x, box.origin_y, box.width, box.height]

    images = reference_metrics.read_voc(root, "val", model.labels)
    results = [task.detect(read_image(path)) for path, _ in images]
    ap50, _ = reference_metrics.compute_coco_metrics(
        images, [list(map(to_coco, r.detections)) for r in results]
    )
    return f"AP50 {ap50:.3f}, and {history.after.metrics['ap50']:.3f} as reported"


def check_segmenter(model: Model, root: Path) -> str:
    model.fit(Data.open(root), Settings(**SHORT_RUN, train_last=1, augment=False))
    task = create_task(
        vision.ImageSegmenter, vision.ImageSegmenterOptions, model, output_category_mask=True
    )
    paths = sorted((root / "images").iterdir())[:10]
    matches = []
    for path, scores in zip(paths, model.predict(paths)[0], strict=True):
        mask = np.squeeze(task.segment(read_image(path)).category_mask.numpy_view())
        height, width = scores.shape[:2]
        resized = Image.fromarray(mask).resize((width, height), Image.Resampling.NEAREST)
        matches.append(np.asarray(resized) == scores.argmax(-1))
    return f"{np.mean(matches):.1%} of the pixels agree; names {task.labels}"


def compare_labels(mediapipe_results: Sequence[Any], model: Model, samples: object) -> str:
    """Count the samples for which MediaPipe and `predict` give the same best class."""
    expected = [r.classifications[0].categories[0].category_name for r in mediapipe_results]
    actual = [answers[0].label for answers in model.predict(samples).answers]
    num_equal = sum(a == b for a, b in zip(expected, actual, strict=True))
    return f"{num_equal} of {len(expected)} names agree"


def check_image_classifier(model: Model, root: Path) -> str:
    model.fit(root, Settings(**SHORT_RUN))
    task = create_task(vision.ImageClassifier, vision.ImageClassifierOptions, model)
    paths = sorted(root.glob("*/*"))
    return compare_labels([task.classify(read_image(path)) for path in paths], model, paths)


def check_audio_classifier(model: Model, root: Path, folder: Path) -> str:
    """Compare on the first window of each clip, which is saved in `folder` for `predict`."""
    model.fit(root, Settings(**SHORT_RUN))
    task = create_task(audio.AudioClassifier, audio.AudioClassifierOptions, model)
    results = []
    window_paths = []
    for index, path in enumerate(sorted(root.glob("val/*/*"))):
        window, _ = soundfile.read(path, YAMNET_WINDOW_LENGTH, dtype="float32")
        window_path = folder / f"{index}.wav"
        soundfile.write(window_path, window, YAMNET_SAMPLE_RATE, "FLOAT")
        window_paths.append(window_path)
        (result,) = task.classify(AudioData.create_from_array(window, YAMNET_SAMPLE_RATE))
        results.append(result)
    return compare_labels(results, model, window_paths)


def check_text_classifier(model: Model, shared: Path) -> str:
    model.fit(shared / "data/banking77/train.csv", Settings(num_classes="auto"))
    task = create_task(text.TextClassifier, text.TextClassifierOptions, model)
    questions = [question.strip() for question, _ in read_banking77(shared, "test")]
    return compare_labels([task.classify(question) for question in questions], model, questions)


def link_photo_classes(data: Path, root: Path) -> Path:
    """Make a dataset of three classes, each with 10 images from another dataset."""
    for source in "blood_cells_voc/JPEGImages", "white_cells_masks/images", "coco_sample/images":
        class_folder = root / source.split("_")[0]
        class_folder.mkdir(parents=True)
        for path in sorted((data / source).iterdir())[:10]:
            (class_folder / path.name).symlink_to(path.resolve())
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_option(parser)
    shared = parser.parse_args().shared
    models = shared / "models/public"
    data = shared / "data"
    with tempfile.TemporaryDirectory() as folder:
        photos = link_photo_classes(data, Path(folder, "photos"))
        mobilenet = load(next(models.glob("mobilenet_v1*")))
        print("Classifier:", check_image_classifier(mobilenet, photos))
        yamnet = load(models / "yamnet.tflite")
        print("Audio:", check_audio_classifier(yamnet, data / "esc10", Path(folder)))
    print("Text:", check_text_classifier(load(next(models.glob("*regex_tokenizer*"))), shared))
    print("Segmenter:", check_segmenter(load(models / DEEPLAB), data / "white_cells_masks"))
    blood = data / "blood_cells_voc"
    print("SSD:", check_detector(load(models / SSD), blood))
    model_maker_ssd = convert_to_model_maker_form(models / SSD)
    print("Anchors in the metadata:", check_detector(model_maker_ssd, blood))


if __name__ == "__main__":
    main()
