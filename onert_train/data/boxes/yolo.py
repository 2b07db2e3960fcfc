"""YOLO: a text file for each picture, with a class, a centre and a size from 0 to 1 a line."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import DataError, import_extra
from ..cells import as_number, is_number, read_lines, read_text
from ..folders import MASK_FOLDER, Partners, Parts, Tree, ending_in, folded
from ..names import read_labels
from .column import Annotations, Marked, Sheet

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
_MOST_CLASSES = 100_000


def read_yolo(tree: Tree) -> Annotations | None:
    partners, texts = Partners(tree, tree.photos), ending_in([".txt"], tree.files)
    pictures = {path: partners.of(path) for path in texts if path.name not in _NAME_LISTS}
    lines = {path: read_lines(path) for path, picture in pictures.items() if picture}
    if not any(is_number(line.split()[-1]) for own in lines.values() for line in own.values()):
        return None  # Captions, perhaps.
    folders = {path.parent for path in lines}
    for path in sorted(pictures.keys() - lines.keys()):
        if path.parent in folders and tree.is_within(MASK_FOLDER, path):
            raise DataError(f"{path} has no picture of that name in {tree.root}")
    settings, sheets = _settings(tree), dict[Path, Sheet]()
    names = settings.get("names") or next(map(read_labels, tree.named(_NAME_LISTS)), [])
    for path, picture in pictures.items():
        if picture in sheets:
            raise DataError(f"{path} is the second annotation of {picture}")
        if picture:
            rows = [(f"{path}, line {n}", line) for n, line in lines[path].items()]
            sheets[picture] = Sheet([_box(*row, names, "kpt_shape" in settings) for row in rows])
    return Annotations("YOLO", sheets, list(lines), names, _parts(tree, settings, partners))


def _parts(tree: Tree, settings: Mapping[str, Any], partners: Partners) -> Parts | None:
    """As the YAML file states them. Its paths often begin on another machine."""

    def pictures_at(entry: str) -> list[Path]:
        names = [folded(name) for name in re.split(r"[/\\]", entry) if name.strip(".")]
        if lists := [path for path in tree.files if names[-1:] == [folded(path.name)]]:
            return partners.listed_in(lists[0])
        for tail in (names[start:] for start in range(len(names))):
            if found := [p for p in tree.photos if tree.folders_of(p)[: len(tail)] == tail]:
                return found
        return []

    parts = Parts()
    for part in "train", "val", "test":
        entries = given if isinstance(given := settings.get(part, []), list) else [given]
        parts[part] = [path for entry in entries for path in pictures_at(str(entry))]
    is_usable = parts["train"] and parts["val"] and set(parts["train"]).isdisjoint(parts["val"])
    return parts if is_usable else None


def _settings(tree: Tree) -> dict[str, Any]:
    """Those of the YAML file, with `names` as a list."""
    own = {path.name.casefold() for path in ending_in((".yaml", ".yml"), tree.files)}
    usual = tree.named({"data.yaml", "dataset.yaml"})
    found = sorted([*usual, *tree.named(own)], key=lambda path: tree.root not in path.parents)
    for path in [tree.index] if tree.index else found:
        yaml = import_extra("yaml", "images", "Reading YOLO's YAML file")
        try:
            content = yaml.load(read_text(path), yaml.BaseLoader)  # A class `no` stays a word.
        except yaml.YAMLError as error:
            raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
        if isinstance(content, dict) and (names := content.get("names")):
            if isinstance(names, dict):
                names = [names.get(str(index)) for index in range(len(names))]
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise DataError(f"{path}: `names` must have a name for each class from 0")
            return content | {"names": names}
    return {}


def _box(place: str, line: str, names: Sequence[str], has_key_points: bool) -> Marked:
    cells = line.split() if len(line.split()) > 1 else line.replace(";", ",").split(",")
    cells = [cell.rstrip(",") for cell in cells][: 5 if has_key_points else None]
    is_outline = len(cells) > 6 and len(cells) % 2
    if not (len(cells) in (5, 6) or is_outline) or not all(map(is_number, cells)):
        raise DataError(f"{place} has '{line:.60}', but needs a class, x, y, width and height")
    index, *numbers = map(as_number, cells)
    if not (index.is_integer() and 0 <= index < (len(names) or _MOST_CLASSES)):
        known = f"0 to {len(names) - 1}, as the data set names them" if names else "whole numbers"
        raise DataError(f"{place} has the class {cells[0]}, but the classes are {known}")
    if not all(-0.5 <= number <= 1.5 for number in numbers):
        raise DataError(f"{place} has '{line:.60}', but positions must be from 0 to 1, not pixels")
    (x, y, width, height), xs, ys = numbers[:4], numbers[::2], numbers[1::2]
    if not is_outline:
        xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
    name = names[int(index)] if names else str(int(index))
    return Marked(name, [min(ys), min(xs), max(ys), max(xs)], place)
