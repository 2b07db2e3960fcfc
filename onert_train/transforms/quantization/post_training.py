"""Post-training quantization of a float TFLite model, with Google's `litert_quantizer` package.

The caller measures the ranges of the activations (calibration). This module fills in the ranges
that were not measured, picks the tensors that must stay float, and runs the quantizer.

Here all subgraphs are inlined into one graph, while the quantizer knows tensors by their names in
each subgraph. `state.file.linked.tensors` maps a tensor's index to its places in those subgraphs.
"""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...analysis.activation_ranges import find_equivalent_tensors
from ...analysis.layers import iter_layers
from ...analysis.parameters import classify_constants
from ...circle import schema
from ...circle.quantizer_fixups import prepare_for_quantizer, restore_after_quantizer
from ...circle.writer import write_model, write_with_required_versions
from ...errors import ModelError, SettingsError, import_extra
from ...graph.ir import OMITTED, Graph, Operation, Quantization, Tensor
from ...graph.ops import get_op_def
from ...graph.ops.base import ParameterRole
from ...graph.ops.views import make_dequantize_operation
from ...graph.storage import real_values, with_values
from ...graph.traversal import downstream_of, execution_order, upstream_of
from ...settings import QuantizeMode
from ...state import ModelState
from ..changes import dequantize_model
from ..export import reload_as_saved, reload_model, serialize_model
from ..structure.editing import reload_with_main_subgraph
from .full_integer import ActivationRanges, quantize_float_operators

# An output stays float if its minimum is this many times further below 0 than its maximum is above.
_MAX_RANGE_ASYMMETRY = 100


def require_float_tflite(state: ModelState) -> None:
    """Raise an error unless the model is a float TFLite file and the quantizer is installed."""
    if state.file.identifier != schema.TFLITE:
        raise SettingsError(
            f"--quantize is for TFLite files. Convert {state.name} with ONE's one-quantize, and "
            f"train the result with --teacher {state.name}"
        )
    if any(tensor.quantization for tensor in state.graph.tensors):
        raise SettingsError(
            f"{state.name} is quantized already. Use --teacher to recover the accuracy that "
            "quantization lost, or --dequantize to quantize it again"
        )
    _import_quantizer("qtyping")


def reload_as_float32(state: ModelState) -> ModelState:
    """Write the model in float32 and read it back, to get the tensor indices the quantizer sees."""
    if any(tensor.is_real and tensor.type_name != "float32" for tensor in state.graph.tensors):
        return reload_model(state, serialize_model(dequantize_model(state)))
    return reload_as_saved(state)


def quantize_model(
    state: ModelState, mode: QuantizeMode, calibration: ActivationRanges, per_tensor: bool = False
) -> ModelState:
    """Return the quantized model. Its inputs and outputs stay float, so apps need no change.

    `state` must come from `reload_as_float32`. `calibration` has the measured activation ranges.
    """
    content, names = prepare_for_quantizer(state.file.data)
    statistics = _calibration_statistics(state, names, calibration)
    float_tensors = _float_tensor_names(state, names, calibration)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = _run_quantizer(content, mode, statistics, float_tensors, per_tensor)
    except (ValueError, RuntimeError, LookupError, TypeError) as error:
        advice = "; int8-weights needs no ranges" if mode == "int8" else ""
        raise ModelError(f"the quantizer cannot convert {state.name} ({error}){advice}") from None
    quantized = reload_model(state, [restore_after_quantizer(memoryview(result), state.file.data)])
    quantized = _quantize_embeddings(quantized, mode)
    if all(tensor.type_name == "float32" for tensor in quantized.graph.tensors if tensor.is_real):
        raise ModelError(f"the quantizer knows none of the layers of {state.name}")
    if mode == "int8" and len(state.file.subgraphs) == 1:
        # The quantizer knows only some of the operators with an integer kernel.
        wide_tensors = _find_wide_range_tensors(state.graph, calibration)
        ranges = _complete_ranges(state.graph, calibration)
        graph = quantize_float_operators(quantized.file.subgraphs[0], ranges, wide_tensors)
        if graph.operations != quantized.file.subgraphs[0].operations:
            quantized = reload_with_main_subgraph(quantized, graph)
    return reload_model(quantized, write_with_required_versions(quantized.file))


def _import_quantizer(module: str) -> Any:
    return import_extra(f"litert_quantizer.{module}", "quantize", "--quantize")


