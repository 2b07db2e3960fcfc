"""The last layer alone, trained with Adam on cached features ahead of the real run."""

from dataclasses import replace

from ..edits.trainable import Trainable
from ..errors import SettingsError
from .epochs import Stepped, epochs
from .learner import Learner
from .progress import Progress
from .recipe import Recipe
from .results import Epoch
from .run import Run


def has_free_head(trainable: Trainable) -> bool:
    head = trainable.last_layer()
    is_tied = any(p.is_tied and p.tensor not in head.new_head for p in head.parameters)
    return bool(head.parameters) and not head.ranks and not is_tied


class HeadStage:
    def __init__(self, run: Run, epochs: int) -> None:
        problem, main = run.problem, run.learner
        if not has_free_head(problem.trainable):
            raise SettingsError(
                "--head-first needs a last layer that trains in full and is not tied"
            )
        plain = replace(
            run.settings, warmup=None, step_scale=None, flip=False, crop=False, augment=False
        )
        plain = replace(plain, optimizer="adam", momentum=0, schedule="cosine", profile=False)
        self._run, self._settings = run, replace(plain, epochs=epochs, early_stop=None)
        trainable, head = problem.trainable, problem.trainable.last_layer()
        self._samples = problem.training.in_parts()
        self.learner = main  # If it trains just that layer, it has the features already.
        if head.parameters != trainable.parameters or not main.caches_front:
            main.rest()
            head = head._replace(graph=main.export().graph) if main.grids else head
            alone = replace(problem, trainable=head, training=self._samples)
            self.learner = Learner(alone, self._settings, "again")
        self.learner.begin(Recipe.plain(self._settings))

    def train(self, rate: float) -> tuple[Epoch, float]:
        """Returns its last epoch and its rate, which is a checkpoint's if one holds this stage.

        However it ends, the run's learner gets the head.
        """
        run, learner, problem = self._run, self.learner, self._run.problem
        checkpoints, reporter = run.checkpoints, run.reporter
        learner.begin(replace(learner.recipe, learning_rate=rate))
        progress = checkpoints.resume(learner, "head") or Progress(stage="head")
        recipe = learner.recipe
        events = epochs(learner, self._samples, self._settings, progress, reporter.should_stop)
        try:
            with checkpoints.guarding(learner, progress), learner.limited():
                for event in events:
                    if isinstance(event, Stepped):
                        reporter.progress("Training the head", event.step, event.total)
                        checkpoints.save_if_due(learner, progress)
                    else:
                        held_out = problem.validation if event.is_last else None
                        figures = (
                            learner.evaluate(held_out, reporter.evaluating) if held_out else None
                        )
                        progress.close_epoch(event.figures, figures)
        finally:
            learner.rest()
            if learner.updates:
                run.learner.assign(learner.tensors())
                run.publish(run.learner)
        return progress.history[-1], recipe.learning_rate
