"""Converts small float test models to each number type, following the real converters' rules."""

from dataclasses import replace

import numpy as np

from onert_train import load
from onert_train.circle import schema
from onert_train.circle.writer import write_new_model
from onert_train.graph.ir import Operation, Quantization, Tensor
from tests.support import state_of

INTEGER_TYPES = ("int8", "uint8", "int16")
NUMBER_TYPES = ("float32", "float16", "hybrid", *INTEGER_TYPES)
# The input slots of the activation, the weights and the bias, and the weights' output channel axis.
LAYER_LAYOUTS = {
    "FULLY_CONNECTED": (0, 1, 2, 0),
    "CONV_2D": (0, 1, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 1, 2, 3),
    "TRANSPOSE_CONV": (2, 1, 3, 0),
}
# Operators whose inputs and outputs must have the same quantization.
SAME_SCALE_OPERATORS = (
    "RESHAPE",
    "AVERAGE_POOL_2D",
    "MAX_POOL_2D",
    "CONCATENATION",
    "MAXIMUM",
    "PAD",
    "RELU6",
)
FIXED_OUTPUT_RANGES = {"SOFTMAX": (0, 1), "LOGISTIC": (0, 1), "TANH": (-1, 1)}


def make_quantization(scale, zero_point=0, axis=0):
    """Return a quantization with one or several scales and a common zero point."""
    scale = np.array(scale, np.float32, ndmin=1)
    return Quantization(scale, np.full(scale.size, zero_point, np.int64), axis)


def _range_quantization(low, high, dtype):
    """Return a quantization that covers [low, high] and 0. For int16 it is symmetric."""
    low = min(low, 0)
    high = max(high, 1e-3)
    if dtype == "int16":
        return make_quantization(max(-low, high) / 32767)
    scale = (high - low) / 255
    return make_quantization(scale, np.iinfo(dtype).min + round(-low / scale))


def quantize_tensor(tensor, dtype, quantization):
    """Return a float tensor, constant or not, quantized to `dtype`."""
    if tensor.data is None:
        return replace(tensor, dtype=np.dtype(dtype), quantization=quantization)
    scale, zero_point = quantization.broadcast(tensor.data.ndim)
    integers = np.rint(tensor.data / np.where(scale, scale, 1).astype(np.float64)) + zero_point
    data = np.asarray(integers.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)
    return replace(tensor, dtype=data.dtype, data=data, quantization=quantization)


def model_from_graph(graph, format="tflite"):
    """Serialize the graph and load it as a `Model`."""
    return load(
        b"".join(write_new_model(graph, schema.TFLITE if format == "tflite" else schema.CIRCLE))
    )


def graph_of(model):
    return state_of(model).graph


def convert_model(model, kind, x, format="tflite", float_io=False, short_biases=False):
    """Return the model in the number type `kind`, calibrated on the samples `x`.

    `float_io` keeps the input and output in float. `short_biases` gives int16 layers int32
    biases instead of int64.
    """
    graph = graph_of(model)
    if kind == "float16":
        graph = _to_float16(graph)
    elif kind == "hybrid":
        layers = [op for op in graph.operations if op.kind in LAYER_LAYOUTS]
        graph = graph.with_edits(
            {op.inputs[1]: _quantize_weights(graph, op, "int8") for op in layers}
        )
    elif kind in INTEGER_TYPES:
        graph = _to_integers(graph, kind, x, short_biases)
        graph = _add_float_io(graph) if float_io else graph
    return model_from_graph(graph, format)


def _rebuild(graph, tensors, operations, **changes):
    """Return the graph with these tensors and operators, the operators numbered from 0."""
    operations = tuple(replace(op, index=i) for i, op in enumerate(operations))
    return replace(graph, tensors=tuple(tensors), operations=operations, **changes)


def _to_float16(graph):
    """Store each constant in float16, followed by a Dequantize."""
    tensors = list(graph.tensors)
    dequantize_ops = []
    for index, tensor in enumerate(graph.tensors):
        if tensor.data is not None and tensor.is_real:
            half = tensor.data.astype(np.float16)
            dequantize_ops.append(Operation(0, "DEQUANTIZE", (len(tensors),), (index,)))
            tensors.append(Tensor(f"{tensor.name}/half", tensor.shape, half.dtype, half))
            tensors[index] = replace(tensor, data=None)
    return _rebuild(graph, tensors, [*dequantize_ops, *graph.operations])


