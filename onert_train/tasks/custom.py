"""The job that a function of the user's defines."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..data import synthetic
from ..data.columns import Column, of_numbers
from ..data.inputs import ArrayFeed
from ..data.names import as_numbers, class_names
from ..data.source import Feed, Field
from ..errors import SettingsError
from ..graph.ir import show
from ..kernels.arrays import Array, Shape
from ..settings import LossFunction, function_name
from .losses import Loss
from .naming import classes_needed, name_classes, places_of
from .objective import Found, Objective, Output, Situation, target_field


class FunctionLoss(Loss):
    title = "FunctionLoss"

    def __init__(self, function: LossFunction) -> None:
        self.choice = self._function = function
        self.name, self._lock = function_name(function), threading.Lock()
        self._is_vetted = False

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        with self._lock:  # It need not be safe for threads.
            losses, given = self._call(outputs, targets)
            for gradient, own in zip(gradients, given, strict=True):
                gradient[...] = own
            if len(losses) > 1 and not self._is_vetted:
                self._require_independence(outputs, targets, losses)
            return losses

    def _call(
        self, outputs: Sequence[Array], targets: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        """It may keep or change its copies."""
        result = self._function([y.copy() for y in outputs], [t.copy() for t in targets])
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[1], tuple | list) or len(result[1]) != len(outputs):
            raise SettingsError(
                f"the loss {self.name} must return each sample's loss and a list of "
                f"{len(outputs)} gradient{'s' * (len(outputs) > 1)}, one for each output"
            )
        pairs = enumerate(zip(result[1], outputs, strict=True))
        gradients = [self._shaped(given, y.shape, f"gradient {i}") for i, (given, y) in pairs]
        losses = self._shaped(result[0], (len(outputs[0]),), "losses")
        return losses.astype(outputs[0].dtype), gradients

    def _require_independence(
        self, outputs: Sequence[Array], targets: Sequence[Array], losses: Array
    ) -> None:
        """Shapes such as (n, 1) and (n,) broadcast to all pairs of samples, with no error."""

        def alone() -> float:
            return float(self._call([y[:1] for y in outputs], [t[:1] for t in targets])[0][0])

        own = alone()
        # A function that draws random numbers cannot be judged.
        if abs(own - losses[0]) > 1e-3 * np.abs(losses).max() + 1e-6 and own == alone():
            shapes = [" and ".join(show(a.shape) for a in side) for side in (outputs, targets)]
            raise SettingsError(
                f"the loss {self.name} gives a sample {own:.6g} alone, but {losses[0]:.6g} among "
                f"others. It must not mix samples; its outputs are {shapes[0]}, and its targets "
                f"{shapes[1]}"
            )
        self._is_vetted = True

    def _shaped(self, given: object, shape: Shape, what: str) -> Array:
        if (array := np.asarray(given)).shape != shape or array.dtype.kind not in "fiu":
            raise SettingsError(
                f"the loss {self.name} returned its {what} as {array.dtype} {show(array.shape)}, "
                f"but for these {shape[0]} samples it must be numbers of shape {show(shape)}"
            )
        return array


@dataclass(frozen=True, eq=False, kw_only=True)
class Custom(Objective):
    def feed(self, field: Field, column: Column) -> Feed:
        """Targets keep their shapes. Floats become the outputs' type; integers stay."""
        column = of_numbers(as_numbers(column, self.class_names))
        return ArrayFeed(
            column, column.shape[1:], np.float32 if column.dtype.kind == "f" else column.dtype
        )


def recognise(outputs: Sequence[Output], situation: Situation) -> Sequence[Found]:
    """A function for all outputs gets them together; one given by name gets that output alone."""
    chosen = [output for output in outputs if callable(output.loss)]
    groups = [chosen] if callable(situation.settings.loss) else [[output] for output in chosen]
    return [_custom(group, situation) for group in groups]


def _custom(outputs: Sequence[Output], situation: Situation) -> Found:
    count, seed, function = situation.synthetic_samples, situation.settings.seed, outputs[0].loss
    assert callable(function)
    columns = {
        target_field(o.port): synthetic.random_values(o.port, count, seed, False)
        if count
        else o.targets
        for o in outputs
    }
    columns |= {Field("target", key): column for key, column in situation.further_targets.items()}
    given = {field: column for field, column in columns.items() if column is not None}
    names = next(filter(None, (_names(o, situation) for o in outputs)), situation.labels)
    objective = Custom(
        name="+".join(output.port.name for output in outputs),
        ports=[output.port for output in outputs],
        fields=list(given),
        loss=FunctionLoss(function),
        class_names=tuple(names),
    )
    return objective, {field: objective.feed(field, column) for field, column in given.items()}


def _names(output: Output, situation: Situation) -> list[str]:
    """The output need not have an element per class, so the data says how many there are."""
    if output.targets is None or not (found := class_names(output.targets)):
        return []
    knows_all = len(places_of(found, output.labels)) == len(found)
    labels = situation.labels or (output.labels if knows_all else ())
    count = len(labels) or classes_needed(found)
    return name_classes(output.targets, labels, count, bool(situation.labels), situation.notify)
