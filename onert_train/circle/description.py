"""What TFLite metadata says about a model's inputs and labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..errors import ModelError
from . import metadata_schema as m
from . import ultralytics
from .anchors import Anchoring, read_anchoring
from .attachments import read_attachments
from .reader import ModelFile
from .tree import Table, parse

Normalization = tuple[Sequence[float], Sequence[float]]


class Vocabulary(NamedTuple):
    kind: Literal["bert", "sentencepiece", "regex"]
    content: bytes
    pattern: str = ""  # Of what lies between words.


@dataclass
class Description:
    normalizations: dict[int, Normalization] = field(default_factory=dict)  # By input tensor.
    label_files: dict[int, dict[str, list[str]]] = field(default_factory=dict)  # By output tensor.
    calibration_files: list[str] = field(default_factory=list)
    attachments: list[str] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)  # Of inputs and outputs.
    sample_rates: dict[int, int] = field(default_factory=dict)
    vocabulary: Vocabulary | None = None
    anchoring: Anchoring | None = None
    name_tables: dict[str, list[str]] = field(default_factory=dict)  # A YOLO file's, by file.
    has_metadata: bool = False
    damage: str | None = None  # Why the metadata says nothing.

    def labels(self, output: int) -> list[str]:
        return next(iter((self.name_tables or self.label_files.get(output, {})).values()), [])


def placeholders(count: int) -> list[str]:
    """A class without a name goes by its index."""
    return [str(index) for index in range(count)]


def has_names(labels: Sequence[str]) -> bool:
    return list(labels) != placeholders(len(labels))


def read_metadata(source: ModelFile) -> Table:
    try:
        return (
            parse(source.metadata[m.NAME].data, m.MODEL) if m.NAME in source.metadata else Table()
        )
    except ModelError as error:
        raise ModelError(f"its {m.NAME} is damaged: {error}") from None


def read_description(source: ModelFile) -> Description:
    try:
        subgraph = next(iter(read_metadata(source).tables(m.Model.SUBGRAPHS)), Table())
        anchoring, damage = read_anchoring(subgraph), None
    except ModelError as error:  # No runtime needs it, so the model is still good.
        subgraph, anchoring, damage = Table(), None, str(error)
    graph, files = source.subgraphs[0], read_attachments(source.data)
    tables = ultralytics.read_names(files) if len(graph.outputs) == 1 else {}
    lines = {
        name: [line.decode(errors="replace") for line in files[name].splitlines()]
        for name in files
        if name not in tables
    }
    description = Description(
        attachments=list(files),
        vocabulary=_vocabulary(subgraph, files),
        anchoring=anchoring,
        name_tables=tables,
        has_metadata=m.NAME in source.metadata,
        damage=damage,
    )
    for index, tensor in zip(graph.inputs, subgraph.tables(m.Subgraph.INPUTS), strict=False):
        description.names[index] = tensor.text(m.Tensor.NAME)
        content = tensor.table(m.Tensor.CONTENT) or Table()
        if content.get(m.Union.TYPE, "B") == m.AUDIO and (audio := content.table(m.Union.VALUE)):
            description.sample_rates[index] = audio.get(0, "I")
        for unit in tensor.tables(m.Tensor.PROCESS_UNITS):
            if unit.get(m.Union.TYPE, "B") == m.NORMALIZATION and (
                options := unit.table(m.Union.VALUE)
            ):
                description.normalizations[index] = (options.numbers(0), options.numbers(1))
    named = set()
    for index, tensor in zip(graph.outputs, subgraph.tables(m.Subgraph.OUTPUTS), strict=False):
        description.names[index] = tensor.text(m.Tensor.NAME)
        for file in tensor.tables(m.Tensor.FILES):
            name, kind = file.text(m.File.NAME), file.get(m.File.TYPE, "b")
            if kind in (m.AXIS_LABELS, m.VALUE_LABELS, m.SCORE_CALIBRATION):
                named.add(name)
            if kind in (m.AXIS_LABELS, m.VALUE_LABELS) and name in lines:
                description.label_files.setdefault(index, {})[name] = lines[name]
            elif kind == m.SCORE_CALIBRATION:
                description.calibration_files.append(name)
    # A text file with a line per class is a label file, even if no metadata says so.
    for index in graph.outputs:
        for name in sorted(set(lines) - named):
            if name.endswith(".txt") and (len(lines[name]),) == graph.tensors[index].shape[-1:]:
                description.label_files.setdefault(index, {})[name] = lines[name]
    return description


def _vocabulary(subgraph: Table, files: Mapping[str, bytes]) -> Vocabulary | None:
    inputs = subgraph.tables(m.Subgraph.INPUTS)
    units = [unit for tensor in inputs for unit in tensor.tables(m.Tensor.PROCESS_UNITS)]
    for unit in *subgraph.tables(m.Subgraph.INPUT_UNITS), *units:
        kind, options = unit.get(m.Union.TYPE, "B"), unit.table(m.Union.VALUE) or Table()
        for file in options.tables(int(kind == m.REGEX))[:1]:
            if (content := files.get(file.text(m.File.NAME))) and kind == m.REGEX:
                return Vocabulary("regex", content, options.text(0))
            if content:
                return Vocabulary("bert" if kind == m.BERT else "sentencepiece", content)
    return None