def _quantizer_names(state: ModelState, names: Sequence[Sequence[str]], index: int) -> list[str]:
    """Return the quantizer's names for a tensor, one per subgraph that has it.

    `names` lists the names of each subgraph's tensors.
    """
    locations = state.file.linked.tensors
    if not locations:  # The file has a single subgraph.
        return [names[0][index]]
    return [names[subgraph][position] for subgraph, position in locations.get(index, ())]


def _calibration_statistics(
    state: ModelState, names: Sequence[Sequence[str]], calibration: ActivationRanges
) -> dict[str, Any]:
    """Return the range of every activation, in the quantizer's format."""
    statistics = {}
    for index, (low, high) in _complete_ranges(state.graph, calibration).items():
        ones = np.ones([1] * len(state.graph.tensors[index].shape), np.float32)
        for name in _quantizer_names(state, names, index):
            statistics[name] = {"min": low * ones, "max": high * ones}
    return statistics


def _float_tensor_names(
    state: ModelState, names: Sequence[Sequence[str]], calibration: ActivationRanges
) -> list[str]:
    """Return the tensors to leave in float: those in called subgraphs, or too wide for 8 bits."""
    entry_subgraphs = {0}
    if locations := state.file.linked.tensors:
        for entry in state.graph.entries:
            entry_subgraphs.update(locations[index][0].subgraph for index in entry.inputs)
    float_names: list[str] = []
    for subgraph, tensor_names in enumerate(names):
        if subgraph not in entry_subgraphs:
            float_names += tensor_names
    for index in _find_wide_range_tensors(state.graph, calibration):
        float_names += _quantizer_names(state, names, index)
    return float_names


def _find_wide_range_tensors(graph: Graph, calibration: ActivationRanges) -> set[int]:
    """Return the activations whose range is too wide for 8 bits.

    An audio front end's spectrum spans many orders of magnitude. And an output with scores far
    below 0 would leave no quantized values for the scores above 0.
    """
    tensors: set[int] = set()
    # Complex tensors indicate a Fourier transform. All that precedes the parameters stays float.
    if any(tensor.dtype.kind == "c" for tensor in graph.tensors):
        parameters = {parameter.tensor for parameter in classify_constants(graph).parameters}
        tensors = graph.producers.keys() - downstream_of(graph, parameters)
    for output in calibration.keys() & graph.outputs:
        low, high = calibration[output]
        if low < -_MAX_RANGE_ASYMMETRY * max(1, high):
            after_last_layer = upstream_of(
                graph, [output], lambda op: not get_op_def(op).has_weights
            )
            tensors.update(after_last_layer & graph.producers.keys())
    return tensors


def _complete_ranges(graph: Graph, calibration: ActivationRanges) -> ActivationRanges:
    """Add ranges for the tensors of other signatures, and for those that only pass values on."""
    if not calibration:
        return {}
    ranges = dict(calibration)
    for index, measured in find_equivalent_tensors(graph, calibration).items():
        ranges[index] = calibration[measured]
    # A layer that several signatures share gets the same input range in all of them.
    input_by_weights = {
        layer.weights: layer.input for layer in iter_layers(graph) if layer.input in ranges
    }
    for entry in graph.entries:
        for layer in iter_layers(graph.with_entry(entry)):
            if layer.weights in input_by_weights:
                ranges.setdefault(layer.input, ranges[input_by_weights[layer.weights]])

    def known_range(index: int) -> tuple[float, float] | None:
        if graph.tensors[index].data is None or not graph.tensors[index].is_real:
            return ranges.get(index)
        values = real_values(graph.tensors[index])
        return float(values.min(initial=0)), float(values.max(initial=0))

    # Any other activation gets the union of the ranges of its inputs.
    for operation in execution_order(graph):
        for index in operation.outputs:
            if index in ranges or not graph.tensors[index].is_real:
                continue
            sources = [i for i in graph.links.get(index, operation.inputs) if i != OMITTED]
            if source_ranges := list(filter(None, map(known_range, sources))):
                lows, highs = zip(*source_ranges, strict=True)
                ranges[index] = min(lows), max(highs)
    return ranges


