"""`Evaluator`: measures a model while it trains."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..data.sampler import Sampler
from ..kernels.arrays import Array
from ..runtime.memory import release_unused_memory
from ..state import ModelState
from ..tasks.metrics.results import Evaluation
from .exporter import ModelExporter
from .measurement import ProgressReport, measure
from .results import Observer, StopRequested
from .trainer import Trainer

_TOP_K = 5


class Evaluator:
    """Evaluates a trainer's weights, in the trainer's own threads and memory."""

    def __init__(self, trainer: Trainer, exporter: ModelExporter, observer: Observer) -> None:
        self._trainer = trainer
        self._exporter = exporter
        self._observer = observer
        self._cluster = trainer.config.hardware.cluster
        task = trainer.setup.task.evaluation_task
        self._epoch_scoring = task.make_scoring(for_evaluation=True)
        self._full_scoring = task.make_scoring(top_k=_TOP_K)

    def summarize_epoch(self, sums: Array) -> Evaluation:
        """Return the training loss and metrics from the sums over an epoch's steps."""
        setup = self._trainer.setup
        evaluation = self._trainer.scoring.make_evaluation(sums, len(setup.training))
        # Auxiliary losses, such as a teacher's beside the labels', come last and are not listed.
        reported = len(setup.task.primary_task.objectives)
        return replace(evaluation, outputs=evaluation.outputs[:reported])

    def evaluate(self, sampler: Sampler) -> Evaluation:
        """Evaluate the weights as training runs them, without exporting the model."""
        executable = self._trainer.executable
        return measure(executable, self._epoch_scoring, sampler, self._cluster, self._report)

    def evaluate_exported(self, sampler: Sampler) -> Evaluation:
        """Evaluate the model as it would be saved, with all metrics."""
        export = partial(self._exporter.export, share_weights=True)
        return self._evaluate_file(sampler, export, self._report)

    def evaluate_initial(self, sampler: Sampler, stop_after: int) -> Evaluation:
        """Evaluate the starting model. A request to stop waits for `stop_after` samples."""
        report = partial(self._report, stop_after=stop_after)
        return self._evaluate_file(sampler, lambda: self._trainer.setup.state, report)

    def _evaluate_file(
        self, sampler: Sampler, get_model: Callable[[], ModelState], report: ProgressReport
    ) -> Evaluation:
        """Evaluate a model as its file would run.

        `get_model` is called only if saving can change the results, as it does by quantizing.
        """
        trainer = self._trainer
        executable, state = trainer.executable, trainer.setup.state
        if trainer.draft.is_lossy:
            release_unused_memory(state)
            state = get_model()
            executable = executable.make_forward_executable(state.graph)
        try:
            return measure(executable, self._full_scoring, sampler, self._cluster, report)
        finally:
            state.release_mapped_pages()

    def _report(self, done: int, total: int, stop_after: int = 0) -> None:
        """Report progress, and raise `StopRequested` if the observer asks to stop."""
        self._observer.on_progress("Evaluating", done, total)
        # Ranks have unequal shares of the samples here, so they could not agree on stopping.
        if done > stop_after and self._cluster.size == 1 and self._observer.should_stop():
            raise StopRequested
