"""`Checkpoints`: saves a run to a folder, from which the same command resumes it.

A run may have a "head" stage, in which only the last layer trains, before its "main" stage. The
*recipe* is the optimizer's settings and the learning rate schedule.
"""

import re
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ...errors import CheckpointError, DivergedError, Error, SettingsError
from ...files import check_writable, make_folder, try_delete, try_lock
from ...kernels.arrays import Array
from ...messages import Notifier
from ..callbacks.base import Callback, CallbackState, StepResult
from ..config import RunConfig
from ..results import Epoch, StopRequested
from ..run import Run
from ..setup import TrainingSetup
from ..trainer import Trainer
from .file import CheckpointFile, DamagedCheckpointError, read_checkpoint, write_checkpoint
from .header import (
    WEIGHTS,
    SavedRun,
    digest_model,
    identify_run,
    list_differences,
    make_header,
    parse_header,
)
from .migrations import migrate_header

_FILE_NAME = re.compile(r"checkpoint-(\d+)\.otc")
# A header lists all epochs so far, so saving gets slower. The first epochs are always saved, and
# later ones only while saving takes less than this share of the time.
_EPOCHS_ALWAYS_SAVED = 100
_MAX_SAVING_SHARE = 0.05


class Checkpoints(Callback):
    """Saves the trainer and the state of every other callback.

    Use it as a context manager, which locks the folder. Without a folder it does nothing. Under MPI
    only rank 0 touches the files, and it sends what it loads to the other ranks.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        config: RunConfig,
        notifier: Notifier,
        follows_earlier_stage: bool,
    ) -> None:
        """`follows_earlier_stage` says that an earlier stage of this command made the model.

        If that stage has trained on since, this one's checkpoints are stale, and it starts afresh.
        """
        self._follows_earlier_stage = follows_earlier_stage
        self._setup = setup
        self._config = config
        self._notifier = notifier
        self._cluster = config.hardware.cluster
        self._folder = config.checkpoint_dir or Path()
        self._is_writer = config.checkpoint_dir is not None and self._cluster.rank == 0
        self._lock = ExitStack()
        self._identity: dict[str, Any] = {}
        self._loaded: tuple[CheckpointFile, SavedRun] | None = None
        self._last_path: Path | None = None
        self._last_number = 0
        self._last_save_time = time.monotonic()
        self._save_seconds = 0.0

    def __enter__(self) -> Self:
        with ExitStack() as lock:
            if self._is_writer:
                make_folder(self._folder)
                if lock.enter_context(try_lock(self._folder)) is False:
                    raise CheckpointError(
                        f"another run is using {self._folder}; give each its own --checkpoint-dir"
                    )
            if self._config.checkpoint_dir:
                self._identity = identify_run(self._setup, self._config.settings)
            latest = self._find_latest() if self._is_writer else None
            latest = self._cluster.broadcast_object(latest)
            if latest and not self._is_stale(latest):
                self._loaded = latest, self._check_header(latest)
                self._last_path = latest.path
            self._lock = lock.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.close()

    def _list_files(self) -> list[tuple[int, Path]]:
        """Return the checkpoints with their numbers, the newest first."""
        matches = ((_FILE_NAME.fullmatch(path.name), path) for path in self._folder.iterdir())
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def _find_latest(self) -> CheckpointFile | None:
        """Return the newest checkpoint that is not damaged."""
        check_writable(self._folder / "checkpoint-0.otc")
        for leftover in self._folder.glob(".checkpoint-*.partial"):
            try_delete(leftover)
        errors = []
        for number, path in self._list_files():
            self._last_number = max(self._last_number, number)
            try:
                checkpoint = read_checkpoint(path)
            except DamagedCheckpointError as error:
                errors.append(str(error))
                continue
            for message in errors:
                self._notifier.warn(f"{message}, so it is damaged; falling back to {path.name}.")
            return checkpoint
        if errors:
            raise CheckpointError(
                f"every checkpoint is damaged: {'; '.join(errors)}. Remove them to start again"
            )
        return None

    def _is_stale(self, checkpoint: CheckpointFile) -> bool:
        saved_model = _get_identity(checkpoint).get("model")
        return self._follows_earlier_stage and saved_model != self._identity["model"]

    def _check_header(self, checkpoint: CheckpointFile) -> SavedRun:
        """Parse a checkpoint's header, and refuse it if it belongs to another run."""
        try:
            header = migrate_header(checkpoint, self._setup)
            differences = list_differences(header["identity"], self._identity)
            saved = parse_header(header, self._config.settings)
        except (KeyError, TypeError, ValueError, AttributeError, SettingsError):
            raise CheckpointError(f"{checkpoint.path} has an inconsistent header") from None
        progress = saved.progress
        epochs_begun = progress.epoch + 1 if progress.step else progress.epoch
        if progress.stage == "main" and epochs_begun > self._config.epochs:
            differences.append(f"it is beyond --epochs {self._config.epochs}")
        if differences:
            raise CheckpointError(
                f"{checkpoint.path} belongs to another run: {'; '.join(differences)}. Use another "
                "--checkpoint-dir"
            )
        return saved

    @property
    def is_in_head_stage(self) -> bool:
        """Whether the run is to be resumed in the stage that trains only the last layer."""
        return self._loaded is not None and self._loaded[1].progress.stage == "head"

    def resume(self, run: Run) -> bool:
        """Load the latest checkpoint if it is of this run's stage, and return whether it was."""
        if self._loaded is None:
            return False
        _, saved = self._loaded
        if saved.progress.stage != run.progress.stage:
            return False
        trainer = run.trainer
        trainer.start_recipe(replace(trainer.recipe, **saved.recipe))
        for callback in run.callbacks:
            self._restore_callback(callback, trainer)
        self._load_weights(trainer, WEIGHTS)
        for name, array in _name_optimizer_state(trainer).items():
            self._read_array(name, array)
        trainer.step_count = saved.step_count
        trainer.optimizer_reset_step = saved.optimizer_reset_step
        # The optimizer skips weights that have had no gradient in this process. With restored
        # moments, it must update those too.
        trainer.executable.mark_all_weights_touched()

        run.progress = progress = saved.progress
        run.is_resumed = True
        run.use_trained_weights()
        stage = " of the head stage" if progress.stage == "head" else ""
        self._notifier.info(
            f"Resuming from {self._folder} after {progress.epoch} epochs and {progress.step} "
            f"steps{stage}."
        )
        return True

    def _restore_callback(self, callback: Callback, trainer: Trainer) -> None:
        """Give a callback its saved state, if the checkpoint has one."""
        assert self._loaded is not None
        checkpoint, saved = self._loaded
        weights = None
        if callback.name in checkpoint.header["arrays"]:
            # The trainer's array serves as scratch space. Its own weights are loaded last.
            self._load_weights(trainer, callback.name)
            weights = trainer.snapshot()
        values = saved.callback_values.get(callback.name)
        if weights or values:
            try:
                callback.load_state_dict(CallbackState(weights, values))
            except KeyError:
                raise CheckpointError(f"{checkpoint.path} has an inconsistent header") from None

    def _load_weights(self, trainer: Trainer, name: str) -> None:
        """Give the trainer the weights in this array, with their scales and zero points."""
        assert self._loaded is not None
        _, saved = self._loaded
        self._read_array(name, trainer.weights.flat)
        trainer.mark_weights_changed()
        trainer.set_quantization(saved.quantization.get(name, {}))

    def _read_array(self, name: str, array: Array) -> None:
        """Overwrite `array` on all ranks with the checkpoint's array of this name."""
        assert self._loaded is not None
        checkpoint, _ = self._loaded
        if self._is_writer:
            checkpoint.read_into(name, array)
        self._cluster.broadcast(array)

    def on_step_end(self, run: Run, step: StepResult) -> None:
        if time.monotonic() - self._last_save_time >= self._config.checkpoint_every:
            self.save(run)

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        if run.progress.stage == "head":  # Its epochs are too short to be worth it.
            return
        elapsed = time.monotonic() - self._last_save_time
        is_cheap = self._save_seconds < _MAX_SAVING_SHARE * elapsed
        if run.is_finished or is_cheap or epoch.epoch <= _EPOCHS_ALWAYS_SAVED:
            self.save(run)

    def on_interrupt(self, run: Run, error: BaseException) -> None:
        if isinstance(error, StopRequested | DivergedError):
            self.save(run)
            run.is_resumable = self._last_path is not None
        else:
            # After other errors, such as unreadable data, resuming may fail too. `is_resumable`
            # stays False, so that the command also writes the weights to a model file.
            with suppress(Error):
                self.save(run)

    def save(self, run: Run) -> None:
        """Write a checkpoint, and delete all others but the one last saved or loaded."""
        if not self._is_writer:
            return
        started = time.monotonic()
        flat = run.trainer.weights.flat
        states = {c.name: state for c in run.callbacks if (state := c.state_dict())}
        arrays: dict[str, Iterable[bytes | memoryview]] = {WEIGHTS: [flat.data]}
        arrays |= {name: [a.data] for name, a in _name_optimizer_state(run.trainer).items()}
        for name, state in states.items():
            if state.weights:
                arrays[name] = state.weights.read_chunks()
        header = {"identity": self._identity, **make_header(run, states)}
        self._last_number += 1
        path = self._folder / f"checkpoint-{self._last_number:06}.otc"
        write_checkpoint(path, header, arrays, flat.nbytes)
        for _, old in self._list_files():
            if old not in (path, self._last_path):
                try_delete(old)
        self._last_path = path
        self._last_save_time = time.monotonic()
        self._save_seconds = self._last_save_time - started


