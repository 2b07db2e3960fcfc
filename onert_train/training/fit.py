"""A whole run, from a model's state and data to its history."""

from dataclasses import replace
from pathlib import Path

from ..data.columns import Notify, silent
from ..data.given import Data, files_of
from ..files import require_apart
from ..kernels.backend import load_backend
from ..settings import Settings
from ..state import ModelState
from ..tasks.figures import Evaluation
from ..tasks.habits import adopted
from .checkpoints import Checkpoints
from .cluster import get_cluster
from .comparison import compare_with_teacher, measure_start, shortfall, verdict
from .conclusion import conclude
from .epochs import EpochEnded, Stepped, epochs
from .evaluation import allowance_for
from .guard import Guard
from .imprinting import imprint, lacks_old_classes
from .learner import Learner, Visits
from .probe import Probe
from .problem import Problem, pose, split, vet
from .progress import Progress
from .quantizing import pose_quantized, require_quantizable
from .ranging import Ranging
from .refitting import refit
from .reporter import Reporter
from .results import Epoch, History, Observer
from .run import Publish, Run
from .tuning import begin_as_chosen, begin_as_given


class Hooks:
    """Where the rest of this package takes part in a run. Users have the `Observer`."""

    may_idle = False  # Whether a run that trains nothing is allowed.

    def split(self, problem: Problem, data: Data, settings: Settings, notify: Notify) -> Problem:
        return split(problem, data, settings, notify)

    def on_ready(self, problem: Problem, learner: Learner) -> None:
        """All is checked and planned, and no step has been taken."""

    def on_checked(self) -> None:
        """The data is sound too."""

    def on_begun(self, learner: Learner) -> None:
        """A fresh run has its recipe and optimizer."""

    def on_started(self, before: Evaluation | None, head: Epoch | None) -> None:
        """The observer has had its `on_start`, and gets the epochs next."""

    def on_epoch(self, learner: Learner) -> None:
        """An epoch has ended."""

    def on_ended(self, history: History) -> None:
        """Only a verdict on the result may follow."""

    def on_checkpointed(self) -> None:
        """The run ends early, and its checkpoint folder can continue it."""


def fit(
    state: ModelState,
    data: Data,
    settings: Settings,
    observer: Observer,
    hooks: Hooks,
    publish: Publish,
) -> History:
    notify, reporter = observer.on_note, Reporter(observer, settings)
    share = allowance_for(settings, get_cluster(settings.distributed))
    settings = replace(settings, threads=share.threads)  # A teacher must keep to it too.
    if settings.quantize:
        require_quantizable(state, data, settings)
        if settings.num_classes or settings.add_classes or state.has_untrained_head:
            state, settings = _with_head_trained(state, data, settings, observer, hooks, publish)
        problem, settings = pose_quantized(state, data, settings, notify)
    else:
        problem = pose(state, data, settings, notify)
    settings = adopted(problem.chosen, settings, notify if settings.epochs else silent)
    problem = hooks.split(problem, data, settings, notify)
    require_apart(filter(None, [settings.log]), files_of(data))
    vet(problem, settings, notify, hooks.may_idle)
    imprints = settings.epochs > 0 and lacks_old_classes(problem)
    settings = replace(settings, epochs=0) if imprints else settings

    with Checkpoints(problem, settings, notify, hooks.on_checkpointed) as checkpoints:
        learner = Learner(problem, settings, _visits(settings))
        run = Run(problem, learner, settings, reporter, checkpoints, publish, imprints)
        hooks.on_ready(problem, learner)
        problem.inspect(notify)
        hooks.on_checked()
        if excuse := load_backend(settings.backend).excuse:
            notify(f"This run is on NumPy alone, at half the speed or less: {excuse}.")
        start = measure_start(run)
        teachers = compare_with_teacher(run, data, start)
        ranging = Ranging(problem, learner, settings.seed)
        if settings.quantize:
            publish(problem.state)
        progress, guard = _resume_or_begin(run, ranging, hooks)
        reporter.start(info := learner.info(len(problem.validation or ())), progress)
        hooks.on_started(start.figures, progress.head)
        reporter.replay(progress)
        _train(run, progress, guard, ranging, hooks)

    hooks.on_ended(history := conclude(run, info, progress, start))
    for words in filter(None, [verdict(run, history), shortfall(problem, history.after, teachers)]):
        notify(words)
    return history


