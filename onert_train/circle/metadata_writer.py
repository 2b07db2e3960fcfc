"""Writing of label file names and preprocessing into TFLITE_METADATA, where apps look."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..kernels.arrays import Array, Shape
from . import metadata_schema as meta
from .anchors import set_anchors, set_num_classes
from .dataset_metadata import InputScaling, Preprocessing
from .flatbuffer import Table, Vector, serialize
from .metadata_reader import parse_metadata_table
from .metadata_schema import FileField, TensorMetadataField, UnionField
from .reader import ModelFile
from .schema import FLOATS

_COLOR_SPACE_BY_CHANNELS = {1: meta.GRAYSCALE, 3: meta.RGB}

# The names by which MediaPipe and the Task Library know an SSD's outputs, in the order in which its
# post-processing operator gives them.
_DETECTION_OUTPUT_NAMES = ("location", "category", "score", "number of detections")
_BOX_EDGE_ORDER = (1, 0, 3, 2)  # That operator gives top, left, bottom and right.


class LabelFile(NamedTuple):
    """A file in the zip that is appended to the model, with the class names of one output."""

    name: str
    output_has_indices: bool  # True if the output holds class indices, not a score per class.


class MetadataChanges(NamedTuple):
    """What to write into TFLITE_METADATA. Integers are tensor indices."""

    preprocessing: Mapping[int, Preprocessing]
    label_files: Mapping[int, LabelFile]
    num_detector_classes: int | None = None
    # The outputs of an SSD's post-processing operator. None stands for one that the model drops.
    detection_outputs: Sequence[int | None] = ()
    drops_calibration: bool = False


def build_tflite_metadata(source: ModelFile, changes: MetadataChanges) -> dict[str, bytes]:
    """Return the file's TFLITE_METADATA entry with these changes, as {name: content}.

    The result is empty if there is nothing to change that the format can express.
    """
    graph = source.subgraphs[0]
    scalings = {}
    sample_rates = {}
    for index in changes.preprocessing.keys() & set(graph.inputs):
        steps = changes.preprocessing[index]
        if steps.scaling and _is_expressible(steps.scaling, graph.tensors[index].shape):
            scalings[index] = steps.scaling
        if steps.sample_rate:
            sample_rates[index] = steps.sample_rate
    changes_outputs = changes.label_files or changes.num_detector_classes
    if not (scalings or sample_rates or changes_outputs or changes.drops_calibration):
        return {}

    root = parse_metadata_table(source)
    root.children.setdefault(meta.ModelMetadataField.MIN_PARSER_VERSION, Vector.from_text("1.0.0"))
    subgraph = _ensure_tables(root, meta.ModelMetadataField.SUBGRAPHS, 1)[0]

    # An app that finds any metadata relies on it for all tensors, so each gets a full description.
    tables = _ensure_tables(subgraph, meta.SubgraphMetadataField.INPUTS, len(graph.inputs))
    for index, table in zip(graph.inputs, tables, strict=False):
        content = _make_input_content(graph.tensors[index].shape, sample_rates.get(index))
        if index in sample_rates:
            table.children[TensorMetadataField.CONTENT] = content
        _describe_tensor(table, graph.names(index)[0], content)
        if index in scalings:
            _set_normalization(table, scalings[index])

    detection_names = dict(zip(changes.detection_outputs, _DETECTION_OUTPUT_NAMES, strict=False))
    tables = _ensure_tables(subgraph, meta.SubgraphMetadataField.OUTPUTS, len(graph.outputs))
    for index, table in zip(graph.outputs, tables, strict=False):
        name = detection_names.get(index, graph.names(index)[0])
        is_box = index in changes.detection_outputs[:1]
        content = _make_box_content() if is_box else _make_union(meta.FEATURE, Table())
        _describe_tensor(table, name, content)
        if index in changes.label_files:
            _add_label_file(table, changes.label_files[index])
        if changes.drops_calibration:
            _remove_calibration(table)

    if changes.num_detector_classes:
        set_num_classes(subgraph, changes.num_detector_classes)
    return _serialize_metadata(root, subgraph)


def build_resized_metadata(
    source: ModelFile, size: Shape, anchors: Array | None
) -> dict[str, bytes]:
    """Return the TFLITE_METADATA entry for a new input size, or {} if it stays the same."""
    root = parse_metadata_table(source)
    subgraph = next(iter(root.tables(meta.ModelMetadataField.SUBGRAPHS)), Table())
    has_changed = anchors is not None
    if anchors is not None:
        set_anchors(subgraph, anchors)
    for table in subgraph.tables(meta.SubgraphMetadataField.INPUTS):
        content = table.table_or_empty(TensorMetadataField.CONTENT)
        is_image = content.get(UnionField.TYPE, "B") == meta.IMAGE
        properties = content.table_or_empty(UnionField.VALUE)
        if is_image and (stated := properties.table(meta.IMAGE_DEFAULT_SIZE)):
            stated.set(meta.IMAGE_HEIGHT, "I", size[0]).set(meta.IMAGE_WIDTH, "I", size[1])
            has_changed = True
    return _serialize_metadata(root, subgraph) if has_changed else {}


def build_metadata_without_classes(source: ModelFile) -> dict[str, bytes]:
    """Return the TFLITE_METADATA entry without any output's labels, or {} if there is none."""
    if meta.NAME not in source.metadata:
        return {}
    root = parse_metadata_table(source)
    subgraph = _ensure_tables(root, meta.ModelMetadataField.SUBGRAPHS, 1)[0]
    for table in subgraph.editable_tables(meta.SubgraphMetadataField.OUTPUTS):
        table.children.clear()
        _describe_tensor(table, "embedding", _make_union(meta.FEATURE, Table()))
    return _serialize_metadata(root, subgraph)


