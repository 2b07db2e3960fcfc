"""A folder of checkpoints, from which the same command continues."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from ..data.columns import Notify
from ..errors import CheckpointError, DivergedError, Error, SettingsError
from ..files import check_writable, claiming, discard, make_folder
from ..kernels.arrays import Array
from ..settings import Settings
from .checkpoint_file import CheckpointFile, DamagedError, read_checkpoint, write_checkpoint
from .checkpoint_header import Saved, differences_between, header_of, identify, parse_header
from .cluster import get_cluster
from .learner import Learner
from .migrations import migrated
from .problem import Problem
from .progress import Fallback, Progress, Stage
from .results import StopRequested

_NAME = re.compile(r"checkpoint-(\d+)\.otc")
_EPOCHS_ALL_SAVED, _MOST_TIME_SHARE = 100, 0.05


class Checkpoints:
    """Use it as a context manager. Without a folder in the settings, it finds and saves nothing."""

    def __init__(
        self, problem: Problem, settings: Settings, notify: Notify, on_saved: Callable[[], None]
    ) -> None:
        """`on_saved` is called if the run ends early, and can go on from the folder."""
        self._problem, self._settings = problem, settings
        self._notify, self._on_saved = notify, on_saved
        self._folder, self._held = Path(settings.checkpoint_dir or ""), ExitStack()
        self._cluster, self._number = get_cluster(settings.distributed), 0
        self._writes = bool(settings.checkpoint_dir) and self._cluster.rank == 0
        self._saved_at, self._seconds_to_save = time.monotonic(), 0.0

    def __enter__(self) -> Self:
        with ExitStack() as held:
            if self._writes:
                make_folder(self._folder)
                if held.enter_context(claiming(self._folder)) is False:
                    raise CheckpointError(
                        f"another run is using {self._folder}; give each its own --checkpoint-dir"
                    )
            settings = self._settings
            self._identity = identify(self._problem, settings) if settings.checkpoint_dir else {}
            self._latest = latest = self._cluster.agree(self._find() if self._writes else None)
            self._previous, self._saved = latest and latest.path, latest and self._read(latest)
            self._held = held.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.iterdir())
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def _find(self) -> CheckpointFile | None:
        check_writable(self._folder / "checkpoint-0.otc")
        for leftover in self._folder.glob(".checkpoint-*.partial"):
            discard(leftover)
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

    def _read(self, latest: CheckpointFile) -> Saved:
        """Refuses another run's."""
        try:
            header = migrated(latest, self._problem)
            differences = differences_between(header["identity"], self._identity)
            saved = parse_header(header, self._settings)
        except (KeyError, TypeError, ValueError, AttributeError, SettingsError):
            raise CheckpointError(f"{latest.path} has an inconsistent header") from None
        progress = saved.progress
        if (
            progress.stage == "main"
            and progress.epoch + bool(progress.step) > self._settings.epochs
        ):
            differences.append(f"it is beyond --epochs {self._settings.epochs}")
        if differences:
            raise CheckpointError(
                f"{latest.path} belongs to another run: {'; '.join(differences)}. Use another "
                "--checkpoint-dir"
            )
        return saved

    def resume(self, learner: Learner, stage: Stage) -> Progress | None:
        """Brings the learner to where the latest checkpoint stands, if that is in this stage."""
        latest, saved = self._latest, self._saved
        if not (latest and saved and saved.progress.stage == stage):
            return None

        def load(weights: str) -> None:
            def fill(name: str, array: Array) -> None:
                if self._writes:
                    latest.read_into(weights if name == "weights" else name, array)
                self._cluster.broadcast(array)

            learner.load(fill, saved.updates, saved.forgotten)
            learner.regrid(saved.grids.get(weights, {}))

        progress = saved.progress
        learner.begin(replace(learner.recipe, **saved.recipe))
        if "best" in latest.header["arrays"]:
            load("best")
            progress.best = learner.snapshot()
        if saved.fallback:
            load("fallback")
            progress.fallback = Fallback(learner.snapshot(), *saved.fallback)
        load("weights")
        self._notify(
            f"Resuming from {self._folder} after {progress.epoch} epochs and {progress.step} steps"
            f"{' of the head stage' * (stage == 'head')}."
        )
        return progress

    @contextmanager
    def guarding(self, learner: Learner, progress: Progress) -> Iterator[None]:
        """Saves a run that ends early in a whole state."""
        try:
            yield
        except (StopRequested, DivergedError):
            self.save(learner, progress)
            if self._previous:
                self._on_saved()
            raise
        except Exception:  # Its data may be gone, so this checkpoint alone is no rescue.
            with suppress(Error):
                self.save(learner, progress)
            raise

    def save_if_due(self, learner: Learner, progress: Progress) -> None:
        if self._writes and time.monotonic() - self._saved_at >= self._settings.checkpoint_every:
            self.save(learner, progress)

    def save_epoch(self, learner: Learner, progress: Progress) -> None:
        """Each holds all epochs so far, so a run of very many short ones leaves some out."""
        settings = self._settings
        is_last = progress.epoch == settings.epochs or progress.has_stalled(settings.early_stop)
        is_cheap = self._seconds_to_save < _MOST_TIME_SHARE * (time.monotonic() - self._saved_at)
        if is_last or is_cheap or progress.epoch <= _EPOCHS_ALL_SAVED:
            self.save(learner, progress)

    def save(self, learner: Learner, progress: Progress) -> None:
        """Keeps this checkpoint and the last good one before it."""
        if not self._writes:
            return
        started, learned = time.monotonic(), learner.arrays()
        arrays: dict[str, Iterable[bytes | memoryview]] = {n: [a.data] for n, a in learned.items()}
        arrays |= {"best": progress.best.chunks()} if progress.best else {}
        arrays |= {"fallback": progress.fallback.weights.chunks()} if progress.fallback else {}
        self._number += 1
        path, header = (
            self._folder / f"checkpoint-{self._number:06}.otc",
            header_of(learner, progress),
        )
        write_checkpoint(
            path, {"identity": self._identity, **header}, arrays, learned["weights"].nbytes
        )
        for _, old in self._numbered():
            if old not in (path, self._previous):
                discard(old)
        self._previous, self._saved_at = path, time.monotonic()
        self._seconds_to_save = self._saved_at - started
