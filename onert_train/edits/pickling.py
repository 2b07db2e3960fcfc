"""A model's state as plain values: its file, and what differs from it.

Pickles name no private class, so that they outlive a change of those.
"""

from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any

from ..circle.memo import InputScaling
from ..circle.packages import Package
from ..compiler.survey import survey
from ..errors import ModelError
from ..graph.ir import Operation, Quantization, Tensor
from ..graph.ops.adapters import Factors
from ..state import Merged, ModelState

FORMAT = 1


def as_plain(state: ModelState) -> dict[str, Any]:
    filed, graph = state.file.graph, state.graph
    originals = dict(enumerate(filed.tensors))
    tensors = {i: _difference(t, originals.get(i)) for i, t in enumerate(graph.tensors)}
    return {
        "format": FORMAT,
        "name": state.name,
        "file": bytes((state.bundle or state.file).data),
        "package": state.package and astuple(state.package),
        "tensors": {index: fields for index, fields in tensors.items() if fields},
        "operations": [vars(op) for op in graph.operations if op is not filed.operations[op.index]],
        "masters": dict(state.masters),
        "class_names": dict(state.class_names),
        "scalings": {index: tuple(scaling) for index, scaling in state.scalings.items()},
        "colours": dict(state.colours),
        "adapters": {index: tuple(factors) for index, factors in state.adapters.items()},
        "new_head": state.new_head,
        "edits": dict(state.edits),
    }


def _difference(tensor: Tensor, original: Tensor | None) -> dict[str, Any]:
    fields = {
        k: v for k, v in vars(tensor).items() if not original or v is not getattr(original, k)
    }
    if fields.get("quantization"):
        fields["quantization"] = vars(tensor.quantization)
    return fields


def from_plain(plain: Mapping[str, Any]) -> ModelState:
    if plain["format"] != FORMAT:
        raise ModelError(f"the pickled model has format {plain['format']}; upgrade onert-train")
    package = plain["package"] and Package(*plain["package"])
    state = ModelState.read(plain["name"], memoryview(plain["file"]), package)
    filed, tensors = state.graph.tensors, {}
    for index, fields in plain["tensors"].items():
        if fields.get("quantization"):
            fields = fields | {"quantization": Quantization(**fields["quantization"])}
        tensors[index] = replace(filed[index], **fields) if index < len(filed) else Tensor(**fields)
    graph = state.graph.edited(tensors, [Operation(**fields) for fields in plain["operations"]])
    kept = {name: plain[name] for name in ("masters", "class_names", "new_head", "edits")}
    scalings = {index: InputScaling(*fields) for index, fields in plain.get("scalings", {}).items()}
    adapters = plain.get("adapters", {}).items()
    kept["merged"] = {i: Merged(graph.tensors[i], Factors(*parts)) for i, parts in adapters}
    kept["colours"] = plain.get("colours", {})
    return replace(state, graph=graph, survey=survey(graph), scalings=scalings, **kept)
