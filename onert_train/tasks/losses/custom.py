"""Loss functions that the user supplies, for each sample or for a whole batch."""

import threading
from collections.abc import Sequence

import numpy as np

from ...errors import SettingsError
from ...graph.ir import format_shape
from ...kernels.arrays import Array, Shape
from ...settings import BatchLoss, LossFunction, get_function_name
from .base import Loss

# How much a sample's loss may depend on its batch: relative to the largest loss, and absolute.
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-6


class FunctionLoss(Loss):
    """Calls a user's `function(outputs, targets)`, and validates what it returns.

    The function returns each sample's loss, and a list with the gradient for each output.
    """

    title = "FunctionLoss"

    def __init__(self, function: LossFunction) -> None:
        self.name = get_function_name(function)
        self._function = function
        self._lock = threading.Lock()  # The function need not be thread-safe.
        self._is_independence_checked = False

    @property
    def option(self) -> LossFunction:
        return self._function

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        with self._lock:
            losses, returned_gradients = self._call(outputs, targets)
            for gradient, returned in zip(gradients, returned_gradients, strict=True):
                gradient[...] = returned
            if len(losses) > 1 and not self._is_independence_checked:
                self._require_independent_samples(outputs, targets, losses)
                self._is_independence_checked = True
            return losses

    def _call(
        self, outputs: Sequence[Array], targets: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        """Return the function's losses and gradients. It gets copies, to keep or to modify."""
        result = self._function(
            [output.copy() for output in outputs], [target.copy() for target in targets]
        )
        if not (_is_sequence_of(result, 2) and _is_sequence_of(result[1], len(outputs))):
            noun = "gradients" if len(outputs) > 1 else "gradient"
            subject = "the batch's" if self.spans_batch else "each sample's"
            raise SettingsError(
                f"the loss {self.name} must return {subject} loss and a list of "
                f"{len(outputs)} {noun}, one for each output"
            )
        returned_losses, returned_gradients = result
        gradients = [
            self._require_array(returned_gradients[index], output.shape, f"gradient {index}")
            for index, output in enumerate(outputs)
        ]
        losses = self._require_losses(returned_losses, len(outputs[0]))
        return losses.astype(outputs[0].dtype), gradients

    def _require_losses(self, returned: object, count: int) -> Array:
        return self._require_array(returned, (count,), "losses")

    def _require_independent_samples(
        self, outputs: Sequence[Array], targets: Sequence[Array], losses: Array
    ) -> None:
        """Raise an error if the first sample's loss depends on the rest of its batch.

        This catches a silent bug: shapes such as (n, 1) and (n,) broadcast to all pairs of samples.
        """

        def compute_first_loss() -> float:
            first_losses, _ = self._call(
                [output[:1] for output in outputs], [target[:1] for target in targets]
            )
            return float(first_losses[0])

        loss_alone = compute_first_loss()
        tolerance = _RELATIVE_TOLERANCE * np.abs(losses).max() + _ABSOLUTE_TOLERANCE
        differs = abs(loss_alone - losses[0]) > tolerance
        # The second call exempts a function that draws random numbers, which cannot be checked.
        if differs and loss_alone == compute_first_loss():
            raise SettingsError(
                f"the loss {self.name} gives a sample {loss_alone:.6g} alone, but {losses[0]:.6g} "
                f"among others. It must not mix samples; its outputs are "
                f"{_format_shapes(outputs)}, and its targets {_format_shapes(targets)}. If it "
                "is meant to compare them, wrap it in BatchLoss"
            )

    def _require_array(self, value: object, shape: Shape, description: str) -> Array:
        """Return a result of the function as an array, which must be numeric and of this shape."""
        array = np.asarray(value)
        if array.shape != shape or array.dtype.kind not in "fiu":
            raise SettingsError(
                f"the loss {self.name} returned its {description} as {array.dtype} "
                f"{format_shape(array.shape)}, but for these {shape[0]} samples it must be numbers "
                f"of shape {format_shape(shape)}"
            )
        return array


class BatchFunctionLoss(FunctionLoss):
    """Calls a user's `BatchLoss`, which returns one loss for the batch and its gradients."""

    spans_batch = True

    def __init__(self, function: BatchLoss, batch_size: int) -> None:
        super().__init__(function)
        self.evaluation_batch_size = batch_size

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        # Each sample gets the batch's loss, so their sum is that many times as large.
        losses, returned_gradients = self._call(outputs, targets)
        for gradient, returned in zip(gradients, returned_gradients, strict=True):
            gradient[...] = len(losses) * returned
        return losses

    def _require_losses(self, returned: object, count: int) -> Array:
        loss = np.asarray(returned)
        if loss.size != 1 or loss.dtype.kind not in "fiu":
            raise SettingsError(f"the loss {self.name} must return one number for the whole batch")
        return np.full(count, loss.item())


def _is_sequence_of(value: object, length: int) -> bool:
    return isinstance(value, tuple | list) and len(value) == length


def _format_shapes(arrays: Sequence[Array]) -> str:
    return " and ".join(format_shape(array.shape) for array in arrays)
