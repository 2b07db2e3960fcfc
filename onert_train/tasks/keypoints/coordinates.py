"""Models whose last layer gives the keypoints' coordinates, as MediaPipe's landmark models do.

A keypoint is x and y. A depth may follow, and then the logits of its visibility and presence.
"""

import math
from collections.abc import Sequence

import numpy as np

from ...analysis.heads import find_head
from ...analysis.model_info import ModelInfo
from ...analysis.yolo import MAX_RELATIVE_CENTRE
from ...data.dataset import Dataset
from ...data.image.boxes import VISIBLE
from ...errors import ModelError, SettingsError
from ...kernels.arrays import Array, Shape
from ...kernels.special import logistic
from ...messages import SILENT
from ...runtime.executable import Executable
from ...runtime.limits import ResourceLimits
from ...state import ModelState
from ...transforms.head.channels import ChannelMap, remap_heads
from ..bound_task import make_sampler
from ..inputs.binding import bind_inputs
from .base import SingleObjectModel, average_keypoints, compute_distance_loss

_POSITION_WEIGHT = 10  # On a distance in sides of the input.
_SMOOTHING = 0.01
_SCORE_WEIGHT = 0.1
_DEPTH = 2  # Its position among a keypoint's values. The data has none.
_FIRST_LOGIT = 3
_VALUES_WITH_LOGITS = 5
# By the size of the output: MediaPipe's first hand model, and its pose models.
_PUBLISHED_VALUES = {42: 2, 155: 5, 165: 5, 195: 5}


class CoordinateModel(SingleObjectModel):
    """A model whose largest output is the keypoints, in pixels or in fractions of its input."""

    kind = "a landmark regressor"
    loss_name = "distance"

    def __init__(self, model: ModelInfo, data_count: int) -> None:
        """`data_count` is the number of keypoints in the data, or 0."""
        state = model.state
        super().__init__(state)
        shapes = state.report.shapes
        named = [index for index in state.graph.outputs if state.keypoints(index)]
        # A larger output with a height and a width is a mask or a heat map.
        vectors = [i for i in state.graph.outputs if sum(size > 5 for size in shapes[i]) <= 1]
        try:
            self.output = max(named or vectors, key=lambda index: math.prod(shapes[index]))
            head, self._tail = find_head(state.graph, self.output)
        except (SettingsError, ValueError):
            raise _make_unknown_model_error(state) from None
        size = math.prod(shapes[self.output])
        self._values = _count_values(
            shapes[self.output], len(state.keypoints(self.output)), data_count
        )
        self.kind += f" with {self._values} values for each keypoint"
        if size % self._values or size != shapes[head.outputs[0]][-1] or self.input_size.min() == 1:
            raise _make_unknown_model_error(state)
        self.num_keypoints = size // self._values
        self.heads = [head]
        self.tensors = [self.output]
        is_in_pixels = self._run_on_noise(model)[:, :2].mean() > MAX_RELATIVE_CENTRE
        self._extent = self.input_size[::-1] if is_in_pixels else np.ones(2)

    def _run_on_noise(self, model: ModelInfo) -> Array:
        inputs = bind_inputs(model, self.tensors, Dataset(), SILENT, synthetic_samples=1)
        sampler = make_sampler(inputs.feeds, Dataset())
        executable = Executable(model.state.graph, inputs.ports, sampler, ResourceLimits(1, 1))
        (batch,) = executable.iterate_batches(sampler, sampler.rows)
        return executable.run(sampler, batch)[0].reshape(-1, self._values)

    def decode_keypoints(self, outputs: Sequence[Array]) -> Array:
        rows = outputs[0].reshape(-1, self._values)
        has_logits = self._values > _FIRST_LOGIT
        scores = logistic(rows[:, _FIRST_LOGIT]) if has_logits else np.ones(len(rows))
        return np.column_stack([(rows[:, :2] / self._extent)[:, ::-1], scores])

    def compute_loss(
        self, outputs: Sequence[Array], target: Array, keypoints: Array, gradients: Sequence[Array]
    ) -> float:
        rows = outputs[0].reshape(-1, self._values)
        gradient = gradients[0].reshape(rows.shape)
        is_labelled = keypoints[:, 2] > 0
        weights = _POSITION_WEIGHT * is_labelled / max(is_labelled.sum(), 1)
        errors = rows[:, :2] / self._extent - keypoints[:, 1::-1]
        loss, grad_errors = compute_distance_loss(errors, weights, _SMOOTHING)
        gradient[:, :2] = grad_errors / self._extent
        logits = rows[:, _FIRST_LOGIT:]
        labels = np.c_[keypoints[:, 2] == VISIBLE, is_labelled][:, : logits.shape[1]]
        weight = _SCORE_WEIGHT / len(rows)
        gradient[:, _FIRST_LOGIT:] = weight * (logistic(logits) - labels)
        return loss + weight * float((np.logaddexp(0, logits) - labels * logits).sum())

    def resize(self, count: int) -> tuple[ModelState, Sequence[int]]:
        kept_values = np.arange(self._values) != _DEPTH
        maps = {
            self.heads[0]: ChannelMap(average_keypoints(count, self.num_keypoints, kept_values))
        }
        shapes = self.state.report.shapes
        edited = remap_heads(self.state.graph, shapes, maps, self._tail, self._values)
        return self.state.with_graph(edited), self.heads[0].outputs


def _count_values(shape: Shape, stored_count: int, data_count: int) -> int:
    """Return how many of an output's values belong to one keypoint."""
    size = math.prod(shape)
    if stored_count:
        return max(size // stored_count, 2)
    if 2 <= shape[-1] <= _VALUES_WITH_LOGITS and shape[-1] < size:
        return shape[-1]
    if size in _PUBLISHED_VALUES:
        return _PUBLISHED_VALUES[size]
    return 2 if size % 3 or size == 2 * data_count else 3


def _make_unknown_model_error(state: ModelState) -> ModelError:
    return ModelError(
        f"{state.name} is no keypoint model of a known form: a YOLOv8 or YOLO11 for poses, a "
        "single-pose MoveNet, a PoseNet, or an image model whose last layer gives coordinates"
    )
