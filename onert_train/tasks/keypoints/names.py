"""The names of keypoints: matching the data's to the model's, and pairing left with right."""

import re
from collections.abc import Sequence

from ...circle.metadata_reader import has_class_names
from ...data.columns import Column
from ...data.image.boxes import BoxColumn
from ...errors import DataError
from ..outputs.class_names import format_list

COCO_KEYPOINTS = (
    "nose",
    *(
        f"{side}_{part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)

_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def _normalize(name: str) -> str:
    return re.sub(r"[ _-]+", "_", name.casefold())


def find_flip_indices(names: Sequence[str]) -> list[int]:
    """Return the keypoint that each becomes in a mirror image, or nothing unless names show it."""
    normalized = list(map(_normalize, names))
    mirrored = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in normalized]
    if mirrored == normalized or sorted(mirrored) != sorted(normalized):
        return []
    return list(map(normalized.index, mirrored))


def are_same_keypoints(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether two lists have the same names, in any order and spelling."""
    return sorted(map(_normalize, first)) == sorted(map(_normalize, second))


def require_keypoints(column: Column | None) -> BoxColumn:
    """Return the targets, unless they have no keypoints or faulty ones."""
    if isinstance(column, BoxColumn) and column.keypoint_error:
        raise DataError(column.keypoint_error)
    if not (isinstance(column, BoxColumn) and column.keypoint_names):
        raise DataError(
            "a keypoint model needs --data with keypoints: a folder of images with YOLO's labels "
            "and `kpt_shape` in data.yaml, with COCO's JSON, or with LabelMe's points"
        )
    return column


def match_keypoints(boxes: BoxColumn, model_names: Sequence[str]) -> list[int]:
    """Return the data's index of each of the model's keypoints: by name, or else in order."""
    data_names = list(map(_normalize, boxes.keypoint_names))
    are_named = has_class_names(data_names) and has_class_names(model_names)
    if are_named and are_same_keypoints(data_names, model_names):
        return [data_names.index(_normalize(name)) for name in model_names]
    if are_named or len(data_names) != len(model_names):
        raise DataError(
            f"{boxes.origin} has {len(data_names)} keypoints ({format_list(data_names)}), but the "
            f"model has {len(model_names)} ({format_list(model_names)}). Correct any misspelled "
            "name, or give --num-keypoints auto"
        )
    return list(range(len(model_names)))
