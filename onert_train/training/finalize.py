"""The end of a run: chooses the weights that it keeps, and evaluates them."""

from ..data.sampler import Sampler
from ..messages import Notifier
from ..tasks.metrics.results import Evaluation
from .comparison import is_worse
from .results import History
from .run import Run
from .snapshot import Snapshot

_ACCEPTABLE_MERGE_LOSS = 0.2  # The share of the gain in loss that merging an adapter may undo.


def finalize_run(run: Run, samples: Sampler, best: Snapshot | None, is_imprinted: bool) -> History:
    """Set `run.result`, and return the history.

    `samples` are those that the starting model was evaluated on. `is_imprinted` says that the
    weights of added classes were fitted directly, without any epoch.
    """
    before = run.initial_evaluation
    if run.progress.epoch or is_imprinted:
        final, after = _choose_and_evaluate(run, samples, best)
    else:
        run.result = run.setup.task.annotate(run.setup.state)
        final = None
        after = before
    profiler = run.trainer.profiler
    return History(
        info=run.info,
        epochs=run.progress.history,
        final=final,
        profile=profiler.results() if profiler else (),
        before=before,
        after=after,
        head=run.progress.head,
    )


def _choose_and_evaluate(
    run: Run, samples: Sampler, best: Snapshot | None
) -> tuple[Evaluation | None, Evaluation | None]:
    """Keep the last, best or starting weights, and return two evaluations of the saved model.

    The first, `final`, is on all validation data. Without any, it is on the training data if saving
    rounds the weights, and may be None. The second, `after`, is on `samples`.
    """
    setup, before, progress = run.setup, run.initial_evaluation, run.progress
    is_lossy = run.trainer.draft.is_lossy  # Whether saving can change the results, by rounding.
    if progress.epoch < run.config.epochs:
        best_epoch = progress.get_best_epoch().epoch
        run.notifier.info(f"Stopped early: no lower loss since epoch {best_epoch}.")
    after = progress.final
    restores_best = best is not None and progress.get_best_epoch().epoch != progress.epoch
    if best and restores_best:
        run.trainer.restore(best)
        run.use_trained_weights()
        after = None
    if before and not after:
        after = run.evaluator.evaluate_exported(samples)
    if run.config.keep_best and before and after and before.loss <= after.loss:
        _keep_initial_weights(run)
        return (before if setup.validation or is_lossy else None), before
    if restores_best:
        run.notifier.info(
            f"Keeping the weights of epoch {progress.get_best_epoch().epoch}, the best."
        )

    merges_adapters = is_lossy and setup.trainable.deferred_merges
    if merges_adapters and before and after:
        _report_merge_loss(before, run.evaluator.evaluate(samples), after, run.notifier)
    # Without validation data, the epochs' metrics are those of the file unless saving rounds it.
    final_samples = setup.validation
    if final_samples is None and is_lossy and not merges_adapters:
        final_samples = setup.training
    if final_samples is None:
        return None, after
    if after and final_samples is samples:
        return after, after
    return run.evaluator.evaluate_exported(final_samples), after


def _keep_initial_weights(run: Run) -> None:
    """Make the starting model the result, since no epoch has beaten it."""
    run.result = run.setup.task.annotate(run.setup.state)
    if run.setup.float_source:
        run.notifier.info("Training gains nothing over the plain conversion, which is kept.")
    else:
        run.notifier.warn(
            "no epoch has a lower loss than the starting weights, so they are kept. "
            "Training made the model worse or left it as it was."
        )


def _report_merge_loss(
    before: Evaluation, unmerged: Evaluation, merged: Evaluation, notifier: Notifier
) -> None:
    """Say how much of a LoRA adapter's gain is lost when it is rounded into quantized weights."""
    losses = (
        f"The loss is {unmerged.loss:.4g} with the adapter and {merged.loss:.4g} once it is merged"
    )
    gained = before.loss - unmerged.loss
    lost = merged.loss - unmerged.loss
    if gained <= 0 or lost <= _ACCEPTABLE_MERGE_LOSS * gained or not is_worse(merged, unmerged):
        notifier.info(f"{losses}.")
    else:
        notifier.warn(
            f"rounding to the file's bits takes back {min(1, lost / gained):.0%} of what was "
            f"learned. {losses}. Train longer or at a higher learning rate, or train a file with "
            "more bits."
        )
