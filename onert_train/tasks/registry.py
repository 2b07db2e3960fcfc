"""The list of tasks. It imports a task on first use, so that `--help` can read the names."""

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import SettingsError

if TYPE_CHECKING:
    from .base import Task

# The name for `--task`, and the package whose module `task` defines `TASK`. Tasks are asked in
# this order whether they match a run, so specific ones come before general ones.
_BUILT_IN = {
    "language": "causal_lm",
    "embed": "embed",
    "reconstruct": "anomaly",
    "keypoints": "keypoints",
    "detect": "detect",
    "segment": "segment",
    "classify": "classify",
    "regress": "regress",
}
_registered: dict[str, "Task"] = {}


def register_task(task: "Task") -> None:
    """Add a task from outside this package. It is asked before the built-in ones."""
    if task.name in list_task_names():
        raise ValueError(f"there is a task '{task.name}' already")
    _registered[task.name] = task


def list_task_names() -> list[str]:
    return [*_registered, *_BUILT_IN]


def get_task(name: str) -> "Task":
    if name not in list_task_names():
        raise SettingsError(f"--task must be one of {', '.join(list_task_names())}, not {name}")
    if name in _registered:
        return _registered[name]
    module = importlib.import_module(f".{_BUILT_IN[name]}.task", __package__)
    task: Task = module.TASK
    return task


def iterate_tasks() -> Iterator["Task"]:
    return map(get_task, list_task_names())
