"""A model file and all that has been changed in it since it was read."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Protocol

from ..circle.description import Description, read_description
from ..circle.packages import Package
from ..circle.reader import ModelFile
from ..circle.tree import Chunk
from ..circle.writer import write_model
from ..compiler.survey import survey
from ..data.ports import tensor_names
from ..edits.dequantize import as_float32, without_conversions
from ..edits.head import find_head, replace_head
from ..edits.parameters import stored_constant
from ..errors import ModelError, SettingsError
from ..graph.ir import Graph
from ..graph.storage import holding
from ..kernels.arrays import Array
from ..machine import release_pages


class Learned(Protocol):
    """The state of the latest training."""

    def masters(self) -> Mapping[int, Array]:
        """The trained tensors in float32, finer than the file may store them."""

    def stored(self) -> Graph:
        """The graph as it would be written."""


class Network:
    def __init__(self, source: ModelFile, name: str, package: Package | None = None) -> None:
        self.source, self.name, self.package = source, name, package
        self.survey = survey(source.graph)
        self.learned: Learned | None = None
        self.edits: dict[str, object] = {}  # By the flag that makes them.
        self.new_head: set[int] = set()  # Its weights and bias.
        self.class_names: dict[int, list[str]] = {}  # By output, where they replace the file's.
        self._graph = source.graph
        self.release_source()

    def graph(self) -> Graph:
        return self.learned.stored() if self.learned else self._graph

    def masters(self) -> Mapping[int, Array]:
        return self.learned.masters() if self.learned else {}

    def release_source(self) -> None:
        release_pages(self.source.data.obj)

    @cached_property
    def description(self) -> Description:
        try:
            return read_description(self.source)
        finally:
            self.release_source()

    def labels(self, output: int) -> list[str]:
        return self.class_names.get(output) or self.description.labels(output)

    def digest(self) -> str:
        digest = hashlib.sha256(self.source.data)
        self.release_source()
        for array in self.masters().values():
            digest.update(array.tobytes())
        return digest.hexdigest()

    def _adopt(self, graph: Graph, **edit: object) -> None:
        self.survey, self._graph, self.learned = survey(graph), graph, None
        self.edits |= edit

    def set_constants(self, values: Mapping[int, Array], **edit: object) -> None:
        graph = self.graph()
        self._adopt(graph.edited({i: holding(graph.tensors[i], values[i]) for i in values}), **edit)

    def dequantize(self) -> None:
        self._adopt(as_float32(self.graph()), dequantize=True)

    def replace_head(self, output: int, classes: int, seed: int) -> None:
        if classes < 1:
            raise SettingsError(f"--num-classes must be 1 or more, not {classes}")
        self.require_runnable([output])
        graph = replace_head(self.graph(), output, classes, seed)
        head, tail = find_head(graph, output)
        inputs = [index for operation in (head, *tail) for index in operation.inputs if index >= 0]
        self.new_head = {stored_constant(graph, index) for index in inputs}
        self.class_names[output] = [str(number) for number in range(classes)]
        self._adopt(graph, num_classes=classes)

    def outputs(self, loss_at: Sequence[str]) -> list[int]:
        """The tensors that losses can attach to: the model's outputs, or those named."""
        graph = self._graph
        found = []
        for name in loss_at:
            matches = [
                index
                for index in graph.producers
                if name in tensor_names(graph, index) or name == str(index)
            ]
            if len(matches) != 1:
                raise SettingsError(
                    f"--loss-at: {self.name} computes no single tensor '{name}'; give its index or "
                    "name as `onert-train dump --format table` shows it"
                )
            found += matches
        return list(dict.fromkeys(found or graph.outputs))

    def require_runnable(self, outputs: Sequence[int]) -> None:
        if problems := self.survey.blocking(self._graph, outputs):
            count = f"{len(problems)} operator{'s' * (len(problems) > 1)}"
            raise ModelError("\n  ".join([f"{self.name} has {count} that cannot run:", *problems]))

    def caveats(self, trained: Collection[int]) -> Iterator[str]:
        """What in the file will no longer match once these tensors are trained."""
        if self.source.subgraph_count > 1:
            yield f"Warning: only the first of {self.source.subgraph_count} subgraphs trains."
        if self.new_head and not self.new_head.intersection(trained):
            yield "Warning: the new head is not among the trained operators."
        for name in self.description.calibration_files:
            yield f"Warning: the score calibration in the appended {name} is now stale."
        if self.edits and self.description.has_metadata:
            yield "The descriptions and statistics in TFLITE_METADATA stay as they were written."
        relabelled = {
            name
            for output in self.class_names
            for name in self.description.label_files.get(output, {})
        }
        for name in self.description.attachments if self.new_head else ():
            if name in relabelled:
                yield f"The appended {name} will list the new classes."
            else:
                yield f"Warning: the appended {name} stays as it is; check that it still applies."

    def check_writable(self, graph: Graph) -> None:
        """A file that cannot take these changes should say so before training."""
        if graph is not self.source.graph:
            self._serialized(graph, None)
            self.release_source()

    def serialized(self, metadata: Mapping[str, bytes] | None = None) -> list[Chunk]:
        return self._serialized(self.graph(), metadata)

    def _serialized(self, graph: Graph, metadata: Mapping[str, bytes] | None) -> list[Chunk]:
        graph = without_conversions(graph) if "dequantize" in self.edits else graph
        attachments = {
            file: "".join(f"{name}\n" for name in names).encode()
            for output, names in self.class_names.items()
            for file in self.description.label_files.get(output, {})
        }
        try:
            return write_model(self.source, graph, metadata, attachments)
        except ModelError as error:
            raise ModelError(f"{self.name} cannot be written back: {error}") from None
