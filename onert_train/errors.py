"""The errors that the library raises on purpose. Each message names the cause."""

import importlib
import sys
from types import ModuleType


class Error(Exception):
    """Base of every error below."""


class ModelError(Error):
    """The model file is missing, damaged or holds something that cannot run."""


class DataError(Error):
    """The data is missing, damaged or does not fit the model."""


class SettingsError(Error):
    """A setting is out of range, or cannot be applied to this model or machine."""


class CheckpointError(Error):
    """A checkpoint is damaged or belongs to another run."""


class WriteError(Error):
    """A file cannot be written. What stood at its path is unchanged."""


class DivergedError(Error):
    """A loss or gradient is not finite. The model keeps the weights from before that step."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional package, or says how to install it."""
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        raise SettingsError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'Run: {sys.executable} -m pip install "onert-train[{extra}]"'
        ) from None
