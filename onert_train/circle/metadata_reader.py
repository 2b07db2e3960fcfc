"""Reading of TFLITE_METADATA and attachments: a model's preprocessing, vocabulary and labels.

TFLITE_METADATA is an optional flatbuffer inside the model. Attachments are the files in a zip that
is appended to it. Below, `subgraph` is the metadata's table for the first subgraph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..errors import ModelError
from ..graph.ir import Graph
from . import metadata_schema as meta
from . import ultralytics
from .anchors import AnchorConfig, read_anchors
from .attachments import read_attachments
from .flatbuffer import Table, parse
from .metadata_schema import FileField, TensorMetadataField, UnionField
from .reader import ModelFile

MeanAndStd = tuple[Sequence[float], Sequence[float]]


class Vocabulary(NamedTuple):
    """The vocabulary file of a text model's tokenizer."""

    kind: Literal["bert", "sentencepiece", "regex"]
    content: bytes
    pattern: str = ""  # For "regex": the pattern that separates words.


@dataclass
class TFLiteMetadata:
    """What a model's TFLITE_METADATA and attachments say. Integer keys are tensor indices."""

    normalizations: dict[int, MeanAndStd] = field(default_factory=dict)
    # For each output, the class names in each of its label files, by file name.
    label_files: dict[int, dict[str, list[str]]] = field(default_factory=dict)
    calibration_files: list[str] = field(default_factory=list)  # Files of score calibration.
    missing_label_files: list[str] = field(default_factory=list)
    attachments: list[str] = field(default_factory=list)  # The names of all appended files.
    io_names: dict[int, str] = field(default_factory=dict)  # The names of inputs and outputs.
    sample_rates: dict[int, int] = field(default_factory=dict)
    vocabulary: Vocabulary | None = None
    anchor_config: AnchorConfig | None = None
    # The class names that Ultralytics appended to a YOLO model, by file name.
    ultralytics_names: dict[str, list[str]] = field(default_factory=dict)
    ultralytics_task: str | None = None
    has_metadata: bool = False
    parse_error: str | None = None  # The error message, if TFLITE_METADATA could not be parsed.

    def get_class_names(self, output: int) -> list[str]:
        """Return an output's class names, from Ultralytics or else from its first label file."""
        names_by_file = self.ultralytics_names or self.label_files.get(output, {})
        return next(iter(names_by_file.values()), [])


def default_class_names(count: int) -> list[str]:
    """Return the names that classes without a name go by: "0", "1" and so on."""
    return [str(index) for index in range(count)]


def has_class_names(labels: Sequence[str]) -> bool:
    """Return whether `labels` are real class names, and not just the class indices."""
    return list(labels) != default_class_names(len(labels))


def parse_metadata_table(source: ModelFile) -> Table:
    """Return the root table of the file's TFLITE_METADATA, or an empty table if it has none."""
    if meta.NAME not in source.metadata:
        return Table()
    try:
        return parse(source.metadata[meta.NAME].data, meta.ROOT_SPEC)
    except ModelError as error:
        raise ModelError(f"its {meta.NAME} is damaged: {error}") from None


def read_tflite_metadata(source: ModelFile) -> TFLiteMetadata:
    """Return what the file's metadata and attachments say about its first subgraph."""
    description = TFLiteMetadata(has_metadata=meta.NAME in source.metadata)
    try:
        subgraph = next(
            iter(parse_metadata_table(source).tables(meta.ModelMetadataField.SUBGRAPHS)), Table()
        )
        description.anchor_config = read_anchors(subgraph)
    except ModelError as error:  # No runtime needs the metadata, so the model is still usable.
        subgraph = Table()
        description.parse_error = str(error)
    graph = source.subgraphs[0]
    files = read_attachments(source.data)
    description.attachments = list(files)
    description.vocabulary = _read_vocabulary(subgraph, files)
    description.ultralytics_task = ultralytics.read_task(files)
    if len(graph.outputs) == 1:
        description.ultralytics_names = ultralytics.read_class_names(files)
    lines_by_file = {
        name: [line.decode(errors="replace") for line in content.splitlines()]
        for name, content in files.items()
        if name not in description.ultralytics_names
    }
    _add_inputs(description, graph, subgraph)
    declared_files = _add_outputs(description, graph, subgraph, lines_by_file)

    # A text file with one line per class is a label file, even if no metadata says so.
    for index in graph.outputs:
        for name in sorted(lines_by_file.keys() - declared_files):
            lines = lines_by_file[name]
            if name.endswith(".txt") and graph.tensors[index].shape[-1:] == (len(lines),):
                description.label_files.setdefault(index, {})[name] = lines
    return description


