"""The class names and task that Ultralytics appends to a model, as JSON or a Python literal."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_FILE_NAMES = ("metadata.json", "temp_meta.txt", "tflite_ultralytics_metadata.json")
_MAX_FILE_BYTES = 1 << 20


# Ultralytics' own names for its tasks.
BOXES_TASK = "detect"
CLASSES_TASK = "classify"
MASKS_TASK = "segment"
ORIENTED_BOXES_TASK = "obb"
POSES_TASK = "pose"


def _parse_files(attachments: Mapping[str, bytes]) -> dict[str, dict[str, Any]]:
    """Return each Ultralytics metadata file that can be parsed and has class names, by name."""
    files = {}
    for name, content in attachments.items():
        if name.casefold() not in _FILE_NAMES or len(content) >= _MAX_FILE_BYTES:
            continue
        parse = json.loads if name.endswith(".json") else ast.literal_eval
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            metadata = parse(content.decode())
            if isinstance(metadata["names"], dict):
                files[name] = metadata
    return files


def read_class_names(attachments: Mapping[str, bytes]) -> dict[str, list[str]]:
    """Return the class names in each Ultralytics metadata file, by file name."""
    return {
        name: list(map(str, metadata["names"].values()))
        for name, metadata in _parse_files(attachments).items()
    }


def read_task(attachments: Mapping[str, bytes]) -> str | None:
    """Return the task that Ultralytics exported the model for, such as "detect" or "pose"."""
    for metadata in _parse_files(attachments).values():
        return str(metadata.get("task", BOXES_TASK))
    return None


def replace_class_names(
    attachments: Mapping[str, bytes], class_names: Sequence[str]
) -> dict[str, bytes]:
    """Return the Ultralytics metadata files among `attachments`, with new class names."""
    return _replace_fields(attachments, names=dict(enumerate(class_names)))


def replace_image_size(attachments: Mapping[str, bytes], size: Sequence[int]) -> dict[str, bytes]:
    """Return the Ultralytics metadata files among `attachments`, with a new height and width."""
    return _replace_fields(attachments, imgsz=list(size))


def replace_keypoints(
    attachments: Mapping[str, bytes], shape: Sequence[int], names: Sequence[str]
) -> dict[str, bytes]:
    """Return the Ultralytics metadata files among `attachments`, with other keypoints."""
    num_classes = max(map(len, read_class_names(attachments).values()), default=0)
    by_class = {index: list(names) for index in range(num_classes)}
    return _replace_fields(attachments, kpt_shape=list(shape), kpt_names=by_class)


def mark_end_to_end(attachments: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the metadata files with the flag that early end-to-end exports lack."""
    return _replace_fields(attachments, end2end=True)


def make_pose_metadata(
    class_names: Sequence[str], image_size: Sequence[int], stride: int
) -> dict[str, bytes]:
    """Return the file without which Ultralytics would take a pose model for a plain detector."""
    metadata = {
        "task": POSES_TASK,
        "stride": stride,
        "batch": 1,
        "imgsz": list(image_size),
        "names": dict(enumerate(class_names)),
    }
    return {_FILE_NAMES[0]: json.dumps(metadata).encode()}


def _replace_fields(attachments: Mapping[str, bytes], **fields: object) -> dict[str, bytes]:
    files = {}
    for name, metadata in _parse_files(attachments).items():
        updated = metadata | fields
        text = json.dumps(updated) if name.endswith(".json") else repr(updated)
        files[name] = text.encode()
    return files
