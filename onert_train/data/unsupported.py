"""Names the data formats that are not read, each with the step that makes such data readable."""

from collections.abc import Iterable
from pathlib import Path

from ..errors import DataError
from .text_files import read_beginning

_EXPORT_BOXES = "Export it from your labelling tool as COCO, YOLO or Pascal VOC"
_SAVE_ARRAYS = "Save its arrays with numpy.savez(path, x=..., y=...)"

_FORMATS_BY_SUFFIXES = {
    (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"): ("an archive", "Unpack it"),
    (".xlsx", ".xls", ".ods"): ("a spreadsheet", "Save it as CSV"),
    (".parquet", ".arrow", ".feather"): ("an Apache Arrow table", "Save it as CSV or JSON Lines"),
    (".tfrecord", ".tfrecords", ".record"): ("a TFRecord file", _SAVE_ARRAYS),
    (".h5", ".hdf5"): ("an HDF5 file", _SAVE_ARRAYS),
    (".mat",): ("a MATLAB file", _SAVE_ARRAYS),
    (".pkl", ".pickle", ".pt", ".pth"): ("a pickle, which is never loaded", _SAVE_ARRAYS),
    (".mp4", ".mov", ".avi", ".mkv"): ("a video", "Save its frames as images"),
}

# Annotation formats, by words near the beginning of their files.
_MARKS_OF_FOLDER_FORMATS = {  # These are read, but only along with their folder.
    "LabelMe's JSON": ('"shapes"',),
    "CVAT's XML": ("<annotations>", "<version>"),
    "Edge Impulse's labels": ('"boundingBoxes"',),
}
_ANNOTATION_MARKS = {
    "Label Studio's JSON": ('"result"', '"from_name"'),
    "Create ML's JSON": ('"annotations"', '"coordinates"'),
    "the VGG Image Annotator's JSON": ('"shape_attributes"',),
    "a CSV table of boxes": ("xmin", "ymin"),
}
_ANNOTATION_SUFFIXES = (".json", ".xml", ".labels", ".csv")


def has_unsupported_suffix(path: Path) -> bool:
    return any(path.suffix.lower() in suffixes for suffixes in _FORMATS_BY_SUFFIXES)


def describe_unsupported(path: Path) -> str | None:
    """Return a message that names a file's format and the next step, if the format is known."""
    suffix = path.suffix.lower()
    for suffixes, (name, advice) in _FORMATS_BY_SUFFIXES.items():
        if suffix in suffixes:
            return f"{path} is {name}, which --data does not take. {advice}"
    return describe_unsupported_annotations(path)


def describe_unsupported_annotations(path: Path) -> str | None:
    if path.suffix.lower() not in _ANNOTATION_SUFFIXES:
        return None
    beginning = read_beginning(path)
    for name, marks in _MARKS_OF_FOLDER_FORMATS.items():
        if all(mark in beginning for mark in marks):
            return f"{path} is {name}. Give the folder with its images, to a detector or segmenter"
    for name, marks in _ANNOTATION_MARKS.items():
        if all(mark in beginning for mark in marks):
            return f"{path} is {name}, which is not read. {_EXPORT_BOXES}"
    return None


def require_no_unsupported_annotations(files: Iterable[Path]) -> None:
    for path in files:
        if message := describe_unsupported_annotations(path):
            raise DataError(message)
