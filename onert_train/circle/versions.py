"""The operator versions and LiteRT release that an edited graph needs. They are never lowered."""

import re
from collections.abc import Iterable

from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def
from ..graph.ops.base import OpVersion
from .reader import ModelFile

MIN_RUNTIME_ENTRY = "min_runtime_version"  # Names the oldest LiteRT that can run the file.


def find_version_increases(old: Graph, new: Graph) -> dict[int, OpVersion]:
    """Return the version of each operator that needs a higher one than before, by new position."""
    increases = {}
    for position, operation in enumerate(new.operations):
        # `index` is the position in the original file. Added operators have higher ones.
        is_new = operation.index >= len(old.operations)
        reads_new_tensor = max(operation.inputs, default=0) >= len(old.tensors)
        if is_new or reads_new_tensor:
            old_version = OpVersion()
        else:
            old_version = _compute_version(old.operations[operation.index], old)
        new_version = _compute_version(operation, new)
        if new_version > old_version:
            increases[position] = new_version
    return increases


def _compute_version(operation: Operation, graph: Graph) -> OpVersion:
    """Return the lowest version of an operator that supports its tensors and options."""
    compute = get_op_def(operation).version
    return compute(operation, graph.tensors) if compute else OpVersion()


def update_min_runtime(source: ModelFile, versions: Iterable[OpVersion]) -> dict[str, bytes]:
    """Return a new min_runtime_version entry if `versions` need a later release, or else {}."""
    if MIN_RUNTIME_ENTRY not in source.metadata:
        return {}
    current = source.metadata[MIN_RUNTIME_ENTRY].tobytes()
    releases = [current, *(version.release.encode() for version in versions)]
    latest = max(releases, key=_parse_release)
    if latest == current:
        return {}
    return {MIN_RUNTIME_ENTRY: latest.ljust(len(current), b"\0")}


def _parse_release(release: bytes) -> list[int]:
    """Return the numbers in a release such as b"2.14.0", ignoring padding and any other bytes."""
    return [int(number) for number in re.findall(rb"\d{1,9}", release)]
