"""Writing of label file names and input normalization into TFLITE_METADATA, where apps look."""

from collections.abc import Mapping
from typing import NamedTuple

from ..kernels.arrays import Shape
from . import metadata_schema as meta
from .anchors import set_num_classes
from .dataset_metadata import InputScaling
from .flatbuffer import Table, Vector, serialize
from .metadata_reader import parse_metadata_table
from .metadata_schema import FileField, TensorMetadataField, UnionField
from .reader import ModelFile
from .schema import FLOATS

_COLOR_SPACE_BY_CHANNELS = {1: meta.GRAYSCALE, 3: meta.RGB}


class LabelFile(NamedTuple):
    """A file in the zip that is appended to the model, with the class names of one output."""

    name: str
    output_has_indices: bool  # True if the output holds class indices, not a score per class.


def build_tflite_metadata(
    source: ModelFile,
    scalings: Mapping[int, InputScaling],
    label_files: Mapping[int, LabelFile],
    num_detector_classes: int | None = None,
) -> dict[str, bytes]:
    """Return the file's TFLITE_METADATA entry with the given facts added, as {name: content}.

    `scalings` and `label_files` are keyed by tensor index. The result is empty if there is nothing
    to add that the format can express.
    """
    graph = source.subgraphs[0]
    scalings = {
        index: scalings[index]
        for index in graph.inputs
        if index in scalings and _is_expressible(scalings[index], graph.tensors[index].shape)
    }
    if not (scalings or label_files or num_detector_classes):
        return {}
    root = parse_metadata_table(source)
    root.children.setdefault(meta.ModelMetadataField.MIN_PARSER_VERSION, Vector.from_text("1.0.0"))
    subgraph = _ensure_tables(root, meta.ModelMetadataField.SUBGRAPHS, 1)[0]
    sides = {
        meta.SubgraphMetadataField.INPUTS: graph.inputs,
        meta.SubgraphMetadataField.OUTPUTS: graph.outputs,
    }
    for slot, indices in sides.items():
        tables = _ensure_tables(subgraph, slot, len(indices))
        for index, table in zip(indices, tables, strict=False):
            scaling = scalings.get(index)
            if scaling:
                _set_normalization(table, scaling)
            content = _make_content(graph.tensors[index].shape, scaling)
            table.children.setdefault(
                TensorMetadataField.NAME, Vector.from_text(graph.names(index)[0])
            )
            table.children.setdefault(TensorMetadataField.CONTENT, content)
            if index in label_files:
                _add_label_file(table, label_files[index])
    if num_detector_classes:
        set_num_classes(subgraph, num_detector_classes)
    for entry in subgraph.tables(meta.SubgraphMetadataField.CUSTOM_METADATA):
        if data := entry.vector(meta.CustomField.DATA):
            data.alignment = meta.CUSTOM_DATA_ALIGNMENT
    return {meta.NAME: b"".join(serialize(root, meta.IDENTIFIER))}


def _is_expressible(scaling: InputScaling, shape: Shape) -> bool:
    """Return whether mean and std each have one value, or one per element of the last axis."""
    allowed_lengths = (1, *shape[-1:])
    return len(scaling.mean) in allowed_lengths and len(scaling.std) in allowed_lengths


def _ensure_tables(parent: Table, slot: int, count: int) -> list[Table]:
    """Return the list of tables in `slot`, after extending it to at least `count` entries."""
    tables = parent.editable_tables(slot)
    tables += [Table() for _ in range(len(tables), count)]
    return tables


def _make_union(type_code: int, value: Table) -> Table:
    return Table(children={UnionField.VALUE: value}).set(UnionField.TYPE, "B", type_code)


def _make_content(shape: Shape, scaling: InputScaling | None) -> Table:
    """Return a Content table: an image for a normalized image input, and otherwise features."""
    is_nhwc_rgb = shape[3:] == (3,)
    is_image = scaling is not None and (scaling.is_image or is_nhwc_rgb)
    if is_image and shape and shape[-1] in _COLOR_SPACE_BY_CHANNELS:
        color_space = _COLOR_SPACE_BY_CHANNELS[shape[-1]]
        return _make_union(meta.IMAGE, Table().set(meta.IMAGE_COLOR_SPACE, "b", color_space))
    return _make_union(meta.FEATURE, Table())


def _add_label_file(tensor_table: Table, label_file: LabelFile) -> None:
    file_type = meta.VALUE_LABELS if label_file.output_has_indices else meta.AXIS_LABELS
    file = Table(children={FileField.NAME: Vector.from_text(label_file.name)})
    file.set(FileField.TYPE, "b", file_type)
    tensor_table.editable_tables(TensorMetadataField.FILES).append(file)


def _set_normalization(tensor_table: Table, scaling: InputScaling) -> None:
    """Replace the NormalizationOptions of a TensorMetadata table."""
    # Readers need as many means as standard deviations, so a single value is repeated.
    count = max(len(scaling.mean), len(scaling.std))
    mean = Vector.from_values(list(scaling.mean) * (count // len(scaling.mean)), FLOATS)
    std = Vector.from_values(list(scaling.std) * (count // len(scaling.std)), FLOATS)
    options = Table(children={meta.NORMALIZATION_MEAN: mean, meta.NORMALIZATION_STD: std})
    units = tensor_table.editable_tables(TensorMetadataField.PROCESS_UNITS)
    units[:] = [unit for unit in units if unit.get(UnionField.TYPE, "B") != meta.NORMALIZATION]
    units.append(_make_union(meta.NORMALIZATION, options))