def _serialize_metadata(root: Table, subgraph: Table) -> dict[str, bytes]:
    for entry in subgraph.tables(meta.SubgraphMetadataField.CUSTOM_METADATA):
        if data := entry.vector(meta.CustomField.DATA):
            data.alignment = meta.CUSTOM_DATA_ALIGNMENT
    return {meta.NAME: b"".join(serialize(root, meta.IDENTIFIER))}


def _is_expressible(scaling: InputScaling, shape: Shape) -> bool:
    """Return whether apps would read a scaling as it is meant.

    They take one value or one per element of the last axis, and for an image in pixel units.
    """
    if _find_color_space(shape) and not scaling.is_for_pixels:
        return False
    allowed_lengths = (1, *shape[-1:])
    return len(scaling.mean) in allowed_lengths and len(scaling.std) in allowed_lengths


def _find_color_space(shape: Shape) -> int | None:
    """Return the colour space of an input with the shape of an image in NHWC, or else None."""
    return _COLOR_SPACE_BY_CHANNELS.get(shape[3]) if len(shape) == 4 else None


def _describe_tensor(tensor_table: Table, name: str, content: Table) -> None:
    """Give a TensorMetadata table this name and content, unless it has its own."""
    tensor_table.children.setdefault(TensorMetadataField.NAME, Vector.from_text(name))
    tensor_table.children.setdefault(TensorMetadataField.CONTENT, content)


def _ensure_tables(parent: Table, slot: int, count: int) -> list[Table]:
    """Return the list of tables in `slot`, after extending it to at least `count` entries."""
    tables = parent.editable_tables(slot)
    tables += [Table() for _ in range(len(tables), count)]
    return tables


def _make_union(type_code: int, value: Table) -> Table:
    return Table(children={UnionField.VALUE: value}).set(UnionField.TYPE, "B", type_code)


def _make_input_content(shape: Shape, sample_rate: int | None) -> Table:
    """Return the Content table of an input: audio, an image, or else features."""
    if sample_rate:
        long_axes = [size for size in shape if size > 1]
        channels = min(long_axes) if len(long_axes) > 1 else 1
        audio = Table().set(meta.AUDIO_SAMPLE_RATE, "I", sample_rate)
        return _make_union(meta.AUDIO, audio.set(meta.AUDIO_CHANNELS, "I", channels))
    if color_space := _find_color_space(shape):
        return _make_union(meta.IMAGE, Table().set(meta.IMAGE_COLOR_SPACE, "b", color_space))
    return _make_union(meta.FEATURE, Table())


def _make_box_content() -> Table:
    """Return the Content table of the boxes that an SSD outputs, as [1, detections, 4]."""
    properties = Table(children={meta.BOX_INDEX: Vector.from_values(_BOX_EDGE_ORDER, "<u4")})
    content = _make_union(
        meta.BOUNDING_BOX, properties.set(meta.BOX_TYPE, "b", meta.BOX_BOUNDARIES)
    )
    content.children[meta.CONTENT_RANGE] = Table().set(0, "i", 2).set(1, "i", 2)
    return content


def _remove_calibration(tensor_table: Table) -> None:
    """Remove the score calibration from a TensorMetadata table."""
    units = tensor_table.editable_tables(TensorMetadataField.PROCESS_UNITS)
    units[:] = [unit for unit in units if unit.get(UnionField.TYPE, "B") != meta.CALIBRATION_UNIT]
    files = tensor_table.editable_tables(TensorMetadataField.FILES)
    files[:] = [file for file in files if file.get(FileField.TYPE, "b") != meta.SCORE_CALIBRATION]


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
