"""LabelMe: a JSON file for each image, with shapes in pixels.

A point is a keypoint, named by its label. It belongs to the shape with its `group_id`, or else to
the shape around it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....errors import DataError
from ....kernels.arrays import Array
from ...folders import filter_by_suffix
from ...text_files import read_beginning, read_text
from ..boxes import HIDDEN, VISIBLE, Box, BoxAnnotations, ImageBoxes
from ..folder import ImageFolder, ImageMatcher
from ..shapes import make_polygon, trace_ellipse, trace_line, trace_rectangle
from .boxes import BoxFormat, unify_spellings

_MARK = re.compile(r'"shapes"\s*:\s*\[|"imageData"\s*:')
_HIDDEN_FLAGS = ("occluded", "hidden", "invisible")
_UNNAMED_CLASS = "object"
_MARGIN = 0.1  # Of a box, relative to its size: a keypoint may lie this far outside.


class _Point(NamedTuple):
    name: str
    position: Array  # y and x.
    visibility: int
    group: object
    location: str


class _Object(NamedTuple):
    box: Box
    points: dict[str, _Point]


class LabelMeFormat(BoxFormat):
    """A folder with images and LabelMe's JSON files, at any depth."""

    def read_annotations(self, folder: ImageFolder) -> BoxAnnotations | None:
        matcher = ImageMatcher(folder, folder.input_images)
        objects: dict[Path, list[_Object]] = {}
        sizes = {}
        files = []
        keypoint_errors: list[str] = []
        for path in filter_by_suffix(folder.files, [".json"]):
            if not _MARK.search(read_beginning(path)):
                continue
            try:
                content = json.loads(read_text(path))
                image = matcher.find_for_file(path) or matcher.find_by_name(
                    content["imagePath"], str(path)
                )
                if image in objects:
                    raise DataError(f"{path} is the second annotation of {image}")
                objects[image] = _read_objects(path, content["shapes"], keypoint_errors)
                width, height = (content.get(key) or 0 for key in ("imageWidth", "imageHeight"))
                sizes[image] = float(width), float(height)
            except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
                raise DataError(f"{path} is not LabelMe's JSON ({error!r})") from None
            files.append(path)
        if not files:
            return None
        names = sorted({name for found in objects.values() for o in found for name in o.points})
        if all(map(str.isdecimal, names)):
            names.sort(key=int)
        by_image = {
            image: ImageBoxes([_add_keypoints(o, names) for o in found], sizes[image])
            for image, found in objects.items()
        }
        by_image, classes = unify_spellings(by_image)
        fault = next(iter(keypoint_errors), "")
        return BoxAnnotations(
            "LabelMe", by_image, files, classes, keypoint_names=names, keypoint_error=fault
        )


def _read_objects(
    path: Path, shapes: Sequence[Mapping[str, Any]], keypoint_errors: list[str]
) -> list[_Object]:
    """Return a file's objects. A fault in their points is added to `keypoint_errors`."""
    objects = []
    by_group: dict[object, _Object] = {}
    points = []
    for number, shape in enumerate(shapes):
        location = f"{path}, shapes[{number}]"
        name = str(shape["label"]).strip()
        coordinates = np.array(shape["points"], float).reshape(-1, 2)
        if not (name and len(coordinates) and np.isfinite(coordinates).all()):
            raise DataError(f"{location} needs a label and finite points")
        group = shape.get("group_id")
        kind = shape.get("shape_type") or "polygon"
        if kind == "point":
            flags = {
                flag.casefold() for flag, is_set in (shape.get("flags") or {}).items() if is_set
            }
            visibility = HIDDEN if flags.intersection(_HIDDEN_FLAGS) else VISIBLE
            points.append(
                _Point(name.casefold(), coordinates[0, ::-1], visibility, group, location)
            )
        else:
            box = make_polygon(name, _trace(kind, coordinates, location), location)
            objects.append(_Object(box, {}))
            if group is not None:
                by_group.setdefault(group, objects[-1])

    loose: dict[object, dict[str, _Point]] = {}
    for point in points:
        try:
            owner = by_group.get(point.group) or _find_owner(point, objects)
            _add_point(owner.points if owner else loose.setdefault(point.group, {}), point)
        except DataError as error:
            keypoint_errors.append(str(error))
    return objects + [_enclose(group) for group in loose.values()]


def _trace(kind: str, points: Array, location: str) -> Array:
    """Return a shape as a polygon."""
    if kind == "rectangle":
        return trace_rectangle(np.array([points.min(axis=0), points.max(axis=0)]))
    if kind == "circle":
        return trace_ellipse(points[0], np.linalg.norm(points[-1:] - points[0], axis=1))
    if kind in ("line", "linestrip") and len(points) > 1:
        return trace_line(points)
    if kind in ("polygon", "oriented_rectangle", "rotation") and len(points) > 2:
        return points
    raise DataError(f"{location} is a {kind} of {len(points)} points; draw it as a polygon")


def _find_owner(point: _Point, objects: Sequence[_Object]) -> _Object | None:
    """Return the object around a point that has no keypoint of that name yet."""
    candidates = []
    for candidate in objects:
        start, stop = np.reshape(candidate.box.corners, (2, 2))
        is_near = (
            abs(point.position - (start + stop) / 2) <= (0.5 + _MARGIN) * (stop - start)
        ).all()
        if is_near and point.name not in candidate.points:
            candidates.append(candidate)
    if len(candidates) > 1:
        raise DataError(f"{point.location} lies in several shapes; give it its shape's group_id")
    if objects and not candidates and point.group is None:
        raise DataError(f"{point.location} lies in no shape that lacks it; give it a group_id")
    return candidates[0] if candidates else None


def _add_point(points: dict[str, _Point], point: _Point) -> None:
    if points.setdefault(point.name, point) is not point:
        raise DataError(
            f"{point.location} is its object's second '{point.name}'; give each object a group_id"
        )


def _enclose(points: dict[str, _Point]) -> _Object:
    """Return an object for keypoints that have no shape around them."""
    positions = np.array([point.position for point in points.values()])
    margin = max(_MARGIN * np.ptp(positions, axis=0).max(), 1)
    corners = [*(positions.min(axis=0) - margin), *(positions.max(axis=0) + margin)]
    return _Object(Box(_UNNAMED_CLASS, corners, next(iter(points.values())).location), points)


def _add_keypoints(found: _Object, names: Sequence[str]) -> Box:
    keypoints = np.zeros((len(names), 3))
    for row, name in zip(keypoints, names, strict=True):
        if point := found.points.get(name):
            row[:] = *point.position, point.visibility
    return found.box._replace(keypoints=keypoints)
