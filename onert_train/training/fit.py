"""`fit`: a whole training run, from a model and data to its history."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from ..data.sampler import Sampler
from ..data.user_data import Data
from ..errors import SettingsError
from ..messages import Notifier
from ..settings import Settings
from ..state import ModelState
from ..tasks.base import TaskContext
from ..tasks.distillation.teacher import Teacher
from ..tasks.metrics.results import Evaluation
from ..tasks.selection import make_context
from .auto_recipe.choose import start_automatic_recipe, start_manual_recipe
from .auto_recipe.lr_finder import LRFinder
from .auto_recipe.rollback import DivergenceRollback
from .callbacks.best_score import BestScore
from .callbacks.best_weights import BestWeights
from .callbacks.early_stopping import EarlyStopping
from .callbacks.log import JsonLog
from .callbacks.observer import ObserverCallback
from .callbacks.time_limit import TimeLimit
from .checkpoint.callback import Checkpoints
from .comparison import (
    choose_comparison_samples,
    evaluate_initial_model,
    evaluate_teacher,
    review_result,
    warn_of_quantization_loss,
)
from .config import Hardware, resolve_config
from .deadline import Deadline
from .distributed import get_cluster
from .evaluator import Evaluator
from .finalize import FallbackWeights, finalize_run
from .imprinting.fit_classes import imprint, lacks_old_classes
from .loop import run_epochs
from .memory_plan import SampleReuse
from .preparation import RunExtensions, prepare_stage
from .qat.init_from_float import init_from_float
from .qat.range_observer import RangeObserver
from .results import History, Observer
from .run import Run
from .stages import StageResult, run_stages
from .trainer import make_trainer_within_budget


def fit(
    state: ModelState, data: Data, settings: Settings, observer: Observer, extensions: RunExtensions
) -> History:
    """Train a model. Its new state reaches the caller through a callback, as `run.result`."""
    if settings.time_budget and settings.epochs is not None:
        raise SettingsError("--time-budget chooses the epochs, so it does not go with --epochs")
    # A teacher is compiled before the config exists, and must keep to the same threads.
    settings = replace(settings, threads=Hardware.from_settings(settings).threads)
    deadline = Deadline(settings.time_budget)
    context = make_context(state, data, settings, Notifier(observer.on_note))
    _make_log(settings)  # Refuses a log that cannot be written, before the first stage.
    return run_stages(context, partial(_fit_stage, observer, extensions), deadline)


def _fit_stage(
    observer: Observer,
    extensions: RunExtensions,
    context: TaskContext,
    teacher: Teacher | None,
    follows_earlier_stage: bool,
    deadline: Deadline,
) -> StageResult:
    """Make one run. `teacher` replaces any that the settings name."""
    log = _make_log(context.settings)
    setup, config = prepare_stage(context, teacher, extensions, deadline)
    # If classes are added and the data lacks the old ones, training would forget those. The new
    # classes' weights are then fitted directly (imprinted), and no epoch runs.
    imprints = config.epochs > 0 and lacks_old_classes(setup)
    if imprints:
        config = resolve_config(replace(config.settings, epochs=0))
    # A setting is open if the user has not given it.
    is_automatic = config.is_open("learning_rate") and config.epochs and not setup.task.is_synthetic

    with Checkpoints(setup, config, context.notifier, follows_earlier_stage) as checkpoints:
        rereads_samples = config.epochs > 1 or config.is_open("learning_rate")
        reuse: SampleReuse = "repeated" if rereads_samples else "once"
        trainer = make_trainer_within_budget(setup, config, reuse, context.notifier)
        config = trainer.config
        setup.inspect_data(context.notifier)
        rollback = DivergenceRollback(LRFinder(setup, config)) if is_automatic else None
        ranges = RangeObserver(setup, config.seed)
        lowest_loss = BestWeights()
        # A language model's task chooses its learning rate, which is automatic too.
        has_automatic_recipe = bool(is_automatic) or "learning_rate" in setup.task_settings
        best_score = BestScore() if has_automatic_recipe and not config.keep_best else None
        # The starting model has no adapter to save, but these weights give one that is neutral.
        initial_adapters = trainer.snapshot() if setup.trainable.deferred_merges else None
        stopping = EarlyStopping(config.early_stop) if config.early_stop else None
        time_limit = TimeLimit(deadline) if context.settings.time_budget else None
        # Callbacks that change the model come first. `checkpoints` is last, to save their changes.
        callbacks = [rollback, ranges, lowest_loss, best_score, stopping, *extensions.callbacks]
        callbacks += [time_limit, log, ObserverCallback(), checkpoints]
        run = Run(trainer, config, observer, [callback for callback in callbacks if callback])
        for callback in run.callbacks:
            callback.on_setup(run)
        if reason := trainer.executable.backend.fallback_reason:
            run.notifier.info(f"This run is on NumPy alone, at half the speed or less: {reason}.")

        samples = choose_comparison_samples(setup, config.seed)
        run.initial_evaluation = evaluate_initial_model(run, samples)
        teacher_evaluation = evaluate_teacher(run, samples)
        if config.quantize:
            run.result = setup.state
        # A resumed run does this too, since its step scale is measured on the starting weights.
        if config.epochs and not setup.task.is_synthetic:
            init_from_float(setup, trainer, ranges, config.seed)
        if not checkpoints.resume(run):
            _start_fresh(run, checkpoints, rollback)
            if imprints:
                imprint(run)
            if best_score:
                best_score.record_head_stage(run)
            if run.progress.head:  # A resumed run then skips the head stage.
                checkpoints.save(run)
        for callback in run.callbacks:
            callback.on_start(run)
        run_epochs(run, setup.training, partial(_validate, run.evaluator))

    fallbacks = FallbackWeights(lowest_loss.weights, best_score, initial_adapters)
    history = finalize_run(run, samples, fallbacks, imprints)
    for callback in run.callbacks:
        callback.on_end(run, history)
    review_result(run, history)
    warn_of_quantization_loss(setup.task, history.after, teacher_evaluation, run.notifier)
    assert run.result is not None
    return StageResult(history, run.result, teacher_evaluation)


def _make_log(settings: Settings) -> JsonLog | None:
    """Return the callback for `--log`. Under MPI only rank 0 has one."""
    if not settings.log or get_cluster(settings.distributed).rank > 0:
        return None
    return JsonLog(Path(settings.log))


def _start_fresh(run: Run, checkpoints: Checkpoints, rollback: DivergenceRollback | None) -> None:
    """Start without a checkpoint: set up the optimizer, after any head stage."""
    if rollback:
        start_automatic_recipe(run, checkpoints, rollback.finder)
        rollback.remember_start(run.trainer)
    else:
        start_manual_recipe(run, checkpoints)


def _validate(evaluator: Evaluator, samples: Sampler, is_last_epoch: bool) -> Evaluation:
    """Evaluate after an epoch. After the last one, evaluate the model as it would be saved."""
    return evaluator.evaluate_exported(samples) if is_last_epoch else evaluator.evaluate(samples)
