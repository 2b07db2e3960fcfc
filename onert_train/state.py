"""Defines `ModelState`, the immutable value that holds a loaded model and all changes to it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .circle.bundles import Bundle, is_bundle, read_bundle
from .circle.dataset_metadata import DatasetMetadata, Preprocessing, read_dataset_metadata
from .circle.foreign_formats import describe_foreign_model
from .circle.loading import load_model_bytes
from .circle.metadata_reader import TFLiteMetadata, default_class_names, read_tflite_metadata
from .circle.packages import Package
from .circle.reader import ModelFile, read_model
from .compiler.graph_check import GraphReport, check_graph
from .errors import ModelError, SettingsError
from .graph.decoder import DecodeSignature, find_decode_signature, has_kv_cache
from .graph.ir import Graph, Tensor
from .graph.ops import op_label
from .graph.ops.lora import LoRAFactors
from .kernels.arrays import Array
from .machine import release_pages


class MergedWeights(NamedTuple):
    """A weight tensor into which LoRA adapters have been merged."""

    tensor: Tensor
    # The adapter that turns the file's tensor into this one. None if more than adapters changed it.
    factors: LoRAFactors | None


@dataclass(frozen=True, eq=False)
class ModelState:
    """A model file, together with everything that has changed since it was read.

    It holds no trainer and no data. Each transform and each training run returns a new state.
    Integer keys and members of its collections are tensor indices.
    """

    name: str  # The model's name in messages.
    file: ModelFile  # The file as it was read.
    package: Package | None  # The nnpackage (ONE's folder or zip) that held the file, if any.
    graph: Graph  # The current graph, with weights and ranges as they would be saved.
    report: GraphReport  # The inferred shapes of `graph`, and its operators that cannot run.
    # The float master weights of trained tensors, which the graph may store less precisely.
    master_weights: Mapping[int, Array] = field(default_factory=dict)
    # Class names by output and preprocessing by input, where they override those in the file.
    class_names: Mapping[int, Sequence[str]] = field(default_factory=dict)
    preprocessing: Mapping[int, Preprocessing] = field(default_factory=dict)
    # By output, the colour of each class in segmentation masks, or -1 for a class without one.
    class_colours: Mapping[int, Sequence[int]] = field(default_factory=dict)
    keypoint_names: Mapping[int, Sequence[str]] = field(default_factory=dict)  # By output.
    new_head: frozenset[int] = frozenset()  # The weights and bias of a replaced or extended head.
    # The options that have changed the graph, such as {"num_classes": 5}.
    edits: Mapping[str, object] = field(default_factory=dict)
    bundle: Bundle | None = None  # The .litertlm container whose main model is `file`, if any.
    # The tensors that LoRA adapters have been merged into since the file was read.
    merged_weights: Mapping[int, MergedWeights] = field(default_factory=dict)

    @classmethod
    def read(cls, name: str, data: memoryview, package: Package | None = None) -> "ModelState":
        """Parse the bytes of a model file or bundle, and check its graph."""
        bundle = read_bundle(data) if is_bundle(data) else None
        file = read_model(bundle.get_section_bytes(bundle.main) if bundle else data)
        state = cls(name, file, package, file.graph, check_graph(file.graph), bundle=bundle)
        state.release_mapped_pages()
        return state

    @classmethod
    def open(cls, name: str, source: Path | bytes) -> "ModelState":
        """Load a model file, package or bundle from a path or from bytes."""
        try:
            package, data = load_model_bytes(source)
            return cls.read(name, data, package)
        except ModelError as error:
            raise ModelError(f"{name}: {describe_foreign_model(source) or error}") from None

    def with_graph(self, graph: Graph, **edit: object) -> "ModelState":
        """Return a state with this graph and no master weights, and add `edit` to `edits`."""
        edits = {**self.edits, **edit}
        return replace(self, graph=graph, report=check_graph(graph), master_weights={}, edits=edits)

    def release_mapped_pages(self) -> None:
        """Let the system drop the memory-mapped pages of the weights, after a pass over them.

        The weights stay valid: the pages are read again when they are next needed.
        """
        release_pages(self.file.data.obj)
        arrays = (merged.tensor.data for merged in self.merged_weights.values())
        buffers = {id(array.base): array.base for array in arrays if array is not None}
        for buffer in buffers.values():
            release_pages(buffer)

    @property
    def adapters(self) -> dict[int, LoRAFactors]:
        """The LoRA factors of each tensor that only adapters have changed since loading."""
        return {
            index: merged.factors
            for index, merged in self.merged_weights.items()
            if merged.factors and merged.tensor is self.graph.tensors[index]
        }

    @cached_property
    def description(self) -> TFLiteMetadata:
        """The file's standard metadata: tensor descriptions, label files and normalization."""
        try:
            return read_tflite_metadata(self.file)
        finally:
            self.release_mapped_pages()

    @cached_property
    def stored_metadata(self) -> DatasetMetadata:
        """The class names, preprocessing and mask colours that onert-train stored in the file."""
        return read_dataset_metadata(self.file)

    def decoder(self) -> DecodeSignature | None:
        """Return the structure of a language model's decode step, or None for any other model.

        The active signature must be the one that takes a single token and the KV cache.
        """
        if not has_kv_cache(self.graph):
            return None
        try:
            embedder_files = self.bundle.get_embedding_models() if self.bundle else {}
            embedders = {name: _read_token_embedder(data) for name, data in embedder_files.items()}
            return find_decode_signature(self.graph, embedders)
        except ModelError as error:
            raise ModelError(f"{self.name}: {error}") from None

    def labels(self, output: int) -> list[str]:
        """Return the class names of an output, or an empty list if none are known."""
        names = self.class_names.get(output) or self.stored_metadata.labels.get(output)
        return list(names or self.description.get_class_names(output))

    def input_preprocessing(self, index: int) -> Preprocessing:
        """Return how this input's data was prepared in training, as far as that is recorded."""
        if index in self.preprocessing:
            return self.preprocessing[index]
        return self.stored_metadata.preprocessing.get(index, Preprocessing())

    def mask_colours(self, output: int) -> Sequence[int]:
        """Return the colour of each class in the segmentation masks for this output."""
        return self.class_colours.get(output, self.stored_metadata.colours.get(output, ()))

    def keypoints(self, output: int) -> list[str]:
        """Return the names of an output's keypoints, or an empty list if none are recorded."""
        return list(self.keypoint_names.get(output, self.stored_metadata.keypoints.get(output, ())))

    def with_metadata(
        self,
        names: Mapping[int, Sequence[str]],
        preprocessing: Mapping[int, Preprocessing],
        colours: Mapping[int, Sequence[int]],
    ) -> "ModelState":
        """Return a state that saves these class names, preprocessing and mask colours in its file.

        What the model already has is ignored, as are placeholder names.
        """
        new_names = {
            output: labels
            for output, labels in names.items()
            if list(labels) != (self.labels(output) or default_class_names(len(labels)))
        }
        new_colours = {
            output: palette
            for output, palette in colours.items()
            if list(palette) != list(self.mask_colours(output))
        }
        new_preprocessing = {}
        for index, steps in preprocessing.items():
            old = self.input_preprocessing(index)
            if old.updated_with(steps) != old:
                new_preprocessing[index] = old.updated_with(steps)
        if not (new_names or new_preprocessing or new_colours):
            return self
        return replace(
            self,
            class_names={**self.class_names, **new_names},
            preprocessing={**self.preprocessing, **new_preprocessing},
            class_colours={**self.class_colours, **new_colours},
        )

    @property
    def has_untrained_head(self) -> bool:
        """Whether the last layer was replaced or extended, and nothing has trained since."""
        return bool(self.new_head and not self.master_weights)

    @property
    def has_added_classes(self) -> bool:
        """Whether `--add-classes` has extended the head since the file was read."""
        return "add_classes" in self.edits

    def changed_tensors(self) -> list[int]:
        """Return the tensors that have been added or replaced since the file was read."""
        originals = self.file.graph.tensors
        return [
            index
            for index, tensor in enumerate(self.graph.tensors)
            if index >= len(originals) or tensor is not originals[index]
        ]

    def digest(self) -> str:
        """Return a SHA-256 hash of the file and the changed tensors, which identifies the model.

        The digest of an unchanged model is the hash of its file.
        """
        digest = hashlib.sha256(self.file.data)
        for index in self.changed_tensors():
            tensor = self.graph.tensors[index]
            scale = tensor.quantization.scale if tensor.quantization else None
            digest.update(f"{index} {tensor.dtype} {tensor.shape}".encode())
            for array in tensor.data, self.master_weights.get(index), scale:
                if array is not None:
                    digest.update(np.ascontiguousarray(array).data)
        self.release_mapped_pages()
        return digest.hexdigest()

    def find_loss_tensors(self, loss_at: Sequence[str]) -> list[int]:
        """Return the tensors to attach losses to: those named in `loss_at`, or else the outputs."""
        tensors = [self._find_loss_tensor(name) for name in loss_at]
        return list(dict.fromkeys(tensors or self.graph.outputs))

    def require_runnable(self, outputs: Sequence[int]) -> None:
        """Raise `ModelError` if computing `outputs` needs an operator that is not supported."""
        if problems := self.report.list_unsupported(self.graph, outputs):
            count = "1 operator" if len(problems) == 1 else f"{len(problems)} operators"
            raise ModelError("\n  ".join([f"{self.name} has {count} that cannot run:", *problems]))

    def _find_loss_tensor(self, name: str) -> int:
        """Return the active signature's activation with this name or index."""
        graph = self.graph
        matches = [index for index in graph.producers if name in (*graph.names(index), str(index))]
        # Signatures may use the same names, so the active signature's tensors take precedence.
        matches = [
            index for index in matches if graph.entry_contains(graph.producers[index])
        ] or matches
        if len(matches) != 1:
            raise SettingsError(
                f"--loss-at: {self.name} computes no single tensor '{name}'; give its index or "
                "name as `onert-train dump --format table` shows it"
            )
        producer = graph.producers[matches[0]]
        if not graph.entry_contains(producer):
            raise SettingsError(f"--loss-at: '{name}' belongs to another --signature")
        if producer.within is not None:
            parent = op_label(graph.operations[producer.within])
            raise SettingsError(f"--loss-at: '{name}' has no single value, as it is in {parent}")
        return matches[0]


def _read_token_embedder(data: memoryview) -> Graph:
    """Read a bundle's embedder model, and select the signature that embeds a single token."""
    graph = read_model(data).graph
    for entry in graph.entries:
        if [graph.tensors[i].size for i in entry.inputs] == [1] and len(entry.outputs) == 1:
            return graph.with_entry(entry)
    raise ModelError("its embedder has no signature for one token")