def _add_inputs(description: TFLiteMetadata, graph: Graph, subgraph: Table) -> None:
    """Add each input's name, sample rate and normalization to `description`."""
    for index, table in zip(
        graph.inputs, subgraph.tables(meta.SubgraphMetadataField.INPUTS), strict=False
    ):
        description.io_names[index] = table.text(TensorMetadataField.NAME)
        content = table.table_or_empty(TensorMetadataField.CONTENT)
        if audio := _get_union_value(content, meta.AUDIO):
            description.sample_rates[index] = audio.get(meta.AUDIO_SAMPLE_RATE, "I")
        for unit in table.tables(TensorMetadataField.PROCESS_UNITS):
            if options := _get_union_value(unit, meta.NORMALIZATION):
                mean = options.numbers(meta.NORMALIZATION_MEAN)
                std = options.numbers(meta.NORMALIZATION_STD)
                description.normalizations[index] = (mean, std)


def _add_outputs(
    description: TFLiteMetadata,
    graph: Graph,
    subgraph: Table,
    lines_by_file: Mapping[str, list[str]],
) -> set[str]:
    """Add each output's name, label files and calibration files; return those files' names."""
    declared_files = set()
    for index, table in zip(
        graph.outputs, subgraph.tables(meta.SubgraphMetadataField.OUTPUTS), strict=False
    ):
        description.io_names[index] = table.text(TensorMetadataField.NAME)
        for file in table.tables(TensorMetadataField.FILES):
            name = file.text(FileField.NAME)
            file_type = file.get(FileField.TYPE, "b")
            if file_type in (meta.AXIS_LABELS, meta.VALUE_LABELS):
                declared_files.add(name)
                if name in lines_by_file:
                    description.label_files.setdefault(index, {})[name] = lines_by_file[name]
                else:
                    description.missing_label_files.append(name)
            elif file_type == meta.SCORE_CALIBRATION:
                declared_files.add(name)
                description.calibration_files.append(name)
    return declared_files


def _get_union_value(table: Table, type_code: int) -> Table | None:
    """Return the value of a Content or ProcessUnit table if it has the given type."""
    return table.table(UnionField.VALUE) if table.get(UnionField.TYPE, "B") == type_code else None


def _read_vocabulary(subgraph: Table, files: Mapping[str, bytes]) -> Vocabulary | None:
    """Return the vocabulary of the first tokenizer whose file is among the attachments."""
    units = list(subgraph.tables(meta.SubgraphMetadataField.INPUT_UNITS))
    for table in subgraph.tables(meta.SubgraphMetadataField.INPUTS):
        units += table.tables(TensorMetadataField.PROCESS_UNITS)
    for unit in units:
        unit_type = unit.get(UnionField.TYPE, "B")
        options = unit.table_or_empty(UnionField.VALUE)
        files_slot = meta.REGEX_FILES if unit_type == meta.REGEX else meta.TOKENIZER_FILES
        file_tables = options.tables(files_slot)
        content = files.get(file_tables[0].text(FileField.NAME)) if file_tables else None
        if not content:
            continue
        if unit_type == meta.REGEX:
            return Vocabulary("regex", content, options.text(meta.REGEX_PATTERN))
        return Vocabulary("bert" if unit_type == meta.BERT else "sentencepiece", content)
    return None
