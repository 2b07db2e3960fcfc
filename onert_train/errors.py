"""The library's exception types. Each message names the cause, in words for the user."""

import importlib
import sys
from types import ModuleType


class Error(Exception):
    """The base class of all errors that onert-train raises on purpose."""


class ModelError(Error):
    """The model file is missing or damaged, or contains something that cannot run."""


class DataError(Error):
    """The data is missing or damaged, or does not fit the model."""


class SettingsError(Error):
    """A setting is out of range, or cannot be applied to this model or machine."""


class CheckpointError(Error):
    """A checkpoint is damaged or belongs to another run."""


class WriteError(Error):
    """A file cannot be written. Any existing file at its path is unchanged."""


class DivergedError(Error):
    """A loss or gradient is not finite. The model keeps the weights from before that step."""


class FailedCheckError(Error):
    """A command has done its work, but the result is a worse model or does not run."""


class BudgetError(FailedCheckError):
    """A model does not fit into `max_size` or `max_arena`."""


class TrainingWarning(UserWarning):
    """A warning from a method of `Model`, if no observer takes it."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says which pip extra installs it.

    `purpose` is the feature that needs it, such as "--plot".
    """
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        raise SettingsError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'Run: {sys.executable} -m pip install "onert-train[{extra}]"'
        ) from None
