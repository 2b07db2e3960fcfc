"""Reading and writing of upstream's checkpoints: all constants, Adam's moments and the step count.

A file has a header, a section of constants, for Adam one section for each of its two moments, and a
footer. A section is a table of file offsets followed by the raw bytes of each tensor (its *blob*),
in the order of `tensor_order`. The moments of a tensor that is not trained are empty blobs.

"Upstream" is `onert_train`, the training tool of Samsung ONE.
"""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ..circle.flatbuffer import Chunk
from ..errors import CheckpointError
from ..graph.ir import Graph, format_shape
from ..kernels.arrays import Array
from ..state import ModelState
from ..training.exporter import ModelExporter
from ..training.trainer import Trainer
from ..transforms.changes import with_constants
from .tensor_order import compute_checkpoint_order

# Magic, schema version, reserved, the offsets of both moments and of the footer, tensor count.
_HEADER = struct.Struct("<HBBIIII")
_FOOTER = struct.Struct("<II")  # The number of optimizer steps, and an epoch that is always 0.
_MAGIC = 429
_SCHEMA_VERSION = 1


@dataclass(frozen=True)
class UpstreamCheckpoint:
    """The contents of one of upstream's checkpoints. Arrays are keyed by tensor index."""

    path: Path
    sha256: str
    constants: dict[int, Array]
    moments: list[dict[int, Array]]  # Empty for SGD; the first and second moments for Adam.
    num_steps: int


def _list_stored_tensors(graph: Graph) -> list[int]:
    """Return the tensors of a checkpoint in file order. All weights must be dense float32."""
    order = compute_checkpoint_order(graph)
    for index in order:
        tensor = graph.tensors[index]
        if tensor.is_real and (tensor.dtype != np.float32 or tensor.positions is not None):
            raise CheckpointError(
                f"upstream's checkpoints are for float32 models, but '{tensor.name}' is not"
            )
    return order


def split_sections(data: bytes) -> tuple[list[list[memoryview]], int]:
    """Return the blobs of each section of a checkpoint file, and the number of optimizer steps."""
    if len(data) < _HEADER.size + _FOOTER.size:
        raise CheckpointError("it is cut short")
    header = _HEADER.unpack_from(data)
    magic, version, _, moment1_start, moment2_start, footer_start, num_tensors = header
    if (magic, version) != (_MAGIC, _SCHEMA_VERSION):
        raise CheckpointError("it is not a checkpoint of upstream's, or has a newer schema")
    if footer_start + _FOOTER.size != len(data):
        raise CheckpointError("it is cut short, or has extra bytes at its end")
    if moment2_start:
        section_bounds = [_HEADER.size, moment1_start, moment2_start, footer_start]
    elif moment1_start in (0, footer_start):
        section_bounds = [_HEADER.size, footer_start]
    else:
        raise CheckpointError("its sections overlap")
    sections = []
    for start, stop in pairwise(section_bounds):
        blobs_start = start + 4 * num_tensors
        if not blobs_start <= stop <= footer_start:
            raise CheckpointError("its sections overlap")
        blob_bounds = [*struct.unpack_from(f"<{num_tensors}I", data, start), stop]
        if blob_bounds[0] != blobs_start or blob_bounds != sorted(blob_bounds):
            raise CheckpointError("its offsets are out of order")
        sections.append([memoryview(data)[begin:end] for begin, end in pairwise(blob_bounds)])
    num_steps, _ = _FOOTER.unpack_from(data, footer_start)
    return sections, num_steps


def _decode_section(
    graph: Graph, order: Sequence[int], blobs: Sequence[memoryview], allow_empty: bool
) -> dict[int, Array]:
    """Return a section's blobs as arrays by tensor index, after checking them against the model."""
    if len(blobs) != len(order):
        raise CheckpointError(f"it has {len(blobs)} tensors, but the model has {len(order)}")
    arrays: dict[int, Array] = {}
    for position, (index, blob) in enumerate(zip(order, blobs, strict=True)):
        if allow_empty and not len(blob):
            continue
        tensor = graph.tensors[index]
        name = graph.describe(index)
        if len(blob) != tensor.size * tensor.dtype.itemsize:
            raise CheckpointError(
                f"its tensor {position} has {len(blob)} bytes, but should be {name}, {tensor.dtype}"
                f" {format_shape(tensor.shape)}"
            )
        values = np.frombuffer(blob, tensor.dtype).reshape(tensor.shape).copy()
        # Training changes no integer constant, and must not have produced infinities or NaNs.
        must_be_unchanged = not tensor.is_real or not np.isfinite(values).all()
        if must_be_unchanged and not np.array_equal(values, np.asarray(tensor.data)):
            raise CheckpointError(
                f"its tensor {position} is not finite, or is not the model's {name}"
            )
        first_copy = arrays.setdefault(index, values)
        if not np.array_equal(first_copy, values):
            raise CheckpointError(
                f"upstream trained a copy of {name} for each operator that reads it, and the file "
                "does not say which copy is whose"
            )
    return arrays


