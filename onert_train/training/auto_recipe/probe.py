"""Lets a run's objective measure the starting model."""

from collections.abc import Iterator, Sequence

from ...kernels.arrays import Array
from ...tasks.metrics.results import Evaluation
from ...tasks.scoring.scoring import LossInputsTail
from ..run import Run
from .backbone import is_pretrained


class RunProbe:
    """The `Probe` of a run that has not taken a step yet."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.notifier = run.notifier
        self.has_texts = any(feed.column.texts for feed in run.setup.training.inputs)

    def is_pretrained(self) -> bool:
        return is_pretrained(self._run.setup)

    def evaluate(self, count: int) -> Evaluation:
        run = self._run
        return run.evaluator.evaluate(run.setup.training.random_subset(count, run.config.seed))

    def iterate_outputs(self, count: int) -> Iterator[tuple[Sequence[Array], Array]]:
        run = self._run
        objective = run.setup.task.objectives[0]
        samples = run.setup.training.random_subset(count, run.config.seed)
        tail = LossInputsTail(run.trainer.scoring)
        for row in samples.rows.reshape(-1, 1):
            batch = samples.make_batch(row)
            (target,) = samples.feeds[objective.fields[0]].read(batch)
            results = run.trainer.executable.run(samples, batch, tail)
            pairs = zip(results, objective.ports, strict=False)
            yield [result.reshape(port.sample_shape) for result, port in pairs], target
