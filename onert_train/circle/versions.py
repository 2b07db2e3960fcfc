"""The versions of operators that an edited graph needs. They only ever rise."""

import re
from collections.abc import Iterable

from ..graph.ir import Graph, Operation
from ..graph.ops import rule_of
from ..graph.ops.base import Version
from .reader import ModelFile

RELEASE_ENTRY = "min_runtime_version"


def needed_versions(old: Graph, new: Graph) -> dict[int, Version]:
    """By position in `new`, for the operators that need more than they did in `old`."""
    needed = {}
    for position, operation in enumerate(new.operations):
        before = old.operations[operation.index] if operation.index < len(old.operations) else None
        is_rewired = not before or max(operation.inputs, default=0) >= len(old.tensors)
        if (version := _version(operation, new)) > (
            _version(before, old) if before and not is_rewired else Version()
        ):
            needed[position] = version
    return needed


def _version(operation: Operation, graph: Graph) -> Version:
    versioning = rule_of(operation).version
    return versioning(operation, graph.tensors) if versioning else Version()


def release_entry(source: ModelFile, versions: Iterable[Version]) -> dict[str, bytes]:
    """The metadata that names the oldest LiteRT for the file, if that is now a later one."""
    if RELEASE_ENTRY not in source.metadata:
        return {}
    stated = source.metadata[RELEASE_ENTRY].tobytes()
    releases = [stated, *(version.release.encode() for version in versions)]
    latest = max(releases, key=lambda text: [int(n) for n in re.findall(rb"\d{1,9}", text)])
    return {} if latest is stated else {RELEASE_ENTRY: latest.ljust(len(stated), b"\0")}
