"""The headers of older checkpoints, in the current format."""

import hashlib
from typing import Any

from .checkpoint_file import CheckpointFile
from .problem import Problem


def migrated(checkpoint: CheckpointFile, problem: Problem) -> dict[str, Any]:
    return (
        _from_format_1(checkpoint.header, problem) if checkpoint.format == 1 else checkpoint.header
    )


def _from_format_1(header: dict[str, Any], problem: Problem) -> dict[str, Any]:
    """It knew a model by its file and masters, and had one count of samples for all sums."""
    state, task, identity = problem.state, problem.task, dict(header["identity"])
    digest = hashlib.sha256(state.file.data)
    for array in state.masters.values():
        digest.update(array.tobytes())
    if identity["model"] == digest.hexdigest():
        identity["model"] = state.digest()
    *outputs, (count, _) = header["progress"]["tally"] or [(0, 0)]
    sums = []
    for (loss, right), objective in zip(outputs, task.objectives, strict=False):
        sums += [loss, count, right, count] if objective.metrics else [loss, count]
    progress = header["progress"] | {"sums": sums, "stage": "main", "head": None}
    return header | {"identity": identity, "progress": progress, "forgotten": 0, "fallback": None}
