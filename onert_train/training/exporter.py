"""`ModelExporter`: turns a trainer's current weights into a model that can be saved."""

import math
from collections.abc import Callable, Mapping

from ..data.sampler import Sampler
from ..graph.ops.lora import LoRAFactors
from ..kernels.arrays import Array
from ..state import ModelState
from .input_statistics import measure_input_statistics
from .trainer import Trainer

CALIBRATION_SAMPLES = 1024


class ModelExporter:
    """Does the steps of an export that need data: calibrating ranges, and merging adapters."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def export(self, share_weights: bool = False) -> ModelState:
        """Return the model as it is now.

        `share_weights` avoids copying the weights, so the result is valid only until they change.
        """
        trainer, draft = self._trainer, self._trainer.draft
        setup = trainer.setup
        # `open_ranges` are the quantized activations after the last trained layers. Training does
        # not clamp them, so their ranges are measured here.
        if draft.open_ranges and not draft.is_calibrated:
            draft.reset_ranges()
            stride = math.ceil(len(setup.training) / CALIBRATION_SAMPLES)
            self.observe_ranges(setup.training.subset(slice(None, None, stride)))
            draft.is_calibrated = True
        if trainer.weights.merged_bytes or setup.trainable.deferred_merges:
            trainer.executable.free_arenas()
            draft.merge_adapters(self._measure_layer_inputs)
        return draft.export(share_weights)

    def export_without_data(self) -> Callable[[], ModelState]:
        """Return a function that exports with the ranges seen so far, and holds no data."""
        return self._trainer.draft.export

    def observe_ranges(self, sampler: Sampler) -> None:
        """Widen the quantized output ranges to hold the results for these samples."""
        trainer, executable = self._trainer, self._trainer.executable
        output_count = len(trainer.setup.task.outputs)
        for batch in executable.iterate_batches(sampler, sampler.rows):
            # The executable returns the model's outputs, and then the tensors of `open_ranges`.
            trainer.draft.observe_ranges(executable.run(sampler, batch)[output_count:])

    def _measure_layer_inputs(self, factors: Mapping[int, LoRAFactors]) -> dict[int, Array | None]:
        """Return the input statistics that GPTQ-style rounding needs for these layers."""
        trainer = self._trainer
        try:
            return measure_input_statistics(trainer.executable, trainer.setup.training, factors)
        finally:
            trainer.release_memory()
