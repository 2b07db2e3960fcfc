"""`--log`: a line of JSON for each step and epoch, as it happens. docs/formats.md describes it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.columns import Notify
from ..files import PathLike, check_writable, write_file
from .results import Epoch

FORMAT = 1


class Log:
    """Without a path, it writes nothing."""

    def __init__(self, path: PathLike | None, notify: Notify) -> None:
        self._path, self._notify = Path(path) if path else None, notify
        if path:
            check_writable(path)

    def start(self, steps_done: int, epochs_done: int) -> None:
        """A run that resumes keeps the lines up to its checkpoint, so that none stands twice."""
        if not self._path or not self._path.is_file():
            return
        kept, done = [], {"step": steps_done, "epoch": epochs_done}
        for line in self._path.read_bytes().splitlines() if steps_done else ():
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                kept += [line + b"\n"] * (entry[entry["event"]] <= done[entry["event"]])
        write_file(self._path, kept)

    def step(self, step: int, loss: float) -> None:
        self._append("step", {"step": step, "loss": loss})

    def epoch(self, epoch: Epoch) -> None:
        self._append("epoch", {name: v for name, v in vars(epoch).items() if v is not None})

    def _append(self, event: str, figures: dict[str, Any]) -> None:
        if not self._path:
            return
        try:
            with self._path.open("a", newline="\n") as file:
                print(json.dumps({"format": FORMAT, "event": event, **figures}), file=file)
        except OSError as error:  # The run is worth more than its log.
            self._notify(
                f"Warning: {self._path} cannot be written ({error.strerror}); the log ends here."
            )
            self._path = None
