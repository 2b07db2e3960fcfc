"""A folder of checkpoints, from which the same command continues."""

import hashlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data.inputs import Notify
from ..data.source import Source
from ..errors import CheckpointError, DivergedError, SettingsError
from ..files import check_writable, make_folder
from ..kernels.arrays import Array
from ..settings import Settings, as_plain, flag
from .checkpoint_file import CheckpointFile, DamagedError, read_checkpoint, write_checkpoint
from .cluster import get_cluster
from .learner import Learner
from .migrations import migrated
from .problem import Problem
from .progress import Progress
from .recipe import CHOSEN, Recipe
from .results import Epoch, StopRequested

_NAME = re.compile(r"checkpoint-(\d+)\.otc")
# These may change between the parts of a run.
_FREE = ("epochs", "checkpoint_dir", "checkpoint_every", "log", "profile")
_FREE_MACHINE = ("threads", "backend", "memory_budget", "distributed")


def _identify(problem: Problem, settings: Settings) -> dict[str, Any]:
    """What makes this run the run that it is, as JSON holds it."""
    sources = [source for source in (problem.training, problem.validation) if source]
    digests = {
        feed: feed.column.digest() for feed in {f for s in sources for f in s.feeds.values()}
    }

    def digests_of(source: Source | None) -> list[str]:
        weights = [] if not source or source.sample_weights is None else [source.sample_weights]
        own = [digests[feed] for feed in source.feeds.values()] if source else []
        return [*own, *(hashlib.sha256(array.data).hexdigest() for array in weights)]

    given = {name: v for name, v in as_plain(settings).items() if name not in _FREE + _FREE_MACHINE}
    state, task = problem.state, problem.task
    return {
        "model": state.digest(),
        "data": digests_of(problem.training),
        "validation data": digests_of(problem.validation),
        "settings": {**given, **state.edits, **task.scaling},
    }


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A setting that a checkpoint does not know had its default."""
    before, now = (as_plain(Settings()) | identity["settings"] for identity in (saved, current))
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    found = [f"{flag(name)} was {before.get(name)} and is {now.get(name)}" for name in changed]
    parts = [part for part in ("model", "data", "validation data") if saved[part] != current[part]]
    return [*(f"the {part} differs" for part in parts), *found]


class Checkpoints:
    """Without a folder in the settings, it finds and saves nothing."""

    def __init__(self, problem: Problem, settings: Settings, notify: Notify) -> None:
        self._problem, self._settings, self._notify = problem, settings, notify
        self._folder = Path(settings.checkpoint_dir or "")
        self._cluster, self._number = get_cluster(settings.distributed), 0
        self._writes = bool(settings.checkpoint_dir) and self._cluster.rank == 0
        self._identity = _identify(problem, settings) if settings.checkpoint_dir else {}
        self._latest = self._cluster.agree(self._find() if self._writes else None)
        self._previous, self._saved_at = self._latest and self._latest.path, time.monotonic()

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.iterdir())
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def _find(self) -> CheckpointFile | None:
        make_folder(self._folder)
        check_writable(self._folder / "checkpoint-0.otc")
        for leftover in self._folder.glob(".checkpoint-*.partial"):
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
                self._notify(f"Warning: {problem}, so it is damaged; falling back to {path.name}.")
            return checkpoint
        if problems:
            raise CheckpointError(
                f"every checkpoint is damaged: {'; '.join(problems)}. Remove them to start again"
            )
        return None

    def resume(self, learner: Learner) -> Progress | None:
        """Brings the learner to where the latest checkpoint stands, if there is one."""
        if not (latest := self._latest):
            return None
        try:
            header = migrated(latest, self._problem)
            differences = _differences(header["identity"], self._identity)
            saved = header["progress"]
            recipe = Recipe.plain(
                replace(self._settings, **{n: header["recipe"][n] for n in CHOSEN})
            )
            sums = np.array(saved["sums"], np.float64) if saved["step"] else None
            history = [Epoch(**epoch) for epoch in saved["history"]]
            progress = Progress(history, int(saved["step"]), sums, float(saved["seconds"]))
            updates = int(header["updates"])
        except (KeyError, TypeError, ValueError, AttributeError, SettingsError):
            raise CheckpointError(f"{latest.path} has an inconsistent header") from None
        if progress.epoch + bool(progress.step) > self._settings.epochs:
            differences.append(f"it is beyond --epochs {self._settings.epochs}")
        if differences:
            raise CheckpointError(
                f"{latest.path} belongs to another run: {'; '.join(differences)}. Use another "
                "--checkpoint-dir"
            )

        def fill(name: str, array: Array) -> None:
            if self._writes:
                latest.read_into(name, array)
            self._cluster.broadcast(array)

        learner.begin(recipe)
        if "best" in header["arrays"]:
            learner.load(lambda name, array: fill("best" if name == "weights" else name, array), 0)
            progress.best = learner.snapshot()
        learner.load(fill, updates)
        self._notify(
            f"Resuming from {self._folder} after {progress.epoch} epochs and {progress.step} steps."
        )
        return progress

    @contextmanager
    def guarding(
        self, learner: Learner, progress: Progress, on_saved: Callable[[], None]
    ) -> Iterator[None]:
        """Saves a run that ends early in a whole state."""
        try:
            yield
        except (StopRequested, DivergedError):
            self.save(learner, progress)
            raise
        finally:
            if self._previous:
                on_saved()

    def save_if_due(self, learner: Learner, progress: Progress) -> None:
        if self._writes and time.monotonic() - self._saved_at >= self._settings.checkpoint_every:
            self.save(learner, progress)

    def save(self, learner: Learner, progress: Progress) -> None:
        """Keeps this checkpoint and the last good one before it."""
        if not self._writes:
            return
        recipe, learned = asdict(learner.recipe), learner.arrays()
        header = {
            "identity": self._identity,
            "recipe": {name: recipe[name] for name in CHOSEN},
            "progress": {
                "history": list(map(vars, progress.history)),
                "step": progress.step,
                "sums": [] if progress.sums is None else progress.sums.tolist(),
                "seconds": progress.seconds,
            },
            "updates": learner.updates,
        }
        arrays: dict[str, Iterable[bytes | memoryview]] = {n: [a.data] for n, a in learned.items()}
        arrays |= {"best": progress.best.chunks()} if progress.best else {}
        self._number += 1
        path = self._folder / f"checkpoint-{self._number:06}.otc"
        write_checkpoint(path, header, arrays, learned["weights"].nbytes)
        for _, old in self._numbered():
            if old not in (path, self._previous):
                old.unlink()
        self._previous, self._saved_at = path, time.monotonic()
