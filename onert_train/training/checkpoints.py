"""A folder of checkpoints, from which the same command continues."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset
from ..data.inputs import Notify
from ..errors import CheckpointError, SettingsError
from ..files import check_writable, make_folder
from ..settings import RECIPE_FIELDS, Settings, flag
from .checkpoint_file import CheckpointFile, DamagedError, read_checkpoint, write_checkpoint
from .cluster import get_cluster
from .progress import Progress
from .results import Epoch
from .snapshot import Snapshot
from .task import Task
from .trainer import Trainer

_NAME = re.compile(r"checkpoint-(\d+)\.otc")
# These may change between the parts of a run.
_FREE = (
    "epochs",
    "checkpoint_dir",
    "checkpoint_every",
    "threads",
    "backend",
    "memory_budget",
    "profile",
    "distributed",
)


def identify(
    task: Task, training: Dataset, validation: Dataset | None, settings: Settings
) -> dict[str, Any]:
    """What makes this run the run that it is, as JSON holds it."""
    digests = {
        feed: feed.column.digest()
        for dataset in (training, validation)
        if dataset
        for feed in dataset.feeds
    }
    given = {name: value for name, value in asdict(settings).items() if name not in _FREE}
    identity = {
        "model": task.network.digest(),
        "data": [digests[feed] for feed in training.feeds],
        "validation data": [digests[feed] for feed in validation.feeds] if validation else [],
        "settings": given | task.network.edits | task.scaling,
    }
    as_stored: dict[str, Any] = json.loads(json.dumps(identity))
    return as_stored


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A setting that a checkpoint does not know had its default."""
    defaults = json.loads(json.dumps(asdict(Settings())))
    before, now = defaults | saved["settings"], defaults | current["settings"]
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    found = [f"{flag(name)} was {before.get(name)} and is {now.get(name)}" for name in changed]
    parts = [part for part in ("model", "data", "validation data") if saved[part] != current[part]]
    return [*(f"the {part} differs" for part in parts), *found]


class Checkpoints:
    def __init__(self, settings: Settings, identity: dict[str, Any], notify: Notify) -> None:
        assert settings.checkpoint_dir is not None
        self.folder, self.settings, self.identity = (
            Path(settings.checkpoint_dir),
            settings,
            identity,
        )
        self.cluster = get_cluster(settings.distributed)
        self._saved_at, self._number = time.monotonic(), 0
        found = self._find(notify) if self.cluster.rank == 0 else None
        self.latest = self.cluster.agree(found)
        self._previous = found and found.path

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.iterdir())
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def _find(self, notify: Notify) -> CheckpointFile | None:
        make_folder(self.folder)
        check_writable(self.folder / "checkpoint-0.otc")
        for leftover in self.folder.glob(".checkpoint-*.partial"):
            leftover.unlink()
        problems = []
        for number, path in self._numbered():
            self._number = max(self._number, number)
            try:
                checkpoint = read_checkpoint(path)
            except DamagedError as error:
                problems.append(str(error))
                continue
            for problem in problems:
                notify(f"Warning: {problem}, so it is damaged; falling back to {path.name}.")
            return checkpoint
        if problems:
            raise CheckpointError(
                f"every checkpoint is damaged: {'; '.join(problems)}. Remove them to start again"
            )
        return None

    def resumed(self) -> tuple[Settings, Progress] | None:
        """The recipe and position of the latest checkpoint, if there is one."""
        if not self.latest:
            return None
        header, path = self.latest.header, self.latest.path
        try:
            differences = _differences(header["identity"], self.identity)
            recipe = replace(
                self.settings, **{name: header["recipe"][name] for name in RECIPE_FIELDS}
            )
            progress = Progress(**header["progress"])
            progress.history = [Epoch(**epoch) for epoch in header["progress"]["history"]]
            if progress.epoch + bool(progress.step) > self.settings.epochs:
                differences.append(f"it is beyond --epochs {self.settings.epochs}")
        except (KeyError, TypeError, AttributeError, SettingsError):
            raise CheckpointError(f"{path} has an inconsistent header") from None
        if differences:
            raise CheckpointError(
                f"{path} belongs to another run: {'; '.join(differences)}. Use another "
                "--checkpoint-dir"
            )
        return recipe, progress

    def restore(self, trainer: Trainer) -> Snapshot | None:
        """Loads the weights and the optimizer's state. Returns the best weights, if kept."""
        assert self.latest is not None
        flat, best = trainer.weights.flat, None
        arrays = [
            ("weights", flat),
            *((f"state{i}", a) for i, a in enumerate(trainer.optimizer.state)),
        ]
        for name, array in [("best", flat)] * ("best" in self.latest.header["arrays"]) + arrays:
            if self.cluster.rank == 0:
                self.latest.read_into(name, array)
            self.cluster.broadcast(array)
            best = Snapshot(flat) if name == "best" else best
        trainer.optimizer.updates = int(self.latest.header.get("updates", 0))
        trainer.changed()
        return best

    @property
    def has_saved(self) -> bool:
        return self._previous is not None

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.settings.checkpoint_every

    def save(
        self, trainer: Trainer, recipe: Settings, progress: Progress, best: Snapshot | None
    ) -> None:
        """Keeps this checkpoint and the last good one before it."""
        if self.cluster.rank == 0:
            header = {
                "identity": self.identity,
                "recipe": {name: getattr(recipe, name) for name in RECIPE_FIELDS},
                "progress": asdict(progress),
                "updates": trainer.optimizer.updates,
            }
            flat = trainer.weights.flat
            arrays: dict[str, Iterable[bytes | memoryview]] = {"weights": [flat.data]}
            arrays |= {f"state{i}": [array.data] for i, array in enumerate(trainer.optimizer.state)}
            arrays |= {"best": best.chunks()} if best else {}
            self._number += 1
            path = self.folder / f"checkpoint-{self._number:06}.otc"
            write_checkpoint(path, header, arrays, flat.nbytes)
            for _, old in self._numbered():
                if old not in (path, self._previous):
                    old.unlink()
            self._previous = path
        self._saved_at = time.monotonic()
