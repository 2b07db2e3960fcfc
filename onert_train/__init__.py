"""Train the circle or TFLite file that you deploy.

The names in `__all__` are the public API. Every submodule, and every name with a leading
underscore, is private and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

from .errors import (
    CheckpointError,
    DataError,
    DivergedError,
    Error,
    ModelError,
    SettingsError,
    WriteError,
)

if TYPE_CHECKING:
    from .builder import GraphBuilder
    from .console.notebook import ProgressBar
    from .data.given import Data
    from .model import Model, Stepper, TensorInfo, load
    from .settings import Settings
    from .tasks.figures import Evaluation
    from .training.results import Epoch, History, Observer, RunInfo

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "Data",
    "DataError",
    "DivergedError",
    "Epoch",
    "Error",
    "Evaluation",
    "GraphBuilder",
    "History",
    "Model",
    "ModelError",
    "Observer",
    "ProgressBar",
    "RunInfo",
    "Settings",
    "SettingsError",
    "Stepper",
    "TensorInfo",
    "WriteError",
    "load",
]

# Imported on first use, so that `onert-train --help` does not wait for NumPy.
_HOMES = (
    ".settings",
    ".training.results",
    ".data.given",
    ".model",
    ".builder",
    ".console.notebook",
)


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(home, __name__)
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
