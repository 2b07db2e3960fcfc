"""The end of a run: which weights it keeps, and their figures."""

from ..tasks.figures import Evaluation
from .comparison import Start, is_worse
from .progress import Progress
from .results import History, RunInfo
from .run import Run

_BEARABLE = 0.2  # Of the fall in the loss, that merging may take back.


def conclude(run: Run, info: RunInfo, progress: Progress, start: Start) -> History:
    final, after = _settle(run, progress, start)
    return History(
        info=info,
        epochs=progress.history,
        final=final,
        profile=run.learner.profile(),
        before=start.figures,
        after=after,
        head=progress.head,
    )


def _settle(
    run: Run, progress: Progress, start: Start
) -> tuple[Evaluation | None, Evaluation | None]:
    """Returns the `final` and the `after` of the history."""
    samples, before = start
    problem, learner = run.problem, run.learner
    untrained = problem.task.remembered_by(problem.state)
    if not (progress.epoch or run.imprints):
        run.publish(untrained)
        return (None, before)
    best = _settle_on_best(run, progress)
    after = progress.final
    if before and not after:
        after = learner.evaluate_as_written(samples, run.reporter.evaluating)
    if run.settings.keep_best and before and after and before.loss <= after.loss:
        run.publish(untrained)
        run.notify(
            "Training gains nothing over the plain conversion, which is kept."
            if problem.origin
            else "Warning: no epoch has a lower loss than the starting weights, so they are kept. "
            "Training made the model worse or left it as it was."
        )
        return (before if problem.validation or learner.is_lossy else None, before)
    if best:
        run.notify(f"Keeping the weights of epoch {best}, the best.")
    merges = learner.is_lossy and problem.trainable.late
    if merges and before and after:
        run.notify(_of_merging(before, learner.evaluate(samples, run.reporter.evaluating), after))
    whole = problem.validation or (problem.training if learner.is_lossy and not merges else None)
    if whole is None or (after and whole is samples):
        return (after if whole else None, after)
    return (learner.evaluate_as_written(whole, run.reporter.evaluating), after)


def _of_merging(before: Evaluation, beside: Evaluation, merged: Evaluation) -> str:
    words = (
        f"The loss is {beside.loss:.4g} with the adapter and {merged.loss:.4g} once it is merged"
    )
    gain, lost = before.loss - beside.loss, merged.loss - beside.loss
    if gain <= 0 or lost <= _BEARABLE * gain or not is_worse(merged, beside):
        return f"{words}."
    return (
        f"Warning: rounding to the file's bits takes back {min(1, lost / gain):.0%} of what was "
        f"learned. {words}. Train longer or at a higher rate, or train a file with more bits."
    )


def _settle_on_best(run: Run, progress: Progress) -> int | None:
    """Returns the epoch whose weights it went back to."""
    if progress.epoch < run.settings.epochs:
        run.notify(f"Stopped early: no lower loss since epoch {progress.best_epoch().epoch}.")
    if not progress.best or progress.best_epoch().epoch == progress.epoch:
        return None
    run.learner.restore(progress.best)
    run.publish(run.learner)
    progress.final = None
    return progress.best_epoch().epoch
