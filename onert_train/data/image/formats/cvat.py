"""CVAT for images 1.1: one XML file for a task, with the shapes of each image in pixels."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ....errors import DataError
from ....kernels.arrays import Array
from ...base import LeftOut
from ...folders import filter_by_suffix
from ...splits import FilesBySplit, find_split
from ...text_files import read_beginning, read_text
from ..boxes import Box, BoxAnnotations, ImageBoxes
from ..folder import ImageFolder, ImageMatcher
from ..shapes import make_polygon, trace_ellipse, trace_line, trace_rectangle
from .boxes import BoxFormat
from .xml_files import parse_xml

_SHAPES = ("box", "polygon", "polyline", "ellipse")
_UNUSED_SHAPES = ("tag", "points", "skeleton")  # They mark no area.


class CvatFormat(BoxFormat):
    """A folder with images and CVAT's XML files, at any depth."""

    def read_annotations(self, folder: ImageFolder) -> BoxAnnotations | None:
        xml_files = filter_by_suffix(folder.files, [".xml"])
        files = [path for path in xml_files if "<annotations>" in read_beginning(path)]
        if not files:
            return None
        matcher = ImageMatcher(folder, folder.input_images)
        by_image: dict[Path, ImageBoxes] = {}
        splits: FilesBySplit = {}
        declared: list[str] = []
        left_out = []
        for path in files:
            root = parse_xml(path, read_text(path))
            if root.find("track") is not None:
                raise DataError(f"{path} has a video's tracks; export it as CVAT for images 1.1")
            declared += [(name.text or "").strip() for name in root.findall(".//labels/label/name")]
            file_split = find_split(*folder.get_folder_names(path), path.stem)
            for element in root.findall("image"):
                location = f"{path}, line {element.get('line')}"
                split = find_split(element.get("subset", "")) or file_split
                image = matcher.find_by_name(element.get("name", ""), location, split)
                if image in by_image:
                    raise DataError(f"{location} is the second annotation of {image}")
                by_image[image] = _read_image(path, element)
                splits.setdefault(split, []).append(image)
            for tag in _UNUSED_SHAPES:
                if count := len(root.findall(f"image/{tag}")):
                    left_out.append(LeftOut(f"{path} has {count:,} <{tag}>, which are not used"))
        used = {box.class_name for image in by_image.values() for box in image.boxes}
        classes = [name for name in dict.fromkeys([*declared, *sorted(used)]) if name in used]
        declared_splits = None if list(splits) == [None] else splits
        return BoxAnnotations("CVAT", by_image, files, classes, declared_splits, left_out)


def _read_image(path: Path, image: Element) -> ImageBoxes:
    boxes: list[Box] = []
    element = image
    try:
        size = _read_numbers(image, "width", "height")
        for element in sorted(image, key=lambda shape: int(shape.get("z_order", 0))):
            location = f"{path}, line {element.get('line')}"
            if element.tag in _SHAPES:
                boxes.append(
                    make_polygon(element.attrib["label"].strip(), _trace(element), location)
                )
            elif element.tag not in _UNUSED_SHAPES:
                raise DataError(
                    f"{location} is a <{element.tag}>, which is not read. Export the task as COCO "
                    "for boxes, or as a segmentation mask"
                )
    except (KeyError, ValueError) as error:
        location = f"{path}, line {element.get('line')}"
        raise DataError(f"{location} has a damaged <{element.tag}> ({error!r})") from None
    return ImageBoxes(boxes, (float(size[0]), float(size[1])))


def _trace(shape: Element) -> Array:
    """Return a shape as a polygon."""
    degrees = float(shape.get("rotation", 0))
    if shape.tag == "box":
        corners = _read_numbers(shape, "xtl", "ytl", "xbr", "ybr").reshape(2, 2)
        return trace_rectangle(corners, degrees)
    if shape.tag == "ellipse":
        centre, radii = _read_numbers(shape, "cx", "cy", "rx", "ry").reshape(2, 2)
        return trace_ellipse(centre, radii, degrees)
    pairs = [pair.split(",") for pair in shape.attrib["points"].split(";")]
    points = np.asarray_chkfinite(np.array(pairs, float)).reshape(-1, 2)
    return trace_line(points) if shape.tag == "polyline" else points


def _read_numbers(element: Element, *names: str) -> Array:
    return np.asarray_chkfinite([float(element.attrib[name]) for name in names])