def _run_quantizer(
    content: bytes,
    mode: QuantizeMode,
    statistics: Mapping[str, Any],
    float_tensors: Sequence[str],
    per_tensor: bool,
) -> bytes:
    """Quantize a serialized model.

    This calls the library's stages directly, because its `Quantizer` class would also load the
    model into LiteRT, which fails on custom operators.
    """
    recipe = _make_recipe(mode, float_tensors, per_tensor)
    model = _import_quantizer("utils.tfl_flatbuffer_utils").read_model(memoryview(content))
    model.signatureDefs = model.signatureDefs or []
    generator = _import_quantizer("params_generator").ParamsGenerator(model)
    # In both calls, False turns the progress bar off. None returns the model without saving it.
    parameters = generator.generate_quantization_parameters(recipe, statistics, False)
    modifier = _import_quantizer("model_modifier").ModelModifier(model)
    return bytes(modifier.modify_model(parameters, None, False))


def _make_recipe(mode: QuantizeMode, float_tensors: Sequence[str], per_tensor: bool) -> Any:
    """Return the quantizer's configuration for `mode`.

    In full-integer mode `float_tensors` stay float, and their layers get only int8 weights. Each
    rule takes a regex over operators' output names, the operator types, and numbers of bits.
    """
    operators = _import_quantizer("qtyping").TFLOperationName
    recipe = _import_quantizer("recipe_manager").RecipeManager()
    algorithms = _import_quantizer("algorithm_manager").AlgorithmName
    all_operators = operators.ALL_SUPPORTED
    granularities = _import_quantizer("qtyping").QuantGranularity
    granularity = granularities.TENSORWISE if per_tensor else granularities.CHANNELWISE
    if mode == "float16":
        casting = algorithms.FLOAT_CASTING
        recipe.add_weight_only_config(".*", all_operators, 16, algorithm_key=casting)
    elif mode == "int8-weights":
        recipe.add_dynamic_config(".*", all_operators, 8, granularity)
    else:
        recipe.add_static_config(".*", all_operators, 8, 8, granularity)
        if pattern := "|".join(f"^{re.escape(name)};" for name in float_tensors):
            recipe.add_quantization_config(pattern, all_operators, None, algorithms.NO_QUANTIZE)
            recipe.add_dynamic_config(f"({pattern})", all_operators, 8, granularity)
        for operator in operators.INPUT, operators.OUTPUT, operators.STABLEHLO_COMPOSITE:
            recipe.add_quantization_config(".*", operator, algorithm_key=algorithms.NO_QUANTIZE)
    return recipe


def _quantize_embeddings(state: ModelState, mode: QuantizeMode) -> ModelState:
    """Store the embedding tables that are still float32 in fewer bits, each with a Dequantize.

    The quantizer leaves a table that Gather reads in float, unless Gather's output is int8. Files
    with several subgraphs are returned unchanged.
    """
    if len(state.file.subgraphs) > 1:
        return state
    graph = state.file.subgraphs[0]
    tables = {
        parameter.tensor
        for parameter in classify_constants(graph).parameters
        if parameter.role is ParameterRole.EMBEDDING
        and parameter.tensor not in graph.outputs
        and graph.tensors[parameter.tensor].type_name == "float32"
    }
    if not tables:
        return state
    tensors = list(graph.tensors)
    operations = list(graph.operations)
    dequantize_operations: list[Operation] = []
    for operation_index, table in enumerate(sorted(tables), start=len(operations)):
        original = tensors[table]
        float_table = len(tensors)
        tensors[table] = _quantize_table(original, mode)
        tensors.append(replace(original, name=f"{original.name}/float", data=None))
        dequantize_operations.append(make_dequantize_operation(operation_index, table, float_table))
        for reader, slot in graph.consumers[table]:
            operations[reader.index] = operations[reader.index].with_input(slot, float_table)
    all_operations = (*dequantize_operations, *operations)
    edited = replace(graph, tensors=tuple(tensors), operations=all_operations)
    return reload_model(state, write_model(state.file, [edited]))


def _quantize_table(table: Tensor, mode: QuantizeMode) -> Tensor:
    """Return the table in float16, or in symmetric int8 with a single scale."""
    values = real_values(table)
    if mode == "float16":
        return with_values(replace(table, data=None, dtype=np.dtype(np.float16)), values)
    scale = np.abs(values).max(keepdims=True).ravel() / 127 + np.finfo(np.float32).tiny
    quantization = Quantization(scale, np.zeros(1, np.int64))
    return with_values(replace(table, data=None, dtype=np.dtype(np.int8)), values, quantization)
