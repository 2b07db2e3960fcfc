"""`ModelDraft`: the part of a model in training that is needed to export it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..analysis.activation_ranges import find_output_range_groups, narrow_range, widen_range
from ..graph.ir import Graph, Quantization
from ..graph.ops.lora import LoRAFactors
from ..kernels.arrays import Array
from ..state import MergedWeights, ModelState
from ..transforms.lora.merging import merge_adapters, needs_sketch, with_merged_weights
from ..transforms.quantization.requantize import requantize
from ..transforms.quantization.stochastic_rounding import round_master_weights
from ..transforms.trainable import TrainableGraph
from .weights import Weights

MeasureInputs = Callable[[dict[int, LoRAFactors]], Mapping[int, Array | None]]
"""Returns the input statistics of the layers that have these adapters, by weight tensor."""


class ModelDraft:
    """The starting model, the current weights and the output ranges observed so far.

    In a quantized model, the activations after the last trained layers have "open" ranges: training
    does not clamp them, and `export` widens them to hold the values that were observed.

    A draft holds no optimizer, executable or data, so a model can keep one and export it lazily.
    """

    def __init__(
        self,
        initial_state: ModelState,
        trainable: TrainableGraph,
        weights: Weights,
        outputs: Sequence[int],
    ) -> None:
        self._initial_state = initial_state
        self._graph = trainable.graph
        self._weights = weights
        is_extended = initial_state.has_added_classes
        self._has_new_head = initial_state.has_untrained_head and not is_extended
        self._range_groups = find_output_range_groups(self._graph, outputs, trainable.parameters)
        measured = (index for group in self._range_groups for index in group.measured)
        self.open_ranges = list(dict.fromkeys(measured))  # The tensors to observe.
        self._observed = dict.fromkeys(self.open_ranges, (0.0, 0.0))  # Minimum and maximum.
        self._merged_weights: dict[int, MergedWeights] = {}
        self.is_calibrated = True  # Whether the observed ranges are those of the current weights.

    def set_graph(self, graph: Graph) -> None:
        """Switch to a graph that differs only in the scales and zero points of inner tensors."""
        self._graph = graph

    @property
    def is_lossy(self) -> bool:
        """Whether the exported model can give other results than the one that training runs."""
        tensors = (self._graph.tensors[index] for index in self._weights.slices)
        return bool(self._range_groups) or any(tensor.type_name != "float32" for tensor in tensors)

    def observe_ranges(self, activations: Sequence[Array]) -> bool:
        """Record values of each tensor in `open_ranges`. Return whether any range has grown."""
        previous = dict(self._observed)
        for index, values in zip(self.open_ranges, activations, strict=True):
            finite = values[np.isfinite(values)]
            low, high = previous[index]
            self._observed[index] = finite.min(initial=low), finite.max(initial=high)
        return self._observed != previous

    def reset_ranges(self) -> None:
        self._observed = dict.fromkeys(self.open_ranges, (0.0, 0.0))

    def export(self, share_weights: bool = False) -> ModelState:
        """Return the model with the current weights, rounded to the file's types.

        `share_weights` avoids copying the weights, so the result is valid only until they change.
        """
        masters = self._weights.get_master_weights(share_weights)
        rounded = round_master_weights(masters, self._graph, self._initial_state.file.graph)
        graph = requantize(self._graph, rounded, self._fit_output_ranges())
        state = replace(self._initial_state, graph=graph, master_weights=masters)
        self.merge_adapters()
        if self._merged_weights:
            return with_merged_weights(state, self._merged_weights)
        return state

    def merge_adapters(self, measure_inputs: MeasureInputs | None = None) -> None:
        """Merge the deferred LoRA adapters, and cache the result until the weights change.

        Those run beside their weights during training. With `measure_inputs`, layers of fewer than
        8 bits get GPTQ-style rounding.
        """
        if self._merged_weights:
            return
        factors = self._weights.copy_deferred_factors()
        if not factors:
            return
        low_bit = {i: lora for i, lora in factors.items() if needs_sketch(self._graph.tensors[i])}
        if low_bit and measure_inputs:
            for index, statistics in measure_inputs(low_bit).items():
                factors[index] = factors[index]._replace(input_statistics=statistics)
        self._merged_weights = merge_adapters(self._initial_state, factors)

    def invalidate(self) -> None:
        """Drop what was derived from weights that have since changed."""
        self.is_calibrated = False
        self._merged_weights = {}

    def _fit_output_ranges(self) -> dict[int, Quantization]:
        """Return new quantization parameters for the tensors whose values left their range.

        The ranges of the old head mean nothing for a new one, so those may also narrow. The model's
        own outputs do not, since an application may count on their range.
        """
        changes = {}
        for group in self._range_groups:
            tensor = self._graph.tensors[group.members[0]]
            extremes = [value for index in group.measured for value in self._observed[index]]
            low, high = min(extremes), max(extremes)
            quantization = widen_range(tensor, low, high)
            is_inner = set(group.members).isdisjoint(self._graph.outputs)
            if is_inner and self._has_new_head:
                quantization = narrow_range(tensor, low, high) or quantization
            if quantization is not tensor.quantization:
                changes.update(dict.fromkeys(group.members, quantization))
        return changes
