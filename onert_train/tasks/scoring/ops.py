"""The operators that compute an objective's loss, metrics and gradients within a program.

A program is the compiled model, and an objective is one term of the total loss. In `forward`,
`call.y` is the operator's first output. Its axis 0 is the lane, one inference of the model at its
own batch size, so it is reshaped to have one row per sample.
"""

from collections.abc import Sequence

import numpy as np

from ...graph.ops.base import Call, Op, TensorSpec
from ...graph.value import Value
from ...kernels.arrays import Array, Shape
from ..losses.labels import are_indices
from ..metrics.classification import Accuracy
from ..outputs.discrete import DiscreteOutput
from .objective_scorer import LOSS_COLUMN_COUNT, ObjectiveScorer

# The fused kernel writes the loss's and the accuracy's columns.
_FUSED_COLUMN_COUNT = LOSS_COLUMN_COUNT + Accuracy.values_per_sample


class LossOp(Op):
    """Runs any `Loss` and its metrics as a node of a program.

    The inputs are the model outputs that the loss reads, the targets, the discrete output if there
    is one, and each sample's gradient weight. The outputs are a row of results for each sample, and
    then the gradient for each model output.
    """

    def __init__(
        self,
        scorer: ObjectiveScorer,
        batch_size: int,
        loss_inputs: Sequence[Value],
        sample_shapes: Sequence[Shape],
        discrete: DiscreteOutput | None = None,
    ) -> None:
        self.scorer = scorer
        self.sample_shapes = sample_shapes  # Of the model outputs, and then of the targets.
        self.discrete = discrete
        self.outputs = [TensorSpec((batch_size, scorer.row_width), loss_inputs[0].dtype)]
        self.outputs += [TensorSpec(value.shape, value.dtype) for value in loss_inputs]
        self.scratch_per_lane = 3 * sum(value.size for value in loss_inputs)  # NumPy's temporaries.

    def forward(self, call: Call) -> None:
        rows = call.y.reshape(-1, self.scorer.row_width)
        sample_count = len(rows)
        gradient_buffers = call.outputs[1:]
        arrays = self.reshape_inputs(call, sample_count)
        outputs = arrays[: len(gradient_buffers)]
        targets = arrays[len(gradient_buffers) :]
        gradients = [
            buffer.reshape(output.shape)
            for buffer, output in zip(gradient_buffers, outputs, strict=True)
        ]
        discrete_output = self._read_discrete_output(call, sample_count)
        value_count = self.scorer.measure(outputs, targets, gradients, rows, discrete_output)

        # The loss wrote the gradient of its values' sum, but a sample's loss is their mean.
        *_, gradient_weights = call.inputs
        scales = gradient_weights.reshape(sample_count, 1) * (sample_count / value_count)
        for gradient in gradients:
            gradient.reshape(sample_count, -1)[...] *= scales

    def reshape_inputs(self, call: Call, sample_count: int) -> list[Array]:
        """Return the model outputs and then the targets, with the samples on axis 0."""
        return [
            array.reshape(sample_count, *shape)
            for array, shape in zip(call.inputs, self.sample_shapes, strict=False)
        ]

    def _read_discrete_output(self, call: Call, sample_count: int) -> Array | None:
        """Return the model's own class indices or booleans, if there are metrics to read them."""
        discrete = self.discrete
        if discrete is None or not self.scorer.slots:
            return None
        values = call.inputs[len(self.sample_shapes)].reshape(sample_count, -1)
        if not discrete.class_axis:
            return values.astype(bool)
        # A TopK gives k classes for each position, of which the first is the prediction.
        k = discrete.result.size * discrete.class_axis.size // discrete.scores.size
        return values[:, ::k].astype(np.int64)


class GivenGradientOp(Op):
    """Starts the backward pass from a gradient that was computed outside the program.

    The inputs are the model outputs, and then their gradients end to end. The outputs are as those
    of `LossOp`, but the rows are only zeros.
    """

    def __init__(self, batch_size: int, loss_inputs: Sequence[Value]) -> None:
        self.outputs = [TensorSpec((batch_size, 1), loss_inputs[0].dtype)]
        self.outputs += [TensorSpec(value.shape, value.dtype) for value in loss_inputs]

    def forward(self, call: Call) -> None:
        call.y.fill(0)
        *_, given = call.inputs
        given = given.reshape(call.y.size, -1)
        for gradient in call.outputs[1:]:
            size = gradient.size // len(given)
            gradient[...] = given[:, :size].reshape(gradient.shape)
            given = given[:, size:]


class FusedCrossEntropyOp(LossOp):
    """The fast path for the commonest case: softmax cross-entropy and accuracy in one kernel."""

    @staticmethod
    def supports(scorer: ObjectiveScorer, logits: Value, targets: Value) -> bool:
        """Return whether the fused kernel can compute this objective's loss and first metric."""
        if not (scorer.loss.is_plain_cross_entropy and logits.varies):
            return False
        if not scorer.slots or type(scorer.slots[0].metric) is not Accuracy:
            return False
        if targets.dtype.kind == "f":
            return not scorer.loss.ignores_targets
        return targets.dtype == np.int64

    def __init__(
        self,
        scorer: ObjectiveScorer,
        batch_size: int,
        loss_inputs: Sequence[Value],
        sample_shapes: Sequence[Shape],
    ) -> None:
        super().__init__(scorer, batch_size, loss_inputs, sample_shapes)
        accuracy_slot, *self._other_slots = scorer.slots
        assert isinstance(accuracy_slot.metric, Accuracy)
        self._encoding = accuracy_slot.metric.encoding
        # A recordable operator only calls kernels, which are then replayed without Python. Further
        # metrics rule that out, because they run in NumPy.
        self.recordable = not self._other_slots

    def forward(self, call: Call) -> None:
        rows = call.y.reshape(-1, self.scorer.row_width)
        logits, targets = self.reshape_inputs(call, len(rows))
        *_, gradient_weights = call.inputs

        # The kernel takes (samples, positions, classes). The inner axis has length 1 here.
        view = self._encoding.classes.view
        kernel_logits = view(logits)[..., 0]
        kernel_targets = view(targets)[..., 0]
        has_indices = are_indices(kernel_targets)
        # This is a copy only if further metrics make the rows wider.
        fused_columns = np.ascontiguousarray(rows[:, :_FUSED_COLUMN_COUNT])
        call.backend.cross_entropy(
            kernel_logits,
            kernel_targets[..., 0] if has_indices else None,
            None if has_indices else kernel_targets,
            gradient_weights,
            call.outputs[1].reshape(kernel_logits.shape),
            fused_columns,
            self._encoding.ignore_label,
        )
        if self._other_slots:
            rows[:, :_FUSED_COLUMN_COUNT] = fused_columns
        for slot in self._other_slots:
            slot.metric.measure([logits], [targets], rows[:, slot.columns])
