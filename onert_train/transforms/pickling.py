"""Converts a `ModelState` to and from a dictionary, so that a `Model` can be pickled.

The dictionary holds the original file and what has changed since it was read. It contains only
built-in types and NumPy arrays, so old pickles stay readable when internal classes are renamed.
"""

from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any

from ..circle.dataset_metadata import (
    InputScaling,
    decode_preprocessing,
    encode_preprocessing,
    migrate_scaling,
)
from ..circle.packages import Package
from ..compiler.graph_check import check_graph
from ..errors import ModelError
from ..graph.ir import Graph, Operation, Quantization, Tensor
from ..graph.ops.lora import LoRAFactors
from ..state import MergedWeights, ModelState

FORMAT_VERSION = 2


def state_to_dict(state: ModelState) -> dict[str, Any]:
    """Return the model as a dictionary of built-in types and arrays."""
    original = state.file.graph
    original_tensors = dict(enumerate(original.tensors))
    tensors = {}
    for index, tensor in enumerate(state.graph.tensors):
        if fields := _changed_fields(tensor, original_tensors.get(index)):
            tensors[index] = fields
    operations = [op for op in state.graph.operations if op is not original.operations[op.index]]
    return {
        "format": FORMAT_VERSION,
        "name": state.name,
        "file": bytes((state.bundle or state.file).data),
        "package": astuple(state.package) if state.package else None,
        "tensors": tensors,
        "operations": [vars(operation) for operation in operations],
        "masters": dict(state.master_weights),
        "class_names": dict(state.class_names),
        "preprocessing": {i: encode_preprocessing(p) for i, p in state.preprocessing.items()},
        "colours": dict(state.class_colours),
        "keypoint_names": dict(state.keypoint_names),
        "adapters": {index: tuple(factors) for index, factors in state.adapters.items()},
        "new_head": state.new_head,
        "edits": dict(state.edits),
    }


def state_from_dict(saved: Mapping[str, Any]) -> ModelState:
    """Rebuild a model from the dictionary that `state_to_dict` returned."""
    if saved["format"] > FORMAT_VERSION:
        raise ModelError(f"the pickled model has format {saved['format']}; upgrade onert-train")
    package = Package(*saved["package"]) if saved["package"] else None
    state = ModelState.read(saved["name"], memoryview(saved["file"]), package)
    graph = _restore_graph(state.graph, saved)
    # Format 1 has "scalings" in place of "preprocessing", and may lack colours and adapters.
    records = dict(saved.get("preprocessing", {}))
    for index, fields in saved.get("scalings", {}).items():
        records[index] = migrate_scaling(InputScaling(*fields), graph.tensors[index].shape)
    merged = {
        index: MergedWeights(graph.tensors[index], LoRAFactors(*arrays))
        for index, arrays in saved.get("adapters", {}).items()
    }
    return replace(
        state,
        graph=graph,
        report=check_graph(graph),
        master_weights=saved["masters"],
        class_names=saved["class_names"],
        preprocessing={index: decode_preprocessing(record) for index, record in records.items()},
        class_colours=saved.get("colours", {}),
        keypoint_names=saved.get("keypoint_names", {}),
        new_head=saved["new_head"],
        edits=saved["edits"],
        merged_weights=merged,
    )


def _changed_fields(tensor: Tensor, original: Tensor | None) -> dict[str, Any]:
    """Return the tensor's fields that differ from `original`, or all of them for a new tensor."""
    fields = {
        name: value
        for name, value in vars(tensor).items()
        if original is None or value is not getattr(original, name)
    }
    if fields.get("quantization"):
        fields["quantization"] = vars(tensor.quantization)
    return fields


def _restore_graph(original: Graph, saved: Mapping[str, Any]) -> Graph:
    """Apply the saved changes of tensors and operators to the file's graph."""
    tensors = {}
    for index, fields in saved["tensors"].items():
        if fields.get("quantization"):
            fields = fields | {"quantization": Quantization(**fields["quantization"])}
        if index < len(original.tensors):
            tensors[index] = replace(original.tensors[index], **fields)
        else:
            tensors[index] = Tensor(**fields)
    return original.with_edits(tensors, [Operation(**fields) for fields in saved["operations"]])
