"""Pascal VOC: an XML file for each image, with the corners of its boxes in pixels."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from ....errors import DataError
from ...folders import filter_by_suffix
from ...tabular.numbers import is_number, parse_number
from ...text_files import UNDECODABLE, read_text
from ..boxes import Box, BoxAnnotations, ImageBoxes
from ..folder import ImageFolder, ImageMatcher
from .boxes import BoxFormat, unify_spellings
from .xml_files import parse_xml


class VocFormat(BoxFormat):
    """A folder with images and Pascal VOC XML files, at any depth."""

    def read_annotations(self, folder: ImageFolder) -> BoxAnnotations | None:
        matcher = ImageMatcher(folder, folder.input_images)
        by_image: dict[Path, ImageBoxes] = {}
        files = []
        for path in filter_by_suffix(folder.files, [".xml"]):
            image = matcher.find_for_file(path)
            text = read_text(path)
            if not image and "<annotation" not in text.casefold():
                continue
            root = parse_xml(path, text)
            if root.tag != "annotation":
                continue
            if not image:
                image = matcher.find_by_name(_get_text(root, "filename") or path.stem, str(path))
            if image in by_image:
                raise DataError(f"{path} is the second annotation of {image}")
            by_image[image] = _parse_annotation(path, root)
            files.append(path)
        if not by_image:
            return None
        by_image, names = unify_spellings(by_image)
        return BoxAnnotations("Pascal VOC", by_image, files, names)


def _parse_annotation(path: Path, root: Element) -> ImageBoxes:
    boxes = []
    for element in root.findall("object"):
        location = f"{path}, line {element.get('line')}"
        name = _get_text(element, "name")
        if not name or UNDECODABLE in name:
            raise DataError(f"{location} has an object without a name in UTF-8")
        corners = [_parse_edge(path, element, tag) for tag in ("ymin", "xmin", "ymax", "xmax")]
        boxes.append(Box(name, corners, location))
    return ImageBoxes(boxes, (_parse_size(root, "width"), _parse_size(root, "height")))


def _parse_size(root: Element, tag: str) -> float:
    """Return the declared width or height of the image, or 0 if there is none."""
    text = _get_text(root, f"size/{tag}")
    return parse_number(text) if is_number(text) else 0


def _parse_edge(path: Path, box_object: Element, tag: str) -> float:
    """Return one coordinate of an object's <bndbox>."""
    element = box_object.find(f"bndbox/{tag}")
    if element is None:
        line = box_object.get("line")
        raise DataError(f"{path}, line {line} has an object without <bndbox><{tag}>")
    text = (element.text or "").strip()
    if not (is_number(text) and math.isfinite(parse_number(text))):
        raise DataError(f"{path}, line {element.get('line')} has '{text:.40}' as <{tag}>")
    return parse_number(text)


def _get_text(element: Element, child: str) -> str:
    return (element.findtext(child) or "").strip()
