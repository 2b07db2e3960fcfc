"""The edits that users ask for, each from one state of a model to the next."""

from collections.abc import Mapping
from dataclasses import replace

from ..errors import SettingsError
from ..graph.storage import holding
from ..kernels.arrays import Array
from ..state import ModelState
from .dequantize import as_float32
from .head import find_head, replace_head
from .parameters import stored_constant


def dequantized(state: ModelState) -> ModelState:
    return state.edited(as_float32(state.graph), dequantize=True)


def with_constants(state: ModelState, values: Mapping[int, Array], **edit: object) -> ModelState:
    tensors = {index: holding(state.graph.tensors[index], values[index]) for index in values}
    return state.edited(state.graph.edited(tensors), **edit)


def with_new_head(state: ModelState, loss_at: str | None, classes: int, seed: int) -> ModelState:
    output, *others = state.outputs([loss_at] if loss_at else ())
    if others:
        raise SettingsError("the model has several outputs; name the classes' one with --loss-at")
    if classes < 1:
        raise SettingsError(f"--num-classes must be 1 or more, not {classes}")
    state.require_runnable([output])
    graph = replace_head(state.graph, output, classes, seed)
    head, tail = find_head(graph, output)
    inputs = [index for operation in (head, *tail) for index in operation.inputs if index >= 0]
    return replace(
        state.edited(graph, num_classes=classes),
        new_head=frozenset(stored_constant(graph, index) for index in inputs),
        class_names={**state.class_names, output: [str(number) for number in range(classes)]},
    )