def _name_optimizer_state(trainer: Trainer) -> dict[str, Array]:
    """Return the optimizer's arrays by their names in a checkpoint."""
    return {f"state{index}": array for index, array in enumerate(trainer.optimizer.state)}


def has_run_without_kept_classes(folder: Path) -> bool:
    """Return whether a folder has the checkpoint of a run that does not keep absent classes.

    Such a run must resume with the same loss. Those of release 0.1.0 never kept them.
    """
    checkpoint = _peek_at_latest(folder)
    return checkpoint is not None and not _get_identity(checkpoint).get("keeps classes")


def read_chosen_settings(folder: Path, setup: TrainingSetup) -> dict[str, Any] | None:
    """Return the settings that the run in a folder chose for itself, or None if there is no run.

    A resumed run must not choose again, since the choice depends on the machine and the release.
    """
    checkpoint = _peek_at_latest(folder)
    if checkpoint is None:
        return None
    chosen = checkpoint.header.get("chosen settings")
    if not isinstance(chosen, dict):  # Earlier formats chose none.
        return {}
    return chosen if _get_identity(checkpoint).get("model") == digest_model(setup) else None


def _peek_at_latest(folder: Path) -> CheckpointFile | None:
    for path in sorted(folder.glob("checkpoint-*.otc"), reverse=True):
        with suppress(CheckpointError, DamagedCheckpointError):
            return read_checkpoint(path)
    return None


def _get_identity(checkpoint: CheckpointFile) -> dict[str, Any]:
    identity = checkpoint.header.get("identity")
    return identity if isinstance(identity, dict) else {}
