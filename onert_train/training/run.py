"""What the stages of one run share."""

from collections.abc import Callable
from dataclasses import dataclass

from ..data.columns import Notify
from ..settings import Settings
from ..state import ModelState
from .checkpoints import Checkpoints
from .learner import Learner
from .problem import Problem
from .reporter import Reporter

Publish = Callable[[Learner | ModelState], None]
"""Is told whenever something else than the starting model is the run's result so far."""


@dataclass(frozen=True)
class Run:
    problem: Problem
    learner: Learner
    settings: Settings
    reporter: Reporter
    checkpoints: Checkpoints
    publish: Publish
    imprints: bool  # Added classes are fitted alone, in place of any epoch.

    @property
    def notify(self) -> Notify:
        return self.reporter.note
