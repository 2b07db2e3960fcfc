"""Removes a classifier's head, so that the model outputs the features before it."""

import math
from dataclasses import replace

from ...circle.compaction import compact
from ...circle.dataset_metadata import DatasetMetadata, build_dataset_metadata
from ...circle.metadata_writer import build_metadata_without_classes
from ...circle.writer import write_model
from ...errors import SettingsError
from ...graph.tail_builder import TailBuilder
from ...state import ModelState
from ..export import reload_as_saved, reload_model


def remove_head(state: ModelState, features: int) -> ModelState:
    """Return a model whose only output is the tensor `features`, flat and without class names."""
    if len(state.file.subgraphs) > 1:
        raise SettingsError(f"{state.name} has several subgraphs, so its head cannot be removed")
    state = reload_as_saved(state)
    graph = state.file.subgraphs[0]
    (output,) = graph.outputs
    old = graph.tensors[output]
    batch_size, *sizes = state.report.shapes[features]
    shape = batch_size, math.prod(sizes)
    # An app that reads float32 or integers still does, though class indices have become numbers.
    builder = TailBuilder(graph, [features])
    if not old.quantization:
        features = builder.dequantize(features)
    signature = (-1, shape[1]) if (old.signature or ())[:1] == (-1,) else None
    tensor = replace(builder.get_tensor(features), name=old.name, shape=shape, signature=signature)
    edited = builder.finish_as(features, tensor)

    description = state.description
    label_files = [*description.label_files.get(output, {}), *description.ultralytics_names]
    stored = DatasetMetadata(state.stored_metadata.preprocessing)
    entries = build_dataset_metadata(state.file, stored) | build_metadata_without_classes(
        state.file
    )
    attachments = dict.fromkeys([*label_files, *description.calibration_files])
    subgraph = replace(graph, tensors=edited.tensors, operations=edited.operations)
    content = b"".join(write_model(state.file, [subgraph], entries, attachments))
    return reload_model(state, [compact(content)])
