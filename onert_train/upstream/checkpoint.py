"""Upstream's checkpoint files: all constants, Adam's moments and the step count."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ..circle.tree import Chunk
from ..edits.changes import with_constants
from ..errors import CheckpointError
from ..graph.ir import Graph, show
from ..kernels.arrays import Array
from ..state import ModelState
from ..training.learner import Learner
from .tensor_order import checkpoint_order

_HEADER = struct.Struct("<HBBIIII")  # Magic, schema, reserved, three offsets, tensor count.
_FOOTER = struct.Struct("<II")  # Updates done, and an epoch that is always 0.
_MAGIC, _SCHEMA = 429, 1


@dataclass(frozen=True)
class Saved:
    path: Path
    digest: str
    constants: dict[int, Array]
    moments: list[dict[int, Array]]  # None for SGD, two for Adam.
    updates: int


def _order(graph: Graph) -> list[int]:
    order = checkpoint_order(graph)
    for tensor in (graph.tensors[index] for index in order):
        if tensor.is_real and (tensor.dtype != np.float32 or tensor.positions is not None):
            raise CheckpointError(
                f"upstream's checkpoints are for float32 models, but '{tensor.name}' is not"
            )
    return order


def split_sections(data: bytes) -> tuple[list[list[memoryview]], int]:
    """Each section's blobs, and the number of updates."""
    if len(data) < _HEADER.size + _FOOTER.size:
        raise CheckpointError("it is cut short")
    magic, schema, _, first, second, footer, count = _HEADER.unpack_from(data)
    if (magic, schema) != (_MAGIC, _SCHEMA):
        raise CheckpointError("it is not a checkpoint of upstream's, or has a newer schema")
    if footer + _FOOTER.size != len(data):
        raise CheckpointError("it is cut short, or has bytes behind its end")
    starts = [_HEADER.size, first, second, footer] if second else [_HEADER.size, footer]
    sections = []
    for start, stop in pairwise(starts):
        if not start + 4 * count <= stop <= footer or (not second and first not in (0, footer)):
            raise CheckpointError("its sections overlap")
        edges = [*struct.unpack_from(f"<{count}I", data, start), stop]
        if edges[0] != start + 4 * count or edges != sorted(edges):
            raise CheckpointError("its offsets are out of order")
        sections.append([memoryview(data)[a:b] for a, b in pairwise(edges)])
    return sections, _FOOTER.unpack_from(data, footer)[0]


def _place(
    graph: Graph, order: Sequence[int], blobs: Sequence[memoryview], may_skip: bool
) -> dict[int, Array]:
    if len(blobs) != len(order):
        raise CheckpointError(f"it has {len(blobs)} tensors, but the model has {len(order)}")
    placed: dict[int, Array] = {}
    for position, (index, blob) in enumerate(zip(order, blobs, strict=True)):
        tensor, name = graph.tensors[index], graph.describe(index)
        if may_skip and not len(blob):
            continue
        if len(blob) != tensor.size * tensor.dtype.itemsize:
            raise CheckpointError(
                f"its tensor {position} has {len(blob)} bytes, but should be {name}, {tensor.dtype}"
                f" {show(tensor.shape)}"
            )
        values = np.frombuffer(blob, tensor.dtype).reshape(tensor.shape).copy()
        is_fixed = not tensor.is_real or not np.isfinite(values).all()
        if is_fixed and not np.array_equal(values, np.asarray(tensor.data)):
            raise CheckpointError(
                f"its tensor {position} is not finite, or is not the model's {name}"
            )
        if not np.array_equal(placed.setdefault(index, values), values):
            raise CheckpointError(
                f"upstream trained a copy of {name} for each operator that reads it, and the file "
                "does not say which copy is whose"
            )
    return placed


def read_saved(path: Path, graph: Graph) -> Saved:
    try:
        data, order = path.read_bytes(), _order(graph)
        (weights, *moments), updates = split_sections(data)
        constants = _place(graph, order, weights, False)
        placed = [_place(graph, order, section, True) for section in moments]
        if placed and any((values < 0).any() for values in placed[1].values()):
            raise CheckpointError("its second moments are negative")
        return Saved(path, hashlib.sha256(data).hexdigest(), constants, placed, updates)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except CheckpointError as error:
        raise CheckpointError(f"{path} cannot be loaded: {error}") from None


def with_constants_of(saved: Saved, state: ModelState) -> ModelState:
    real = {i: values for i, values in saved.constants.items() if values.dtype.kind == "f"}
    return with_constants(state, real, checkpoint=saved.digest)


def load_optimizer(saved: Saved, learner: Learner) -> None:
    """Tensors that were frozen in the checkpoint start with moments of zero, as upstream's do."""
    recipe = learner.recipe
    if bool(saved.moments) != (recipe.optimizer != "sgd"):
        made_with = "adam" if saved.moments else "sgd"
        raise CheckpointError(
            f"{saved.path} was made with {made_with}, but this run uses {recipe.optimizer}"
        )
    for ours, theirs in zip(learner.moments(), saved.moments, strict=False):
        for index in theirs.keys() & ours.keys():
            ours[index][...] = theirs[index]
    learner.updates = saved.updates


def serialize_checkpoint(learner: Learner) -> list[Chunk]:
    settings = learner.info().settings
    if settings.momentum or settings.lora_rank:
        raise CheckpointError(
            "upstream's checkpoints have no room for momentum or low-rank adapters"
        )
    graph = learner.export(shared=True).graph
    order, absent = _order(graph), np.zeros(0, np.float32)
    sections = [[np.ascontiguousarray(graph.tensors[index].data) for index in order]]
    sections += [[moments.get(index, absent) for index in order] for moments in learner.moments()]

    chunks: list[Chunk] = []
    starts = [_HEADER.size]
    for section in sections:
        *offsets, end = accumulate(
            (blob.nbytes for blob in section), initial=starts[-1] + 4 * len(order)
        )
        if end >= 2**32:
            raise CheckpointError("upstream's checkpoints cannot be larger than 4 GB")
        chunks += [
            struct.pack(f"<{len(order)}I", *offsets),
            *(blob.reshape(-1).view(np.uint8).data for blob in section),
        ]
        starts.append(end)
    header = _HEADER.pack(
        _MAGIC, _SCHEMA, 0, starts[1], starts[2] if len(sections) > 1 else 0, starts[-1], len(order)
    )
    return [header, *chunks, _FOOTER.pack(learner.updates, 0)]
