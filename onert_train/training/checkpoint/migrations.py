"""Converts the headers of older checkpoints to the current format."""

import hashlib
from typing import Any

from ...state import ModelState
from ...tasks.bound_task import BoundTask
from ..setup import TrainingSetup
from .file import CheckpointFile


def migrate_header(checkpoint: CheckpointFile, setup: TrainingSetup) -> dict[str, Any]:
    """Return the checkpoint's header in the current format."""
    header = checkpoint.header
    if checkpoint.format < 2:
        header = _migrate_format_1(header, setup)
    if checkpoint.format < 3:
        header = _migrate_format_2(header)
    if checkpoint.format < 4:
        header = _migrate_format_3(header)
    return header


def _migrate_format_3(header: dict[str, Any]) -> dict[str, Any]:
    """Add the recipe's layer decay and L2-SP penalty, which were off."""
    return header | {"recipe": header["recipe"] | {"layer_decay": 1.0, "l2_sp": 0.0}}


def _migrate_format_2(header: dict[str, Any]) -> dict[str, Any]:
    """Move the rollback's values, which had a key of their own, to those of the callbacks."""
    rollback = header["fallback"]
    return header | {"callbacks": {"fallback": rollback} if rollback else {}}


def _migrate_format_1(header: dict[str, Any], setup: TrainingSetup) -> dict[str, Any]:
    """Convert the model's digest and the epoch's sums. Format 1 had no head stage or rollback."""
    identity = dict(header["identity"])
    if identity["model"] == _compute_format_1_digest(setup.state):
        identity["model"] = setup.state.digest()
    sums = _convert_tally(header["progress"]["tally"], setup.task)
    progress = header["progress"] | {"sums": sums, "stage": "main", "head": None}
    return header | {"identity": identity, "progress": progress, "forgotten": 0, "fallback": None}


def _compute_format_1_digest(state: ModelState) -> str:
    """Return the digest by which format 1 identified a model: of its file and master weights."""
    digest = hashlib.sha256(state.file.data)
    for array in state.master_weights.values():
        digest.update(array.tobytes())
    return digest.hexdigest()


def _convert_tally(tally: list[list[float]] | None, task: BoundTask) -> list[float]:
    """Return the current epoch's sums, in which each loss and accuracy has its own sample count.

    A tally had one row (loss, correct answers) per output, and a last row with the sample count.
    """
    if not tally:
        return []
    *outputs, (sample_count, _) = tally
    sums = []
    for (loss, correct), objective in zip(outputs, task.objectives, strict=False):
        sums += [loss, sample_count]
        if objective.metrics:
            sums += [correct, sample_count]
    return sums
