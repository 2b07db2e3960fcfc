"""What a model is: its file, and all that has been changed in it since it was read."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .circle.bundles import Bundle, is_bundle, read_bundle
from .circle.description import Description, placeholders, read_description
from .circle.memo import InputScaling, Memo, read_memo
from .circle.packages import Package
from .circle.reader import ModelFile, read_model
from .circle.source import read_source
from .compiler.survey import Survey, survey
from .errors import ModelError, SettingsError
from .graph.decoder import Decoder, find_decoder, has_caches
from .graph.ir import Graph, Tensor
from .graph.ops import label
from .graph.ops.adapters import Factors
from .kernels.arrays import Array
from .machine import release_pages


class Merged(NamedTuple):
    tensor: Tensor
    factors: Factors | None  # That lead there from the file's tensor, if any do.


@dataclass(frozen=True, eq=False)
class ModelState:
    """A plain value, without trainer or data. Edits and training each make a new one."""

    name: str  # For messages.
    file: ModelFile
    package: Package | None
    graph: Graph  # With the weights and ranges as they would be written.
    survey: Survey
    masters: Mapping[int, Array] = field(default_factory=dict)  # Finer than the file stores them.
    class_names: Mapping[int, Sequence[str]] = field(default_factory=dict)  # Where not the file's.
    scalings: Mapping[int, InputScaling] = field(default_factory=dict)  # Likewise, by input.
    colours: Mapping[int, Sequence[int]] = field(default_factory=dict)  # Of masks' classes, or -1.
    new_head: frozenset[int] = frozenset()  # Its weights and bias.
    edits: Mapping[str, object] = field(default_factory=dict)  # By the flag that makes them.
    bundle: Bundle | None = None  # That the file is the main model of.
    merged: Mapping[int, Merged] = field(default_factory=dict)  # Adapters, since it was read.

    @classmethod
    def read(cls, name: str, data: memoryview, package: Package | None = None) -> "ModelState":
        bundle = read_bundle(data) if is_bundle(data) else None
        file = read_model(bundle.content(bundle.main) if bundle else data)
        state = cls(name, file, package, file.graph, survey(file.graph), bundle=bundle)
        state.release_file()
        return state

    @classmethod
    def open(cls, name: str, source: Path | bytes) -> "ModelState":
        try:
            package, data = read_source(source)
            return cls.read(name, data, package)
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None

    def edited(self, graph: Graph, **edit: object) -> "ModelState":
        edits = {**self.edits, **edit}
        return replace(self, graph=graph, survey=survey(graph), masters={}, edits=edits)

    def release_file(self) -> None:
        """Its pages need not stay in memory after a pass over them."""
        merged = (own.tensor.data for own in self.merged.values())
        bases = {id(data.base): data.base for data in merged if data is not None}
        for mapping in self.file.data.obj, *bases.values():
            release_pages(mapping)

    @property
    def adapters(self) -> dict[int, Factors]:
        """For the tensors that nothing else has changed since the file was read."""
        tensors = self.graph.tensors
        return {i: own for i, (last, own) in self.merged.items() if own and last is tensors[i]}

    @cached_property
    def description(self) -> Description:
        try:
            return read_description(self.file)
        finally:
            self.release_file()

    @cached_property
    def memo(self) -> Memo:
        return read_memo(self.file)

    def decoder(self) -> Decoder | None:
        """If it is entered where a language model takes one token."""
        if not has_caches(self.graph):
            return None
        try:
            others = self.bundle.embedders() if self.bundle else {}
            return find_decoder(self.graph, {n: _one_token(data) for n, data in others.items()})
        except ModelError as error:
            raise ModelError(f"{self.name}: {error}") from None

    def labels(self, output: int) -> list[str]:
        own = self.class_names.get(output) or self.memo.labels.get(output)
        return list(own or self.description.labels(output))

    def scaling(self, index: int) -> InputScaling | None:
        """What that input's data went through in training."""
        return self.scalings.get(index) or self.memo.scalings.get(index)

    def mask_colours(self, output: int) -> Sequence[int]:
        return self.colours.get(output, self.memo.colours.get(output, ()))

    def remembering(
        self,
        names: Mapping[int, Sequence[str]],
        scalings: Mapping[int, InputScaling],
        colours: Mapping[int, Sequence[int]],
    ) -> "ModelState":
        known = {i: self.labels(i) or placeholders(len(own)) for i, own in names.items()}
        names = {index: own for index, own in names.items() if list(own) != known[index]}
        colours = {i: own for i, own in colours.items() if list(own) != list(self.mask_colours(i))}
        if not (names or scalings or colours):
            return self
        return replace(
            self,
            class_names={**self.class_names, **names},
            scalings={**self.scalings, **scalings},
            colours={**self.colours, **colours},
        )

    @property
    def has_untrained_head(self) -> bool:
        return bool(self.new_head and not self.masters)

    def changed_tensors(self) -> list[int]:
        """Those that are no longer the file's."""
        filed, tensors = self.file.graph.tensors, enumerate(self.graph.tensors)
        return [i for i, tensor in tensors if i >= len(filed) or tensor is not filed[i]]

    def digest(self) -> str:
        """Of all that decides what the model computes. An unchanged model's is its file's."""
        digest = hashlib.sha256(self.file.data)
        for index in self.changed_tensors():
            grid = (tensor := self.graph.tensors[index]).quantization
            arrays = tensor.data, self.masters.get(index), grid and grid.scale
            digest.update(f"{index} {tensor.dtype} {tensor.shape}".encode())
            for array in (array for array in arrays if array is not None):
                digest.update(np.ascontiguousarray(array).data)
        self.release_file()
        return digest.hexdigest()

    def outputs(self, loss_at: Sequence[str]) -> list[int]:
        """The tensors that losses can attach to: the model's outputs, or those named."""
        found = []
        for name in loss_at:
            matches = [i for i in self.graph.producers if name in (*self.graph.names(i), str(i))]
            matches = [i for i in matches if self.graph.runs(self.graph.producers[i])] or matches
            if len(matches) != 1:
                raise SettingsError(
                    f"--loss-at: {self.name} computes no single tensor '{name}'; give its index or "
                    "name as `onert-train dump --format table` shows it"
                )
            if not self.graph.runs(producer := self.graph.producers[matches[0]]):
                raise SettingsError(f"--loss-at: '{name}' belongs to another --signature")
            if producer.within is not None:
                where = label(self.graph.operations[producer.within])
                raise SettingsError(f"--loss-at: '{name}' has no single value, as it is in {where}")
            found += matches
        return list(dict.fromkeys(found or self.graph.outputs))

    def require_runnable(self, outputs: Sequence[int]) -> None:
        if problems := self.survey.blocking(self.graph, outputs):
            count = f"{len(problems)} operator{'s' * (len(problems) > 1)}"
            raise ModelError("\n  ".join([f"{self.name} has {count} that cannot run:", *problems]))


def _one_token(embedder: memoryview) -> Graph:
    graph = read_model(embedder).graph
    for entry in graph.entries:
        if [graph.tensors[i].size for i in entry.inputs] == [1] and len(entry.outputs) == 1:
            return graph.entered(entry)
    raise ModelError("its embedder has no signature for one token")
