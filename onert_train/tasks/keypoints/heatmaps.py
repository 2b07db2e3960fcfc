"""Models with a heat map for each keypoint, and offsets that place it within a cell of the map.

PoseNet outputs the maps (Papandreou et al. 2018, "PersonLab"). MoveNet decodes them itself, with
the help of a map of object centres (Zhou et al. 2019, "Objects as Points").
"""

from collections.abc import Mapping, Sequence
from itertools import permutations

import numpy as np

from ...analysis.detectors import find_layers_before
from ...analysis.heads import list_operations_between
from ...data.image.boxes import CORNERS
from ...graph.ir import Graph, Operation
from ...graph.tail_builder import TailBuilder
from ...graph.traversal import downstream_of
from ...kernels.arrays import Array, Shape
from ...kernels.special import logistic
from ...state import ModelState
from ...transforms.export import reload_as_saved, reload_with_operators
from ...transforms.graph_editor import GraphEditor
from ...transforms.head.channels import ChannelMap, TailResizer, map_channels, remap_heads
from .base import SingleObjectModel, average_keypoints, compute_distance_loss

_PEAK_WIDTH = 1 / 32  # The standard deviation of a keypoint's peak, as a share of the map's side.
_MIN_PEAK_CELLS = 0.6
_CENTRE_WIDTH = 1 / 16
_OFFSET_WEIGHT = 0.25  # On a distance in cells, as is the next.
_REGRESSION_WEIGHT = 0.05
_SMOOTHING = 0.1
_DISTANCE_BIAS = 1.8  # MoveNet divides a heat map by this plus the distance from its first guess.
_INT32 = 2  # The type's code in a file.


def _compute_peak_loss(logits: Array, peaks: Array, gradient: Array) -> float:
    """Return the quality focal loss of heat maps, and write its gradient.

    Li et al. 2020, "Generalized Focal Loss".
    """
    probabilities = logistic(logits)
    errors = probabilities - peaks
    cross_entropy = np.logaddexp(0, logits) - peaks * logits
    normalizer = max(float(np.square(peaks).sum()), 1)
    slopes = errors**3 + 2 * errors * probabilities * (1 - probabilities) * cross_entropy
    gradient[...] = slopes / normalizer
    return float((errors**2 * cross_entropy).sum()) / normalizer


def _draw_peaks(distances: Array, width: float) -> Array:
    """Return Gaussian peaks from each cell's y and x distances in cells, as [H, W, keypoints]."""
    sigma = max(width * len(distances), _MIN_PEAK_CELLS)
    return np.asarray(np.exp(-np.square(distances).sum(axis=-1) / (2 * sigma**2)))


def _compute_vector_loss(predicted: Array, true: Array, peaks: Array) -> tuple[float, Array]:
    """Return the mean distance of two fields of vectors under the peaks, and its gradient."""
    return compute_distance_loss(predicted - true, peaks / max(peaks.sum(), 1e-6), _SMOOTHING)


def _list_cells(shape: Shape) -> Array:
    """Return the y and x of each cell of a map, as [H, W, 1, 2]."""
    return np.moveaxis(np.indices(shape[:2]), 0, -1)[:, :, None]


