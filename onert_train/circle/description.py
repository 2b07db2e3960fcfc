"""What TFLite metadata says about a model's inputs and labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import ModelError
from .attachments import read_attachments
from .reader import ModelFile
from .schema import ANY, FLOATS, TEXT
from .tree import Layout, Table, parse

_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_FILE_NAME, _FILE_TYPE = 0, 2
_LABEL_TYPES, _CALIBRATION_TYPE = (2, 3), 4
_NORMALIZATION = {1: Layout("NormalizationOptions", ANY, {0: FLOATS, 1: FLOATS})}
_TENSOR = Layout(
    "TensorMetadata",
    ANY,
    {
        _PROCESS_UNITS: [Layout("ProcessUnit", ANY, {1: _NORMALIZATION.get})],
        _FILES: [Layout("AssociatedFile", ANY, {_FILE_NAME: TEXT})],
    },
)
_SUBGRAPH = Layout("SubGraphMetadata", ANY, {_INPUTS: [_TENSOR], _OUTPUTS: [_TENSOR]})
_METADATA = Layout("ModelMetadata", ANY, {_SUBGRAPHS: [_SUBGRAPH]})

Normalization = tuple[Sequence[float], Sequence[float]]


@dataclass
class Description:
    normalizations: dict[int, Normalization] = field(default_factory=dict)  # By input tensor.
    label_files: dict[int, dict[str, list[str]]] = field(default_factory=dict)  # By output tensor.
    calibration_files: list[str] = field(default_factory=list)
    attachments: list[str] = field(default_factory=list)
    has_metadata: bool = False

    def labels(self, output: int) -> list[str]:
        return next(iter(self.label_files.get(output, {}).values()), [])


def read_description(source: ModelFile) -> Description:
    graph, content = source.graph, source.metadata.get("TFLITE_METADATA")
    try:
        root = Table() if content is None else parse(content.data, _METADATA)
    except ModelError as error:
        raise ModelError(f"its TFLITE_METADATA is damaged: {error}") from None
    subgraph = next(iter(root.tables(_SUBGRAPHS)), Table())
    lines = {
        name: data.decode(errors="replace").splitlines()
        for name, data in read_attachments(source.data).items()
    }
    description = Description(attachments=list(lines), has_metadata=content is not None)
    for index, tensor in zip(graph.inputs, subgraph.tables(_INPUTS), strict=False):
        for unit in tensor.tables(_PROCESS_UNITS):
            if options := unit.table(1):
                description.normalizations[index] = (options.numbers(0), options.numbers(1))
    named = set()
    for index, tensor in zip(graph.outputs, subgraph.tables(_OUTPUTS), strict=False):
        for file in tensor.tables(_FILES):
            name, kind = file.text(_FILE_NAME), file.get(_FILE_TYPE, "b")
            if kind in (*_LABEL_TYPES, _CALIBRATION_TYPE):
                named.add(name)
            if kind in _LABEL_TYPES and name in lines:
                description.label_files.setdefault(index, {})[name] = lines[name]
            elif kind == _CALIBRATION_TYPE:
                description.calibration_files.append(name)
    # A text file with a line per class is a label file, even if no metadata says so.
    for index in graph.outputs:
        for name in sorted(set(lines) - named):
            if name.endswith(".txt") and (len(lines[name]),) == graph.tensors[index].shape[-1:]:
                description.label_files.setdefault(index, {})[name] = lines[name]
    return description
