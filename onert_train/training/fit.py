"""A whole run, from a model's state and data to its history."""

from collections.abc import Callable

from ..data.given import Data
from ..data.inputs import Notify
from ..runtime.memory import tidy
from ..settings import Settings
from ..state import ModelState
from ..tasks.scoring import Evaluation
from .checkpoints import Checkpoints
from .epochs import EpochEnded, Stepped, epochs
from .learner import Learner, Visits
from .problem import Problem, pose, split, vet
from .progress import Progress
from .reporter import Reporter
from .results import Epoch, History, Observer
from .tuning import start


class Hooks:
    """Where the rest of this package takes part in a run. Users have the `Observer`."""

    may_idle = False  # Whether a run that trains nothing is allowed.

    def split(self, problem: Problem, data: Data, settings: Settings, notify: Notify) -> Problem:
        return split(problem, data, settings, notify)

    def on_ready(self, problem: Problem, learner: Learner) -> None:
        """All is checked and planned, and no step has been taken."""

    def on_begun(self, learner: Learner) -> None:
        """A fresh run has its recipe and optimizer."""

    def on_epoch(self, learner: Learner) -> None:
        """An epoch has ended, and is in the checkpoint."""

    def on_checkpointed(self) -> None:
        """The run ends early, and its checkpoint folder can continue it."""


def fit(
    state: ModelState,
    data: Data,
    settings: Settings,
    observer: Observer,
    hooks: Hooks,
    publish: Callable[[Learner], None],
) -> History:
    """`publish` is called whenever the learner holds newer weights than `state`."""
    notify, reporter = observer.on_note, Reporter(observer, settings)
    problem = hooks.split(pose(state, data, settings, notify), data, settings, notify)
    vet(problem, settings, notify, hooks.may_idle)
    checkpoints = Checkpoints(problem, settings, notify)
    learner = Learner(problem, settings, _visits(settings))
    hooks.on_ready(problem, learner)
    tidy(state)

    if progress := checkpoints.resume(learner):
        publish(learner)
    else:
        progress = start(problem, learner, settings, observer)
        hooks.on_begun(learner)
    reporter.start(info := learner.info(len(problem.validation or ())), progress)

    with checkpoints.guarding(learner, progress, hooks.on_checkpointed), learner.limited():
        for event in epochs(learner, problem.training, settings, progress, observer.should_stop):
            if isinstance(event, Stepped):
                publish(learner)
                reporter.step(event)
                checkpoints.save_if_due(learner, progress)
            else:
                reporter.epoch(_close(event, problem, learner, progress, settings, reporter))
                checkpoints.save(learner, progress)
                hooks.on_epoch(learner)

    if _settle_on_best(learner, progress, settings, notify):
        publish(learner)
    final = _final_figures(problem, learner, progress, reporter)
    return History(info=info, epochs=progress.history, final=final, profile=learner.profile())


def _visits(settings: Settings) -> Visits:
    return "again" if settings.epochs > 1 or settings.learning_rate is None else "once"


def _close(
    event: EpochEnded,
    problem: Problem,
    learner: Learner,
    progress: Progress,
    settings: Settings,
    reporter: Reporter,
) -> Epoch:
    """Validates, and keeps the weights if they are the best so far."""
    evaluate = learner.evaluate_as_written if event.is_last else learner.evaluate
    held_out = evaluate(problem.validation, reporter.evaluating) if problem.validation else None
    epoch = progress.close_epoch(event.figures, held_out)
    progress.final = held_out if event.is_last else None
    if settings.keep_best and progress.best_epoch() is epoch:
        progress.best = learner.snapshot()
    return epoch


def _final_figures(
    problem: Problem, learner: Learner, progress: Progress, reporter: Reporter
) -> Evaluation | None:
    if progress.final or not (progress.epoch and (problem.validation or learner.is_lossy)):
        return progress.final
    return learner.evaluate_as_written(problem.validation or problem.training, reporter.evaluating)


def _settle_on_best(
    learner: Learner, progress: Progress, settings: Settings, notify: Notify
) -> bool:
    """Returns whether the weights went back to an earlier epoch's."""
    if progress.epoch < settings.epochs:
        notify(f"Stopped early: no lower loss since epoch {progress.best_epoch().epoch}.")
    if not progress.best or progress.best_epoch().epoch == progress.epoch:
        return False
    learner.restore(progress.best)
    progress.final = None
    notify(f"Keeping the weights of epoch {progress.best_epoch().epoch}, the best.")
    return True
