"""MediaPipe's DETECTOR_METADATA: the anchors of an SSD-style detector whose app decodes the boxes.

Such a model outputs raw box offsets and leaves decoding and non-maximum suppression to the app.

A *slot* is the index of a field in a FlatBuffers table, and codes such as "f" are `struct` formats.
"""

import math
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from ..kernels.arrays import Array
from . import metadata_schema as meta
from .flatbuffer import Table, TableSpec, Vector, parse, serialize
from .schema import TEXT

_ENTRY_NAME = "DETECTOR_METADATA"
_IDENTIFIER = b"V001"

# Slots of ObjectDetectorOptions.
_ANCHOR_OPTIONS = 1
_DECODING_OPTIONS = 2
# The only slots of SsdAnchorsOptions and of FixedAnchorsSchema.
_FIXED_ANCHORS = 0
_ANCHORS = 0
# Slots of FixedAnchor.
_ANCHOR_YXHW = (1, 0, 3, 2)
# Slots of TensorsDecodingOptions.
_NUM_CLASSES = 0
_NUM_BOXES = 1
_SCALES_YXHW = (7, 6, 9, 8)
_IS_EXPONENTIAL = 10

_FIXED_ANCHORS_SPEC = TableSpec("FixedAnchorsSchema", 1, {_ANCHORS: [TableSpec("FixedAnchor", 4)]})
_ROOT_SPEC = TableSpec(
    "ObjectDetectorOptions",
    3,
    {
        0: TEXT,
        _ANCHOR_OPTIONS: TableSpec("SsdAnchorsOptions", 1, {_FIXED_ANCHORS: _FIXED_ANCHORS_SPEC}),
        _DECODING_OPTIONS: TableSpec("TensorsDecodingOptions", 12),
    },
)


class AnchorConfig(NamedTuple):
    """The anchor boxes of a detector, and how its box outputs are decoded relative to them."""

    anchors: Array  # One row per anchor: centre y, centre x, height, width.
    scales: Array  # The four box outputs are divided by these.
    is_exponential: bool = True  # True: size = anchor size * exp(output). False: no exp.


def _find_entry(subgraph: Table) -> Table | None:
    """Return the DETECTOR_METADATA entry of a SubGraphMetadata table, if it has one."""
    for entry in subgraph.tables(meta.SubgraphMetadataField.CUSTOM_METADATA):
        if entry.text(meta.CustomField.NAME) == _ENTRY_NAME:
            return entry
    return None


def _parse_entry(entry: Table) -> tuple[Table, Table]:
    """Parse the entry, and return its root table and its decoding options."""
    root = parse(entry.array(meta.CustomField.DATA).data, _ROOT_SPEC)
    decoding = root.table(_DECODING_OPTIONS)
    if not decoding:
        raise ModelError(f"its {_ENTRY_NAME} does not say how boxes are decoded")
    return root, decoding


def read_anchors(subgraph: Table) -> AnchorConfig | None:
    """Return the anchors in a SubGraphMetadata table, or None if it has no detector metadata."""
    entry = _find_entry(subgraph)
    if not entry:
        return None
    root, decoding = _parse_entry(entry)
    tables = root.table_or_empty(_ANCHOR_OPTIONS).table_or_empty(_FIXED_ANCHORS).tables(_ANCHORS)
    rows = [[table.get(slot, "f") for slot in _ANCHOR_YXHW] for table in tables]
    anchors = np.array(rows, np.float32)
    scales = np.array([decoding.get(slot, "f") for slot in _SCALES_YXHW], np.float32)
    if not (tables and scales.all() and math.isfinite(anchors.sum() + scales.sum())):
        raise ModelError(f"its {_ENTRY_NAME} has no usable anchors and scales")
    return AnchorConfig(anchors, scales, bool(decoding.get(_IS_EXPONENTIAL, "B")))


def set_num_classes(subgraph: Table, num_classes: int) -> None:
    """Update the class count in a SubGraphMetadata table's detector metadata, if it has any."""
    if entry := _find_entry(subgraph):
        root, decoding = _parse_entry(entry)
        decoding.set(_NUM_CLASSES, "i", num_classes)
        _store_entry(entry, root)


def set_anchors(subgraph: Table, anchors: Array) -> None:
    """Replace the anchors in a SubGraphMetadata table's detector metadata, if it has any."""
    if entry := _find_entry(subgraph):
        root, decoding = _parse_entry(entry)
        decoding.set(_NUM_BOXES, "i", len(anchors))
        schema = root.table_or_empty(_ANCHOR_OPTIONS).table_or_empty(_FIXED_ANCHORS)
        tables = [Table() for _ in anchors]
        for table, anchor in zip(tables, anchors.tolist(), strict=True):
            for slot, value in zip(_ANCHOR_YXHW, anchor, strict=True):
                table.set(slot, "f", value)
        schema.children[_ANCHORS] = tables
        _store_entry(entry, root)


def _store_entry(entry: Table, root: Table) -> None:
    entry.children[meta.CustomField.DATA] = Vector.from_bytes(
        b"".join(serialize(root, _IDENTIFIER))
    )
