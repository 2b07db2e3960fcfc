"""What a report records so that its run can be repeated: the options, and hashes of the inputs."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .. import __version__
from ..data.columns import translate_read_errors
from ..data.dataset import Dataset
from ..data.folders import list_files
from ..messages import Notifier
from ..training.results import History
from ..training.setup import TrainingSetup
from .arguments import Options
from .config_file import OUTPUT_OPTIONS


def hash_inputs(model: str, dataset: Dataset) -> dict[str, str]:
    """Return the SHA-256 hashes of the model and of the data, as far as they are files."""
    hashes = {"model": hash_model(model), "data": hash_files(dataset.list_files())}
    return {name: digest for name, digest in hashes.items() if digest}


def hash_model(path: str) -> str | None:
    return hash_files(list_files(Path(path)) if Path(path).is_dir() else [Path(path)])


def hash_files(paths: Iterable[Path]) -> str | None:
    """Return the hash of one file or, for several, of their hashes and their relative paths.

    The paths count because they hold classes and splits. A pipe cannot be read again.
    """
    files = sorted({Path(os.path.abspath(path)) for path in paths if path.is_file()})  # noqa: PTH100
    if len(files) <= 1:
        return _hash_file(files[0]) if files else None
    # Files on several of Windows' drives have no common folder.
    root = os.path.commonpath([path for path in files if path.drive == files[0].drive])
    digest = hashlib.sha256()
    for path in files:
        name = path.relative_to(root if path.is_relative_to(root) else path.anchor).as_posix()
        digest.update(os.fsencode(f"{_hash_file(path)}  {name}\n"))
    return digest.hexdigest()


def _hash_file(path: Path) -> str:
    with translate_read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_repeatable_options(
    options: Options, history: History, setup: TrainingSetup
) -> dict[str, Any]:
    """Return the user's options, and those of the run's choices that depend on the machine.

    The automatic recipe's other choices follow from the model, the data and the seed.
    """
    repeatable = {k: v for k, v in options.items() if k not in ("config", *OUTPUT_OPTIONS)}
    repeatable["threads"] = history.info.settings.threads
    if repeatable.pop("time_budget", None):
        repeatable |= {"epochs": history.info.settings.epochs, **setup.recipe_settings}
    return repeatable


def warn_of_changed_inputs(
    report: Mapping[str, Any], hashes: Mapping[str, str], notifier: Notifier
) -> None:
    """Say how a run differs from that of the report which `--config` names, beyond its options."""
    recorded = report.get("sha256")
    if not isinstance(recorded, dict):
        return
    changed = [f"the {name}" for name in recorded if hashes.get(name) != recorded[name]]
    if report.get("version") != __version__:
        changed.append(f"the version of onert-train, {report.get('version')}")
    if changed:
        notifier.warn(f"this run differs from its report in {' and '.join(changed)}.")