class PoseNetModel(SingleObjectModel):
    """Outputs heat maps, and offsets in pixels: first all of y, and then all of x."""

    kind = "a model with heat maps and offsets"
    loss_name = "heatmap+offsets"

    def __init__(self, state: ModelState, output: int, heat: Operation, offsets: Operation) -> None:
        super().__init__(state)
        self.output = output
        self.heads = [heat, offsets]
        self.tensors = [heat.outputs[0], offsets.outputs[0]]
        _, height, width, self.num_keypoints = state.report.shapes[heat.outputs[0]]
        # An input of 257 pixels has the corners of its map on its corners.
        sides = np.array([height, width])
        is_aligned = self.input_size % 2 == 1
        self._stride = np.where(
            is_aligned, (self.input_size - 1) / np.maximum(sides - 1, 1), self.input_size / sides
        )

    def _view_offsets(self, offsets: Array) -> Array:
        return offsets.reshape(*offsets.shape[:2], 2, -1).transpose(0, 1, 3, 2)

    def decode_keypoints(self, outputs: Sequence[Array]) -> Array:
        logits, offsets = outputs
        best = logits.reshape(-1, self.num_keypoints).argmax(axis=0)
        peaks = (*np.divmod(best, logits.shape[1]), np.arange(self.num_keypoints))
        pixels = np.column_stack(peaks[:2]) * self._stride + self._view_offsets(offsets)[peaks]
        return np.column_stack([pixels / self.input_size, logistic(logits[peaks])])

    def compute_loss(
        self, outputs: Sequence[Array], target: Array, keypoints: Array, gradients: Sequence[Array]
    ) -> float:
        logits, offsets = outputs
        distances = keypoints[:, :2] * self.input_size / self._stride - _list_cells(logits.shape)
        peaks = _draw_peaks(distances, _PEAK_WIDTH) * (keypoints[:, 2] > 0)
        predicted = self._view_offsets(offsets) / self._stride
        offset_loss, gradient = _compute_vector_loss(predicted, distances, peaks)
        self._view_offsets(gradients[1])[...] = gradient / self._stride
        return _compute_peak_loss(logits, peaks, gradients[0]) + offset_loss

    def resize(self, count: int) -> tuple[ModelState, Sequence[int]]:
        graph = self.state.graph
        mean = average_keypoints(count, self.num_keypoints, np.ones(1))
        heat, offsets = self.heads
        maps = {heat: ChannelMap(mean), offsets: ChannelMap(np.kron(np.eye(2), mean))}
        tail = list_operations_between(
            graph, find_layers_before(graph, graph.outputs), graph.outputs
        )
        edited = remap_heads(graph, self.state.report.shapes, maps, tail, item_size=1)
        return self.state.with_graph(edited), self.tensors


def match_posenet(state: ModelState) -> PoseNetModel | None:
    """Match a model with two outputs of one height and width, one with twice the channels."""
    graph = state.graph
    shapes = state.report.shapes
    for heat, offsets in permutations(graph.outputs, 2):
        if len(shapes[heat]) == 4 and shapes[offsets] == (*shapes[heat][:3], 2 * shapes[heat][3]):
            heads = [*find_layers_before(graph, [heat]), *find_layers_before(graph, [offsets])]
            if [shapes[head.outputs[0]] for head in heads] == [shapes[heat], shapes[offsets]]:
                return PoseNetModel(state, heat, *heads)
    return None


class MoveNetModel(SingleObjectModel):
    """Finds the object's centre, guesses each keypoint from there, and takes the nearest peak.

    Its heads give the centre, the heat maps, the guesses and the offsets. Vectors are in cells.
    """

    kind = "a MoveNet"
    loss_name = "heatmap+offsets"

    def __init__(self, state: ModelState, heads: Sequence[Operation]) -> None:
        super().__init__(state)
        (self.output,) = state.graph.outputs
        self.heads = heads
        self.tensors = [self.output, *(head.outputs[0] for head in heads)]
        self.num_keypoints = state.report.shapes[self.output][2]
        self.decoding = list_operations_between(state.graph, heads, [self.output])

    def decode_keypoints(self, outputs: Sequence[Array]) -> Array:
        return outputs[0].reshape(-1, 3)

    def compute_loss(
        self, outputs: Sequence[Array], target: Array, keypoints: Array, gradients: Sequence[Array]
    ) -> float:
        _, centre, heat, guesses, offsets = outputs
        _, grad_centre, grad_heat, grad_guesses, grad_offsets = gradients
        size = np.array(heat.shape[:2])
        cells = _list_cells(heat.shape)
        vectors = keypoints[:, :2] * size - cells
        is_labelled = keypoints[:, 2] > 0
        peaks = _draw_peaks(vectors - 0.5, _PEAK_WIDTH) * is_labelled
        middle = target[CORNERS].reshape(2, 2).mean(axis=0)
        centre_peak = _draw_peaks(middle * size - cells - 0.5, _CENTRE_WIDTH)
        loss = _compute_peak_loss(heat, peaks, grad_heat)
        loss += _compute_peak_loss(centre, centre_peak, grad_centre)
        for predicted, gradient, where, weight in (
            (offsets, grad_offsets, peaks, _OFFSET_WEIGHT),
            (guesses, grad_guesses, centre_peak * is_labelled, _REGRESSION_WEIGHT),
        ):
            distance, slopes = _compute_vector_loss(
                predicted.reshape(vectors.shape), vectors, where
            )
            gradient[...] = weight * slopes.reshape(gradient.shape)
            loss += weight * distance
        return loss

    def resize(self, count: int) -> tuple[ModelState, Sequence[int]]:
        # The model gets a new file, which must have the edits so far.
        model = match_movenet(reload_as_saved(self.state))
        assert model is not None
        state = model.state
        centre, *heads = model.heads
        editor = GraphEditor(state.graph, edited_together=heads)
        channels = {}
        for head, values in zip(heads, (1, 2, 2), strict=True):
            weights = average_keypoints(count, self.num_keypoints, np.ones(values))
            map_channels(editor, head, ChannelMap(weights))
            channels[head] = len(weights)
        TailResizer(editor, state.report.shapes).resize(channels, tail=())
        outputs = [head.outputs[0] for head in heads]
        (centre_cell, *_) = _list_argmaxes(state.graph, centre)
        return _rebuild_decoding(state, editor.build(), centre_cell, outputs), outputs


