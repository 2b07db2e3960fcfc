"""Evaluates a model with its layers running in a real runtime.

The runtime computes everything up to the last layers. Its results go through the same losses and
metrics as in `eval`, which read logits and undecoded boxes that the file itself does not output.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...circle.compaction import write_excerpt
from ...data.sampler import Sampler
from ...errors import ModelError
from ...graph.ir import Graph, Operation, Tensor
from ...graph.ops import get_op_def
from ...graph.ops.external import EXTERNAL
from ...graph.storage import dequantize, stored_values, with_values
from ...graph.traversal import downstream_of, upstream_of
from ...kernels.arrays import Array
from ...runtime.executable import Executable
from ...state import ModelState
from ...tasks.base import TaskContext
from ...tasks.bound_task import BoundTask
from ...tasks.metrics.results import Evaluation
from ...tasks.selection import select_task
from ...training.config import Hardware
from ...training.measurement import measure
from ...transforms.structure.editing import remove_dead_operations
from .runtimes import Runtime


def evaluate_in_runtime(
    context: TaskContext, runtime_type: type[Runtime], path: Path
) -> tuple[Evaluation, Evaluation]:
    """Return our evaluation and the runtime's, on the validation data or else on all data.

    The runtime's file is written to `path`.
    """
    state = context.state
    task, sampler = select_task(context).bind(context)
    if validation := context.dataset.validation:
        task = task.evaluation_task
        sampler = task.bind_dataset(validation)
    if task.ports.timing or task.ports.decoder or len(state.file.subgraphs) > 1:
        raise ModelError("--target takes no --data for a model with a state or several subgraphs")
    context.dataset.report_left_out(context.notifier)
    sampler = task.drop_ignored_samples(sampler, context.notifier)
    sampler.inspect(context.notifier)

    tensors = _find_layer_outputs(state.graph, [port.index for port in task.ports.outputs])
    subgraph = remove_dead_operations(replace(state.file.subgraphs[0], outputs=tuple(tensors)))
    path.write_bytes(write_excerpt(state.file, subgraph))
    graph = _replace_with_runtime(state, tensors, runtime_type(path, threads=1))
    return _measure(context, state.graph, task, sampler), _measure(context, graph, task, sampler)


def _measure(context: TaskContext, graph: Graph, task: BoundTask, sampler: Sampler) -> Evaluation:
    hardware = Hardware.from_settings(context.settings)
    # A runtime's interpreter serves one thread at a time.
    limits = replace(hardware.make_limits(context.settings.batch_size), max_workers=1)
    executable = Executable(graph, task.ports, sampler, limits)
    return measure(executable, task.make_scoring(for_evaluation=True), sampler, hardware.cluster)


def _find_layer_outputs(graph: Graph, outputs: Sequence[int]) -> list[int]:
    """Return the tensors from which `outputs` follow without any further weights."""

    def is_in_tail(operation: Operation) -> bool:
        op_def = get_op_def(operation)
        return not (op_def.has_weights or op_def.gates)

    tail = upstream_of(graph, outputs, is_in_tail)
    varying = downstream_of(graph, graph.inputs)
    producers = (
        graph.producers[index] for index in sorted(tail & varying & graph.producers.keys())
    )
    tensors = [operation.outputs[0] for operation in producers if not is_in_tail(operation)]
    if not tensors:
        raise ModelError("--target takes no --data for a model without layers")
    return list(dict.fromkeys(tensors))


def _replace_with_runtime(state: ModelState, tensors: Sequence[int], runtime: Runtime) -> Graph:
    """Return the model's graph with one operator in place of all that computes `tensors`."""
    graph = state.graph

    def run(inputs: Sequence[Array]) -> list[Array]:
        stored = [_encode(graph.tensors[i], x) for i, x in zip(graph.inputs, inputs, strict=True)]
        results = runtime.run(stored, len(tensors))
        return [_decode(graph.tensors[i], y) for i, y in zip(tensors, results, strict=True)]

    options = {"run": run, "shapes": [state.report.shapes[i] for i in tensors]}
    first, *others = (graph.producers[index] for index in tensors)
    call = Operation(first.index, EXTERNAL, graph.inputs, tuple(tensors), options)
    return graph.with_edits({}, [call, *(replace(op, inputs=(), outputs=()) for op in others)])


def _encode(tensor: Tensor, values: Array) -> Array:
    stored = with_values(replace(tensor, shape=values.shape), values)
    return np.ascontiguousarray(stored_values(stored))


def _decode(tensor: Tensor, stored: Array) -> Array:
    return dequantize(stored, tensor.quantization) if tensor.quantization else stored
