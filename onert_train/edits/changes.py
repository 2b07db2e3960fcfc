"""The edits that users ask for, each from one state of a model to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..circle.description import placeholders
from ..errors import SettingsError
from ..graph.storage import holding
from ..kernels.arrays import Array
from ..state import ModelState
from .dequantize import as_float32
from .head import find_head, replace_head
from .more_classes import extend_head
from .parameters import stored_constant


def dequantized(state: ModelState) -> ModelState:
    return state.edited(as_float32(state.graph), dequantize=True)


def with_constants(state: ModelState, values: Mapping[int, Array], **edit: object) -> ModelState:
    tensors = {index: holding(state.graph.tensors[index], values[index]) for index in values}
    return state.edited(state.graph.edited(tensors), **edit)


def _classifying_output(state: ModelState, loss_at: str | None) -> int:
    output, *others = state.outputs([loss_at] if loss_at else ())
    if others:
        raise SettingsError("the model has several outputs; name the classes' one with --loss-at")
    state.require_runnable([output])
    return output


def classes_of(state: ModelState, loss_at: str | None) -> tuple[int, int]:
    """The output behind the head, and how many classes that has."""
    output = _classifying_output(state, loss_at)
    head, _ = find_head(state.graph, output)
    return output, state.survey.shapes[head.outputs[0]][-1]


def with_new_head(state: ModelState, loss_at: str | None, classes: int, seed: int) -> ModelState:
    output = _classifying_output(state, loss_at)
    if classes < 1:
        raise SettingsError(f"--num-classes must be 1 or more, not {classes}")
    edited = state.edited(replace_head(state.graph, output, classes, seed), num_classes=classes)
    return _with_head_named(edited, output, placeholders(classes))


def with_more_classes(state: ModelState, loss_at: str | None, names: Sequence[str]) -> ModelState:
    """`names` are those of the old classes and the new."""
    output = _classifying_output(state, loss_at)
    edited = state.edited(extend_head(state.graph, output, len(names)), add_classes=True)
    return _with_head_named(edited, output, names)


def _with_head_named(state: ModelState, output: int, names: Sequence[str]) -> ModelState:
    head, tail = find_head(state.graph, output)
    inputs = [index for operation in (head, *tail) for index in operation.inputs if index >= 0]
    return replace(
        state,
        new_head=frozenset(stored_constant(state.graph, index) for index in inputs),
        class_names={**state.class_names, output: names},
    )
