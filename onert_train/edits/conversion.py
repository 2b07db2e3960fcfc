"""From a float TFLite file to a smaller one, by Google's quantizer."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..circle import schema
from ..circle.bundles import bundled
from ..circle.handover import for_quantizer, from_quantizer
from ..circle.writer import write_model
from ..errors import ModelError, SettingsError, import_extra
from ..graph.ir import Graph, Operation, Quantization
from ..graph.ops import rule_of
from ..graph.ops.base import Role
from ..graph.ops.views import decoding
from ..graph.storage import holding, real_values
from ..graph.structure import downstream_of, execution_order, upstream_of
from ..settings import Quantizing
from ..state import ModelState
from .changes import dequantized
from .export import serialized
from .open_ranges import counterparts
from .parameters import take_census
from .twins import layers_of

Extents = Mapping[int, tuple[float, float]]
_LOPSIDED = 100


def _library(module: str) -> Any:
    return import_extra(f"litert_quantizer.{module}", "quantize", "--quantize")


def require_convertible(state: ModelState) -> None:
    if state.file.identifier != schema.TFLITE:
        raise SettingsError(
            f"--quantize is for TFLite files. Convert {state.name} with ONE's one-quantize, and "
            f"train the result with --teacher {state.name}"
        )
    if any(tensor.quantization for tensor in state.graph.tensors):
        raise SettingsError(
            f"{state.name} is quantized already. --teacher wins back what that lost, and "
            "--dequantize lets it be converted anew"
        )
    _library("qtyping")


def as_read_in_float(state: ModelState) -> ModelState:
    """As its file would be, so that the tensors have the indices that the quantizer sees."""
    is_half = any(t.is_real and t.type_name != "float32" for t in state.graph.tensors)
    return _read_like(state, serialized(dequantized(state) if is_half else state))


def _read_like(state: ModelState, chunks: list[Any]) -> ModelState:
    data = b"".join(bundled(state.bundle, chunks) if state.bundle else chunks)
    edits = {name: own for name, own in state.edits.items() if name != "dequantize"}
    return replace(ModelState.read(state.name, memoryview(data), state.package), edits=edits)


def converted(state: ModelState, kind: Quantizing, measured: Extents) -> ModelState:
    """`state` is as it was read. Its inputs and outputs stay float, so apps need no change."""
    content, names = for_quantizer(state.file.data)
    graph, places = state.graph, state.file.linked.tensors

    def names_of(index: int) -> list[str]:
        return [names[s][n] for s, n in (places.get(index, ()) if places else [(0, index)])]

    statistics = dict[str, Any]()
    for index, (low, high) in _completed(graph, measured).items():
        ones = np.ones([1] * len(graph.tensors[index].shape), np.float32)
        statistics |= {name: {"min": low * ones, "max": high * ones} for name in names_of(index)}
    entries = {places[i][0].subgraph for entry in graph.entries for i in entry.inputs if places}
    floats = [name for n, own in enumerate(names) if n and n not in entries for name in own]
    floats += (name for index in _too_wide(graph, measured) for name in names_of(index))
    try:
        with warnings.catch_warnings(action="ignore"):
            result = _quantized(content, kind, statistics, floats)
    except (ValueError, RuntimeError, LookupError, TypeError) as error:
        advice = "; int8-weights needs no ranges" * (kind == "int8")
        raise ModelError(f"the quantizer cannot convert {state.name} ({error}){advice}") from None
    small = _read_like(state, [from_quantizer(memoryview(result), state.file.data)])
    small = _with_small_tables(small, kind)
    if all(tensor.type_name == "float32" for tensor in small.graph.tensors if tensor.is_real):
        raise ModelError(f"the quantizer knows none of the layers of {state.name}")
    return small


def _too_wide(graph: Graph, measured: Extents) -> set[int]:
    """A spectrum spans many decades, and scores far below 0 would leave no codes above it."""
    found, parameters = set[int](), {p.tensor for p in take_census(graph).parameters}
    if any(tensor.dtype.kind == "c" for tensor in graph.tensors):
        found = graph.producers.keys() - downstream_of(graph, parameters)
    for index in measured.keys() & graph.outputs:
        if (extent := measured[index])[0] < -_LOPSIDED * max(1, extent[1]):
            reached = upstream_of(graph, [index], lambda op: not rule_of(op).has_weights)
            found.update(reached & graph.producers.keys())
    return found


def _with_small_tables(state: ModelState, kind: Quantizing) -> ModelState:
    """The quantizer leaves a table that Gather reads in float, unless its rows go on in int8."""
    graph, *others = state.file.subgraphs
    roles = take_census(graph).parameters if not others else ()
    tables = [p for p in roles if p.role is Role.EMBEDDING and p.tensor not in graph.outputs]
    tables = [p for p in tables if graph.tensors[p.tensor].type_name == "float32"]
    tensors, operations = list(graph.tensors), list(graph.operations)
    added, count = list[Operation](), len(operations)
    for index in sorted({table.tensor for table in tables}):
        plain, values = replace(tensors[index], data=None), real_values(tensors[index])
        step = np.abs(values).max(keepdims=True).ravel() / 127 + np.finfo(np.float32).tiny
        grid = None if kind == "float16" else Quantization(step, np.zeros(1, np.int64))
        tensors[index] = holding(
            replace(plain, dtype=np.dtype("i1" if grid else "f2")), values, grid
        )
        for operation, slot in graph.consumers[index]:
            operations[operation.index] = operations[operation.index].with_input(slot, len(tensors))
        added.append(decoding(count + len(added), index, len(tensors)))
        tensors.append(replace(plain, name=f"{plain.name}/float"))
    edited = replace(graph, tensors=tuple(tensors), operations=(*added, *operations))
    return _read_like(state, write_model(state.file, [edited])) if tables else state


def _quantized(
    content: bytes, kind: Quantizing, statistics: Mapping[str, Any], floats: Sequence[str]
) -> bytes:
    """The tensors named in `floats` stay so, and only the weights that make them shrink.

    Its `Quantizer` would also load the file into LiteRT, which fails on custom operators.
    """
    names, recipe = _library("qtyping").TFLOperationName, _library("recipe_manager").RecipeManager()
    algorithms = _library("algorithm_manager").AlgorithmName
    if kind == "float16":
        casting = algorithms.FLOAT_CASTING
        recipe.add_weight_only_config(".*", names.ALL_SUPPORTED, 16, algorithm_key=casting)
    elif kind == "int8-weights":
        recipe.add_dynamic_config(".*", names.ALL_SUPPORTED, 8)
    else:
        recipe.add_static_config(".*", names.ALL_SUPPORTED, 8, 8)
        if pattern := "|".join(f"^{re.escape(name)};" for name in floats):
            recipe.add_quantization_config(
                pattern, names.ALL_SUPPORTED, None, algorithms.NO_QUANTIZE
            )
            recipe.add_dynamic_config(f"({pattern})", names.ALL_SUPPORTED, 8)
        for side in names.INPUT, names.OUTPUT, names.STABLEHLO_COMPOSITE:
            recipe.add_quantization_config(".*", side, algorithm_key=algorithms.NO_QUANTIZE)
    model = _library("utils.tfl_flatbuffer_utils").read_model(memoryview(content))
    model.signatureDefs = model.signatureDefs or []
    generator = _library("params_generator").ParamsGenerator(model)
    parameters = generator.generate_quantization_parameters(recipe, statistics, False)
    return bytes(
        _library("model_modifier").ModelModifier(model).modify_model(parameters, None, False)
    )


def _completed(graph: Graph, measured: Extents) -> Extents:
    """With the tensors of other signatures, and those that only pass values on."""
    if not measured:
        return {}
    found = {**measured, **{i: measured[own] for i, own in counterparts(graph, measured).items()}}
    inputs = {own.weights: own.data for own in layers_of(graph) if own.data in found}
    for entry in graph.entries:
        for layer in (own for own in layers_of(graph.entered(entry)) if own.weights in inputs):
            found.setdefault(layer.data, found[inputs[layer.weights]])

    def extent(index: int) -> tuple[float, float] | None:
        if graph.tensors[index].data is None or not graph.tensors[index].is_real:
            return found.get(index)
        values = real_values(graph.tensors[index])
        return float(values.min(initial=0)), float(values.max(initial=0))

    for operation in execution_order(graph):
        for index in (i for i in operation.outputs if i not in found and graph.tensors[i].is_real):
            sources = (i for i in graph.links.get(index, operation.inputs) if i >= 0)
            if extents := list(filter(None, map(extent, sources))):
                found[index] = min(low for low, _ in extents), max(high for _, high in extents)
    return found
