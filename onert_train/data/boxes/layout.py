"""Finds a folder's boxes, in whichever form it has them."""

from collections.abc import Sequence
from pathlib import Path

from ..columns import Column
from ..folders import Tree, held_out_of
from ..images import ImageColumn
from .coco import coco_files, read_coco
from .column import Annotations, BoxColumn
from .voc import read_voc
from .yolo import read_yolo


def open_boxes(tree: Tree) -> list[Sequence[Column]]:
    """Pictures and boxes: those that train, and any that are held out. None without boxes."""
    if given := read_voc(tree) or read_yolo(tree):
        training, *others = tree.split(tree.photos, "main", given.parts)
        labelled = [own for own in others if not given.sheets.keys().isdisjoint(own.paths)]
        return [_columns(pictures, given) for pictures in (training, *labelled)]
    files = coco_files(tree)
    if first := files.get("train") or files.get(None):
        return open_coco(tree, first, held_out_of(files))
    return open_coco(tree, [path for own in files.values() for path in own])


def open_coco(tree: Tree, *parts: Sequence[Path]) -> list[Sequence[Column]]:
    """Tools add categories without boxes, such as `background`. Those are no classes."""
    read = [read_coco(tree, files) for files in parts if files]
    used = {box.name for given in read for sheet in given.sheets.values() for box in sheet.boxes}
    read = read[:1] + [given for given in read[1:] if any(s.boxes for s in given.sheets.values())]
    read = [given._replace(classes=[n for n in given.classes if n in used]) for given in read]
    return [_columns(ImageColumn(tree.root, list(given.sheets)), given) for given in read]


def _columns(pictures: ImageColumn, given: Annotations) -> Sequence[Column]:
    return pictures, BoxColumn(pictures.origin, pictures.paths, given)