def _add_float_io(graph):
    """Add a Quantize before the input and a Dequantize after the output."""
    (x,) = graph.inputs
    (y,) = graph.outputs
    count = len(graph.tensors)
    io_tensors = [Tensor(f"port{i}", graph.tensors[i].shape, np.dtype(np.float32)) for i in (x, y)]
    first = Operation(0, "QUANTIZE", (count,), (x,))
    last = Operation(0, "DEQUANTIZE", (y,), (count + 1,))
    operations = [first, *graph.operations, last]
    return _rebuild(
        graph, [*graph.tensors, *io_tensors], operations, inputs=(count,), outputs=(count + 1,)
    )


def _quantize_weights(graph, layer, kind):
    """Return the layer's weights in uint8 or in symmetric int8, per channel for convolutions."""
    tensor = graph.tensors[layer.inputs[1]]
    axis = LAYER_LAYOUTS[layer.kind][3]
    if kind == "uint8":
        return quantize_tensor(
            tensor, kind, _range_quantization(tensor.data.min(), tensor.data.max(), kind)
        )
    rows = np.abs(np.moveaxis(tensor.data, axis, 0)).reshape(tensor.shape[axis], -1)
    largest = rows.max() if layer.kind == "FULLY_CONNECTED" else rows.max(axis=1)
    return quantize_tensor(tensor, np.int8, make_quantization(largest / 127, 0, axis))


def _calibrate(graph, kind, x):
    """Run the model on `x`, and return a quantization for each real-valued tensor."""
    activations = [i for i in graph.producers if graph.tensors[i].is_real]
    results = model_from_graph(replace(graph, outputs=tuple(activations))).predict(x)
    values = {i: t.data for i, t in enumerate(graph.tensors) if t.data is not None and t.is_real}
    values |= {graph.inputs[0]: x, **dict(zip(activations, results, strict=True))}
    ranges = {index: (float(v.min()), float(v.max())) for index, v in values.items()}
    fixed = {}
    for op in graph.operations:
        if op.options.get("activation") == "RELU6":
            ranges[op.outputs[0]] = (0, 6)
        if op.kind in FIXED_OUTPUT_RANGES:
            low, high = FIXED_OUTPUT_RANGES[op.kind]
            zero_point = 0 if kind == "int16" else np.iinfo(kind).min - 128 * low
            fixed[op.outputs[0]] = make_quantization(
                2**-15 if kind == "int16" else (high - low) / 256, zero_point
            )
    quantizations = {
        index: _range_quantization(*bounds, kind) for index, bounds in ranges.items()
    } | fixed
    groups = []
    for op in (op for op in graph.operations if op.kind in SAME_SCALE_OPERATORS):
        group = {i for i in (*op.inputs, *op.outputs) if i in ranges}
        group = group.union(*(other for other in groups if other & group))
        groups = [*(other for other in groups if not other & group), group]
    for group in groups:
        limits = [value for index in group for value in ranges[index]]
        shared = next(
            (fixed[i] for i in group if i in fixed),
            _range_quantization(min(limits), max(limits), kind),
        )
        quantizations.update(dict.fromkeys(group, shared))
    return quantizations


def _to_integers(graph, kind, x, short_biases):
    """Quantize all activations, weights and biases."""
    quantizations = _calibrate(graph, kind, x)
    operations = []
    tensors = {
        index: quantize_tensor(graph.tensors[index], kind, quantizations[index])
        for index in quantizations
    }
    for op in graph.operations:
        options = dict(op.options)
        if op.kind in LAYER_LAYOUTS:
            data, weights, bias = map(op.input, LAYER_LAYOUTS[op.kind][:3])
            tensors[weights] = _quantize_weights(graph, op, kind)
            if has_int32_bias := short_biases and "quantized_bias_type" in options:
                options["quantized_bias_type"] = schema.bindings.TensorType.TensorType.INT32
            if bias >= 0:
                dtype = np.int64 if kind == "int16" and not has_int32_bias else np.int32
                scale = quantizations[data].scale * tensors[weights].quantization.scale
                tensors[bias] = quantize_tensor(
                    graph.tensors[bias], dtype, make_quantization(scale)
                )
        if kind == "uint8" and options.get("activation") == "RELU6":
            output = tensors[op.outputs[0]].quantization
            if not output.zero_point[0] and output.scale[0] * 255 < 6.001:  # Implied by the range.
                options["activation"] = "NONE"
        if "pot_scale_int16" in options:
            options["pot_scale_int16"] = False
        operations.append(replace(op, options=options))
    return graph.with_edits(tensors, operations)