def _with_head_trained(
    state: ModelState,
    data: Data,
    settings: Settings,
    observer: Observer,
    hooks: Hooks,
    publish: Publish,
) -> tuple[ModelState, Settings]:
    """A run in float comes first, since a new head has nothing to teach yet.

    If that only imprints, the data lacks the old classes, and training would forget those.
    """
    latest: list[Learner | ModelState] = [state]

    def keep(result: Learner | ModelState) -> None:
        latest[:] = [result]
        publish(result)

    folder = settings.checkpoint_dir and str(Path(settings.checkpoint_dir, "float"))
    observer.on_note("The model first learns its new classes in float.")
    log = settings.log and Path(settings.log).with_stem(f"{Path(settings.log).stem}.float")
    in_float = replace(settings, quantize=None, checkpoint_dir=folder, log=log)
    history = fit(state, data, in_float, observer, hooks, keep)
    publish(trained := latest[0].export() if isinstance(latest[0], Learner) else latest[0])
    left = replace(settings, teacher=None, num_classes=None, add_classes=False)
    return trained, left if history.info.settings.epochs else replace(left, epochs=0)


def _visits(settings: Settings) -> Visits:
    return "again" if settings.epochs > 1 or settings.learning_rate is None else "once"


def _resume_or_begin(run: Run, ranging: Ranging, hooks: Hooks) -> tuple[Progress, Guard | None]:
    problem, learner, settings = run.problem, run.learner, run.settings
    is_open = settings.learning_rate is None and settings.epochs and not problem.task.is_synthetic
    probe = Probe(problem.task, problem.training, settings) if is_open else None
    if progress := run.checkpoints.resume(learner, "main"):
        run.publish(learner)
    else:
        if settings.epochs and not problem.task.is_synthetic:
            refit(problem, learner, ranging, settings.seed)
        progress = begin_as_chosen(run, probe) if probe else begin_as_given(run)
        hooks.on_begun(learner)
        if run.imprints:
            imprint(run)
        if progress.head:
            run.checkpoints.save(learner, progress)
    fallback = progress.fallback
    return progress, Guard(learner, probe, fallback, run.notify) if probe and fallback else None


def _train(
    run: Run, progress: Progress, guard: Guard | None, ranging: Ranging, hooks: Hooks
) -> None:
    learner, reporter, checkpoints = run.learner, run.reporter, run.checkpoints
    source, should_stop = run.problem.training, reporter.should_stop
    with checkpoints.guarding(learner, progress), learner.limited():
        for event in epochs(learner, source, run.settings, progress, should_stop, guard, ranging):
            if isinstance(event, Stepped):
                run.publish(learner)
                reporter.step(event)
                checkpoints.save_if_due(learner, progress)
            else:
                reporter.epoch(_close(event, run, progress))
                checkpoints.save_epoch(learner, progress)
                hooks.on_epoch(learner)


def _close(event: EpochEnded, run: Run, progress: Progress) -> Epoch:
    """Validates, and keeps the weights if they are the best so far."""
    learner, validation = run.learner, run.problem.validation
    evaluate = learner.evaluate_as_written if event.is_last else learner.evaluate
    held_out = evaluate(validation, run.reporter.evaluating) if validation else None
    epoch = progress.close_epoch(event.figures, held_out)
    progress.final = held_out if event.is_last else None
    if run.settings.keep_best and progress.best_epoch() is epoch:
        progress.best = learner.snapshot()
    return epoch
