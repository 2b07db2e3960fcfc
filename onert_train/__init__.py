"""Train the circle or TFLite file that you deploy.

    model = onert_train.load("model.tflite")
    model.fit("photos/", num_classes="auto", observer=onert_train.ProgressBar())
    model.save("trained.tflite")

The names in `__all__` are the public API. Every submodule, and every name with a leading
underscore, is private and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

from .errors import (
    BudgetError,
    CheckpointError,
    DataError,
    DivergedError,
    Error,
    ModelError,
    SettingsError,
    TrainingWarning,
    WriteError,
)

if TYPE_CHECKING:
    from .analysis.costs import Costs
    from .builder import GraphBuilder
    from .console.progress_bar import ProgressBar
    from .data.user_data import Data
    from .diagnostics.audit.results import Audit
    from .diagnostics.compare.results import Comparison
    from .diagnostics.targets.check import TargetReport
    from .history import History
    from .model import Model, Stepper, TensorInfo, load
    from .settings import BatchLoss, Settings
    from .starters.registry import new
    from .tasks.metrics.results import Evaluation
    from .training.results import Epoch, Observer, RunInfo

__version__ = "0.2.0"
__all__ = [
    "Audit",
    "BatchLoss",
    "BudgetError",
    "CheckpointError",
    "Comparison",
    "Costs",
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
    "TargetReport",
    "TensorInfo",
    "TrainingWarning",
    "WriteError",
    "load",
    "new",
]

# These names are imported on first use, so that `onert-train --help` does not wait for NumPy.
_MODULE_BY_NAME = {
    "Audit": ".diagnostics.audit.results",
    "BatchLoss": ".settings",
    "Comparison": ".diagnostics.compare.results",
    "Costs": ".analysis.costs",
    "TargetReport": ".diagnostics.targets.check",
    "Data": ".data.user_data",
    "Epoch": ".training.results",
    "Evaluation": ".tasks.metrics.results",
    "GraphBuilder": ".builder",
    "History": ".history",
    "Model": ".model",
    "Observer": ".training.results",
    "ProgressBar": ".console.progress_bar",
    "RunInfo": ".training.results",
    "Settings": ".settings",
    "Stepper": ".model",
    "TensorInfo": ".model",
    "load": ".model",
    "new": ".starters.registry",
}


def __getattr__(name: str) -> object:
    """Import a public name from the module that defines it."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
