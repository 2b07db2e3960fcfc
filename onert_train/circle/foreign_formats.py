"""Names the model formats that cannot be loaded, each with the step that leads to one that can."""

from contextlib import suppress
from pathlib import Path

_FROM_PYTORCH = "Convert the model to TFLite with litert-torch, or to circle with Samsung's TICO"
_FROM_TENSORFLOW = "Convert it with tf.lite.TFLiteConverter"
_ONNX = "an ONNX model. Convert it to TFLite with onnx2tf, or to circle with ONE's one-import-onnx"

_FORMATS_BY_SUFFIXES = {
    (".onnx", ".ort"): _ONNX,
    (".pt", ".pth", ".ckpt"): (
        f"a PyTorch checkpoint. {_FROM_PYTORCH}; for a YOLO, run `yolo export format=tflite`"
    ),
    (".pte",): f"an ExecuTorch program. {_FROM_PYTORCH}",
    (".safetensors", ".gguf"): f"a file of weights without a graph. {_FROM_PYTORCH}",
    (".keras", ".h5", ".hdf5"): f"a Keras model. {_FROM_TENSORFLOW}",
    (".pb",): f"a TensorFlow graph. {_FROM_TENSORFLOW}",
    (".mlmodel", ".mlpackage"): "a Core ML model. Export its source model to TFLite",
    (".task",): "a MediaPipe task bundle. Unzip it, and give one of the .tflite files in it",
}
_LFS_POINTER = b"version https://git-lfs"


def describe_foreign_model(source: Path | bytes) -> str | None:
    """Return what a file is and how to convert it, if it is a model in a known other format."""
    if isinstance(source, bytes):
        return _describe_content(source)
    if source.is_file():
        with suppress(OSError), source.open("rb") as file:
            if description := _describe_content(file.read(len(_LFS_POINTER))):
                return description
    if (source / "saved_model.pb").is_file():
        return f"it is a TensorFlow SavedModel. {_FROM_TENSORFLOW}"
    for suffixes, description in _FORMATS_BY_SUFFIXES.items():
        if source.suffix.lower() in suffixes and source.exists():
            return f"it is {description}"
    return None


def _describe_content(beginning: bytes) -> str | None:
    if beginning.startswith(_LFS_POINTER):
        return "it is only a Git LFS pointer to a model. Run `git lfs pull`"
    # ONNX is a protobuf that begins with field 1, its version, and then names its producer.
    if beginning[:1] == b"\x08" and beginning[2:3] in (b"\x12", b"\x3a"):
        return f"it is {_ONNX}"
    return None
