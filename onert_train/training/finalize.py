"""The end of a run: chooses the weights that it keeps, and evaluates them."""

from typing import NamedTuple

from ..data.sampler import Sampler
from ..messages import Notifier
from ..tasks.metrics.results import Evaluation
from .callbacks.best_score import BestScore, Rank
from .comparison import has_lower_score, is_worse, loses_old_classes
from .results import History
from .run import Run
from .snapshot import Snapshot

_ACCEPTABLE_MERGE_LOSS = 0.2  # The share of the gain in loss that merging an adapter may undo.


class FallbackWeights(NamedTuple):
    """The weights that a run may end with in place of its last ones."""

    lowest_loss: Snapshot | None  # For `--keep-best`.
    best_score: BestScore | None  # For the automatic recipe.
    initial_adapters: Snapshot | None  # For a run with LoRA adapters, those before any step.


def finalize_run(
    run: Run, samples: Sampler, fallbacks: FallbackWeights, is_imprinted: bool
) -> History:
    """Set `run.result`, and return the history.

    `samples` are those that the starting model was evaluated on. `is_imprinted` says that the
    weights of added classes were fitted directly, without any epoch.
    """
    before = run.initial_evaluation
    if run.progress.epoch or is_imprinted:
        final, after = _choose_and_evaluate(run, samples, fallbacks)
    else:
        run.result = run.setup.task.annotate(run.setup.state)
        final = None
        after = before
    got_worse = False
    if before and after:
        forgets = is_imprinted and loses_old_classes(after, before, run.setup.kept_classes)
        got_worse = forgets or is_worse(after, before)
    profiler = run.trainer.profiler
    return History(
        info=run.info,
        epochs=run.progress.history,
        final=final,
        profile=profiler.results() if profiler else (),
        before=before,
        after=after,
        head=run.progress.head,
        is_worse=got_worse,
    )


def _choose_and_evaluate(
    run: Run, samples: Sampler, fallbacks: FallbackWeights
) -> tuple[Evaluation | None, Evaluation | None]:
    """Keep the last, best or starting weights, and return two evaluations of the saved model.

    The first, `final`, is on all validation data. Without any, it is on the training data if saving
    rounds the weights, and may be None. The second, `after`, is on `samples`.
    """
    setup, before, progress = run.setup, run.initial_evaluation, run.progress
    is_lossy = run.trainer.draft.is_lossy  # Whether saving can change the results, by rounding.
    if progress.epoch < run.config.epochs and (patience := run.config.early_stop):
        best_epoch = progress.get_best_epoch().epoch
        if progress.epoch - best_epoch >= patience:  # Otherwise the time budget has ended it.
            run.notifier.info(f"Stopped early: no lower loss since epoch {best_epoch}.")
    after = progress.final
    best = fallbacks.lowest_loss
    restores_best = best is not None and progress.get_best_epoch().epoch != progress.epoch
    if best and restores_best:
        run.trainer.restore(best)
        run.use_trained_weights()
        after = None
    if before and not after:
        after = run.evaluator.evaluate_exported(samples)
    if fallbacks.best_score and after:
        after = _keep_best_score(run, samples, fallbacks.best_score, after)
    if before and after and _prefers_start(run, fallbacks, before, after):
        _keep_initial_weights(run, fallbacks.initial_adapters)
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


def _keep_best_score(run: Run, samples: Sampler, best: BestScore, last: Evaluation) -> Evaluation:
    """Go back to the best weights if they beat the last ones. Return the winner's evaluation."""
    if best.weights is None or best.epoch == run.progress.epoch:
        return last
    last_weights = run.trainer.snapshot()
    run.trainer.restore(best.weights)
    earlier = run.evaluator.evaluate_exported(samples)
    # On training samples, a lower loss may only be overfitting. It takes a clear gain in the score.
    is_better = has_lower_score(last, earlier)
    if run.setup.validation:
        is_better = Rank.of(earlier) > Rank.of(last)
    if not is_better:
        run.trainer.restore(last_weights)
        return last
    source = f"epoch {best.epoch}" if best.epoch else "the head stage"
    run.notifier.info(f"Keeping the weights of {source}, the best.")
    return earlier


def _prefers_start(
    run: Run, fallbacks: FallbackWeights, before: Evaluation, after: Evaluation
) -> bool:
    """Return whether the run should end with its starting weights."""
    if run.config.keep_best:
        return before.loss <= after.loss or is_worse(after, before)
    # An untrained head is no result, even if it happens to measure better.
    may_go_back = fallbacks.best_score and not run.setup.state.has_untrained_head
    return bool(may_go_back) and not run.config.allow_worse and is_worse(after, before)


def _keep_initial_weights(run: Run, initial_adapters: Snapshot | None) -> None:
    """Make the starting model the result, since no epoch has beaten it."""
    if initial_adapters:
        run.trainer.restore(initial_adapters)
    else:
        run.result = run.setup.task.annotate(run.setup.state)
    if run.setup.float_source:
        run.notifier.info("Training gains nothing over the plain conversion, which is kept.")
    else:
        run.notifier.warn(
            "no epoch is better than the starting weights, so they are kept. "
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
