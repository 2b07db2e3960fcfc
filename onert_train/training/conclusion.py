"""The end of a run: which weights it keeps, and their figures."""

from typing import NamedTuple

from ..data.source import Source
from ..tasks.scoring import Evaluation
from .progress import Progress
from .run import Run


class Figures(NamedTuple):
    """Each is the field of `History` that has its name."""

    final: Evaluation | None
    after: Evaluation | None


def conclude(
    run: Run, progress: Progress, samples: Source, before: Evaluation | None, has_trained: bool
) -> Figures:
    """`before` was measured on `samples`."""
    problem, learner = run.problem, run.learner
    untrained = problem.task.remembered_by(problem.state)
    if not has_trained:
        run.publish(untrained)
        return Figures(None, before)
    best = _settle_on_best(run, progress)
    after = progress.final
    if before and not after:
        after = learner.evaluate_as_written(samples, run.reporter.evaluating)
    if run.settings.keep_best and before and after and before.loss <= after.loss:
        run.publish(untrained)
        run.notify(
            "Warning: no epoch has a lower loss than the starting weights, so they are kept. "
            "Training made the model worse or left it as it was."
        )
        return Figures(before if problem.validation or learner.is_lossy else None, before)
    if best:
        run.notify(f"Keeping the weights of epoch {best}, the best.")
    whole = problem.validation or (problem.training if learner.is_lossy else None)
    if whole is None or (after and whole is samples):
        return Figures(after if whole else None, after)
    return Figures(learner.evaluate_as_written(whole, run.reporter.evaluating), after)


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
