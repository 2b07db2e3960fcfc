"""`--log`: appends a line of JSON for each step and epoch, as it happens."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...files import check_writable, write_file
from ..results import Epoch
from ..run import Run
from .base import Callback, StepResult

FORMAT = 1


class JsonLog(Callback):
    """Writes the log. If writing fails, it warns once and the run continues."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self._path = path
        self._has_failed = False

    def on_start(self, run: Run) -> None:
        """Empty the file, but keep the lines up to the checkpoint that the run resumes from."""
        if not self._path.is_file():
            return
        progress = run.progress
        steps_done = progress.epoch * run.config.count_steps(run.setup.training) + progress.step
        done = {"step": steps_done, "epoch": progress.epoch}
        old_lines = self._path.read_bytes().splitlines() if steps_done else []
        valid_lines = []
        for line in old_lines:
            with suppress(ValueError, KeyError, TypeError):  # A crash may have cut a line short.
                entry = json.loads(line)
                event = entry["event"]
                if entry[event] <= done[event]:  # As in {"event": "step", "step": 7}.
                    valid_lines.append(line + b"\n")
        write_file(self._path, valid_lines)

    def on_step_end(self, run: Run, step: StepResult) -> None:
        self._append(run, "step", {"step": step.number, "loss": step.loss})

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        values = {name: value for name, value in asdict(epoch).items() if value is not None}
        self._append(run, "epoch", values)

    def _append(self, run: Run, event: str, values: dict[str, Any]) -> None:
        if self._has_failed:
            return
        try:
            with self._path.open("a", newline="\n") as file:
                print(json.dumps({"format": FORMAT, "event": event, **values}), file=file)
        except OSError as error:  # The run is worth more than its log.
            self._has_failed = True
            run.notifier.warn(
                f"{self._path} cannot be written ({error.strerror}); the log ends here."
            )