def read_upstream_checkpoint(path: Path, graph: Graph) -> UpstreamCheckpoint:
    """Read a checkpoint of the model `graph`. Raise `CheckpointError` if it does not match."""
    try:
        data = path.read_bytes()
        order = _list_stored_tensors(graph)
        (constant_blobs, *moment_blobs), num_steps = split_sections(data)
        constants = _decode_section(graph, order, constant_blobs, allow_empty=False)
        moments = [_decode_section(graph, order, blobs, allow_empty=True) for blobs in moment_blobs]
        if moments and any((values < 0).any() for values in moments[1].values()):
            raise CheckpointError("its second moments are negative")
        return UpstreamCheckpoint(
            path, hashlib.sha256(data).hexdigest(), constants, moments, num_steps
        )
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except CheckpointError as error:
        raise CheckpointError(f"{path} cannot be loaded: {error}") from None


def load_weights(checkpoint: UpstreamCheckpoint, state: ModelState) -> ModelState:
    """Return the model with the checkpoint's float constants as its weights."""
    weights = {
        index: values for index, values in checkpoint.constants.items() if values.dtype.kind == "f"
    }
    return with_constants(state, weights, checkpoint=checkpoint.sha256)


def _get_moments(trainer: Trainer) -> list[dict[int, Array]]:
    """Return writable views of the optimizer's state, by tensor index."""
    # The optimizer skips weights that have had no gradient yet, but these may now get moments.
    trainer.executable.mark_all_weights_touched()
    return [trainer.weights.split_by_tensor(array) for array in trainer.optimizer.state]


def load_optimizer(checkpoint: UpstreamCheckpoint, trainer: Trainer) -> None:
    """Restore the optimizer's moments and step count from a checkpoint.

    Tensors that were frozen in the checkpoint start with moments of zero, as they do in upstream.
    """
    recipe = trainer.recipe
    optimizer = recipe.optimizer
    if bool(checkpoint.moments) != (optimizer != "sgd"):
        stored_optimizer = "adam" if checkpoint.moments else "sgd"
        raise CheckpointError(
            f"{checkpoint.path} was made with {stored_optimizer}, but this run uses {optimizer}"
        )
    for moments, stored_moments in zip(_get_moments(trainer), checkpoint.moments, strict=False):
        for index in stored_moments.keys() & moments.keys():
            moments[index][...] = stored_moments[index]
    trainer.step_count = checkpoint.num_steps


def serialize_checkpoint(trainer: Trainer) -> list[Chunk]:
    """Return a checkpoint file with the run's current weights and optimizer state."""
    settings = trainer.config.settings
    if settings.momentum or settings.lora_rank:
        raise CheckpointError(
            "upstream's checkpoints have no room for momentum or low-rank adapters"
        )
    graph = ModelExporter(trainer).export(share_weights=True).graph
    order = _list_stored_tensors(graph)
    empty = np.zeros(0, np.float32)
    sections = [[np.ascontiguousarray(graph.tensors[index].data) for index in order]]
    sections += [
        [moments.get(index, empty) for index in order] for moments in _get_moments(trainer)
    ]

    chunks: list[Chunk] = []
    section_ends = []
    end = _HEADER.size
    for arrays in sections:
        sizes = (array.nbytes for array in arrays)
        *offsets, end = accumulate(sizes, initial=end + 4 * len(order))
        if end >= 2**32:
            raise CheckpointError("upstream's checkpoints cannot be larger than 4 GB")
        chunks.append(struct.pack(f"<{len(order)}I", *offsets))
        chunks += [array.reshape(-1).view(np.uint8).data for array in arrays]
        section_ends.append(end)
    moment1_start = section_ends[0]
    moment2_start = section_ends[1] if len(sections) > 1 else 0
    header = _HEADER.pack(_MAGIC, _SCHEMA_VERSION, 0, moment1_start, moment2_start, end, len(order))
    return [header, *chunks, _FOOTER.pack(trainer.step_count, 0)]
