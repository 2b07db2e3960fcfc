"""What kind of data a model suggests, before any is read."""

from ..data.given import Data, expect, request_of
from ..data.images import image_layout
from ..data.layouts import Expected
from ..data.ports import squeezed
from ..edits.detectors import find_detector
from ..settings import Settings
from ..state import ModelState
from .language.form import is_language_model

_FEWEST_PIXELS = 4  # Along each side of an output that may be a mask.


def read_for(state: ModelState, data: Data, settings: Settings) -> None:
    expect(data, _expected(state, data, settings))


def takes_tokens(state: ModelState) -> bool:
    first = state.graph.tensors[state.graph.inputs[0]]
    return not first.is_real and first.dtype.itemsize > 2 and len(first.shape) <= 2


def _expected(state: ModelState, data: Data, settings: Settings) -> Expected:
    graph, shapes = state.graph, state.survey.shapes
    if settings.task == "language" or (
        not (settings.task or settings.num_classes or state.new_head) and is_language_model(state)
    ):
        return "language"
    if settings.task == "detect" or find_detector(state):
        return "boxes"
    first = graph.tensors[graph.inputs[0]]
    if request_of(data).tokenizer or takes_tokens(state):
        return "texts"
    sample = first.shape[1:] or first.shape
    if len(squeezed(sample)) < 2 or min(squeezed(sample)) <= 2 == len(squeezed(sample)):
        return "sounds"
    outputs = (shapes.get(index, ()) for index in state.outputs(settings.loss_at))
    has_pixels = any(sum(size >= _FEWEST_PIXELS for size in shape) > 1 for shape in outputs)
    is_segmenter = has_pixels and image_layout(sample) and settings.task in (None, "segment")
    return "masks" if is_segmenter or settings.task == "segment" else None