def _list_argmaxes(graph: Graph, head: Operation) -> list[int]:
    """Return the results of the ArgMax operators that depend on a head, in their order."""
    reached = downstream_of(graph, head.outputs)
    argmaxes = [op.outputs[0] for op in graph.operations if op.kind == "ARG_MAX"]
    return [index for index in argmaxes if index in reached]


def match_movenet(state: ModelState) -> MoveNetModel | None:
    graph = state.graph
    shapes = state.report.shapes
    shape = shapes[graph.outputs[0]]
    if len(graph.outputs) > 1 or len(shape) != 4 or (*shape[:2], shape[3]) != (1, 1, 3):
        return None
    # A head's role shows in its channels, and in how many of the two choices it takes part.
    by_role: Mapping[tuple[int, int], Operation] = {
        (shapes[head.outputs[0]][-1], len(_list_argmaxes(graph, head))): head
        for head in find_layers_before(graph, graph.outputs)
    }
    count = shape[2]
    roles = (1, 2), (count, 1), (2 * count, 1), (2 * count, 0)
    if by_role.keys() != set(roles):
        return None
    return MoveNetModel(state, [by_role[role] for role in roles])


def _rebuild_decoding(
    state: ModelState, graph: Graph, centre_cell: int, maps: Sequence[int]
) -> ModelState:
    """Return `graph` with MoveNet's decoding of these heat maps, guesses and offsets."""
    logits, guesses, offsets = maps
    _, height, width, count = graph.tensors[logits].shape
    area = height * width
    tail = TailBuilder(graph, [centre_cell, *maps])
    grid = _list_cells((height, width)).reshape(area, 2)
    cells = tail.add_constant(grid)
    centre = tail.reshape(centre_cell, 1)
    vectors = tail.gather(tail.reshape(guesses, area, count, 2), centre)
    guessed = tail.add("ADD", vectors, tail.gather(cells, centre), shape=(1, count, 2))

    fields = area, count, 2
    differences = tail.add("SUB", tail.add_constant(grid[:, None]), guessed, shape=fields)
    squares = tail.add("MUL", differences, differences, shape=fields)
    squared = tail.add("SUM", squares, tail.add_constant([2], np.int32), shape=fields[:2])
    distances = tail.add("SQRT", squared, shape=fields[:2])
    divisors = tail.add("ADD", distances, tail.add_constant([_DISTANCE_BIAS]), shape=fields[:2])
    heat = tail.add("LOGISTIC", tail.reshape(logits, area, count), shape=fields[:2])
    weighted = tail.add("DIV", heat, divisors, shape=fields[:2])

    def add_indices(kind: str, tensor: int, operand: object, **options: int) -> int:
        constant = tail.add_constant(np.asarray(operand), np.int32)
        return tail.add(kind, tensor, constant, shape=(count,), dtype=np.int32, **options)

    best = add_indices("ARG_MAX", weighted, 0, output_type=_INT32)
    peaks = add_indices("ADD", add_indices("MUL", best, [count]), np.arange(count))
    shifts = tail.gather(tail.reshape(offsets, area * count, 2), peaks)
    positions = tail.add("ADD", tail.gather(cells, best), shifts, shape=(count, 2))
    scaled = tail.add(
        "MUL", positions, tail.add_constant([1 / height, 1 / width]), shape=(count, 2)
    )
    scores = tail.gather(tail.reshape(heat, area * count, 1), peaks)
    result = tail.add("CONCATENATION", scaled, scores, shape=(count, 3), axis=1)
    return reload_with_operators(state, tail.finish(result, (1, 1, count, 3)))
