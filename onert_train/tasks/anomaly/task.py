"""The anomaly detection task, which `--task reconstruct` selects."""

from collections.abc import Sequence

import numpy as np

from ...data.feed import BatchIndex
from ...errors import SettingsError
from ...kernels.arrays import Array
from ..base import HeadChange, TaskContext
from ..objective import FedObjective, Feeds
from ..outputs.description import OutputInfo
from ..prediction import Canvas, Postprocessor, Prediction, PredictionFormat, PredictionIO
from ..standard import StandardTask
from .metrics import compute_reconstruction_errors
from .objective import (
    find_reconstruction_output,
    make_reconstruction,
    require_whole_samples,
)


class AnomalyTask(StandardTask):
    """Trains an autoencoder to reproduce its input, and scores samples by the error."""

    name = "reconstruct"
    needs_targets = False
    is_per_output = False  # It trains one output, and shares the model with no other task.

    def adapt_head(self, context: TaskContext) -> HeadChange:
        if context.settings.num_classes or context.settings.add_classes:
            raise SettingsError(f"--task {self.name} has no classes to replace or add")
        return HeadChange(context.state)

    def find_loss_tensors(self, context: TaskContext) -> Sequence[int]:
        """Return the output of the input's size, or else the first, which binding then refuses."""
        outputs = context.state.find_loss_tensors(context.settings.loss_at)
        context.state.require_runnable(outputs[:1])
        reconstruction = find_reconstruction_output(context.state, outputs)
        return [outputs[0] if reconstruction is None else reconstruction]

    def make_objectives(
        self, context: TaskContext, outputs: Sequence[OutputInfo], inputs: Feeds
    ) -> Sequence[FedObjective]:
        return [make_reconstruction(context, outputs[0], inputs)]

    def hint_for_missing_targets(self, context: TaskContext, outputs: Sequence[int]) -> str:
        """Suggest this task in the error about missing targets, if an output fits the input."""
        if find_reconstruction_output(context.state, outputs) is None:
            return ""
        return f"An autoencoder needs none, with --task {self.name}"

    def make_postprocessor(self, context: TaskContext, io: PredictionIO) -> Postprocessor | None:
        outputs = context.state.find_loss_tensors(context.settings.loss_at)
        reconstruction = find_reconstruction_output(context.state, outputs)
        if reconstruction is None:
            raise SettingsError(f"--task {self.name} needs an output like the input")
        position = outputs.index(reconstruction)
        require_whole_samples(io.feed)

        def measure_error(results: Sequence[Array], row: int) -> list[Prediction]:
            sample = io.feed.read(BatchIndex(np.array([row])))
            errors = compute_reconstruction_errors(results[position], sample)
            return [Prediction("error", errors.item())]

        return Postprocessor(ReconstructionErrorFormat(), measure_error)


class ReconstructionErrorFormat(PredictionFormat):
    """Shows each sample's reconstruction error, which is the score of its only prediction."""

    task_name = AnomalyTask.name
    screen_columns = (">Mean squared error",)
    file_columns = ("error",)

    def make_screen_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[str | float]]:
        return [[predictions[0].score or 0.0]]

    def make_file_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[object]]:
        return [[predictions[0].score]]

    def draw(self, canvas: Canvas, predictions: Sequence[Prediction]) -> None:
        canvas.add_caption(f"error {predictions[0].score:.3g}")

    def make_arrays(self, samples: Sequence[Sequence[Prediction]]) -> dict[str, Array]:
        return {"error": np.array([predictions[0].score for predictions in samples])}


TASK = AnomalyTask()
