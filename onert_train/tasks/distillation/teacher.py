"""Opens the teacher that `--teacher` names, and reads the loss weights of teacher and labels."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...analysis.model_info import ModelInfo
from ...analysis.signatures import list_signatures
from ...errors import ModelError
from ...settings import SELF_TEACHER, Settings, split_by_output
from ...state import ModelState
from ...transforms.entry_point import select_entry_point

# The names by which `--loss-weight` refers to the distillation loss and to the supervised loss.
TEACHER = "teacher"
LABELS = "labels"


class Teacher(NamedTuple):
    """The model whose outputs the student learns."""

    model: ModelInfo
    is_self: bool = False  # Whether it is the student before training. That limits forgetting.

    @property
    def state(self) -> ModelState:
        return self.model.state


def open_teacher(student: ModelState, settings: Settings) -> Teacher | None:
    """Return the teacher that the settings name, or None if they name none."""
    if settings.teacher is None:
        return None
    if settings.teacher == SELF_TEACHER:
        return Teacher(ModelInfo(student), is_self=True)
    try:
        state = ModelState.open(os.fspath(settings.teacher), Path(settings.teacher))
    except ModelError as error:
        raise ModelError(f"the teacher {error}") from None
    signature = settings.signature if settings.signature in list_signatures(state.graph) else None
    # The sizes are compared first, because hashing a large file is slow.
    is_self = len(state.file.data) == len(student.file.data) and state.digest() == student.digest()
    return Teacher(ModelInfo(select_entry_point(state, signature, tuple(settings.state))), is_self)


def get_loss_weight(name: str, settings: Settings) -> float:
    """Return the weight that `--loss-weight` gives to `TEACHER` or `LABELS`. The default is 1."""
    return float(split_by_output(settings.loss_weight).get(name, 1))


def strip_teacher_weights(settings: Settings) -> Settings:
    """Return the settings without the loss weights of `TEACHER` and `LABELS`."""
    weights = split_by_output(settings.loss_weight)
    by_output = {name: weight for name, weight in weights.items() if name not in (TEACHER, LABELS)}
    return replace(settings, loss_weight=by_output)
