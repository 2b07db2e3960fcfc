"""Warns, before training, about parts of the saved file that will be stale, lost or unsupported."""

from collections.abc import Collection

from ..circle.positional_metadata import update_positional_metadata
from ..errors import ModelError
from ..graph.activation_ranges import ambiguous_activations
from ..graph.ops import op_label
from ..messages import Notifier
from ..state import ModelState
from .export import build_subgraphs, serialize_with_extras
from .export_metadata import build_extra_metadata


def report_export_problems(state: ModelState, trained: Collection[int], notifier: Notifier) -> None:
    """Report the problems of the file that results from training the `trained` tensors."""
    _compatibility_warnings(state, notifier)
    try:  # A trial serialization shows whether the file can take the extra metadata.
        extras = build_extra_metadata(state)
        if extras.entries or extras.attachments:
            serialize_with_extras(state, extras)
    except ModelError as error:
        notifier.warn(f"the file cannot remember its class names and input scaling: {error}.")
    if state.new_head and len(state.graph.entries) > 1:
        notifier.warn("only this signature gets the new head; the others keep theirs.")
    if state.new_head and state.new_head.isdisjoint(trained):
        notifier.warn("the new head is not among the trained operators.")
    _stale_metadata_warnings(state, notifier)


def _compatibility_warnings(state: ModelState, notifier: Notifier) -> None:
    """Warn of how runtimes will treat the saved file."""
    file = state.file
    for warning in file.warnings:
        notifier.warn(warning)
    # A quantized range that starts at 0 clips like a ReLU, which may or may not have been intended.
    if not state.new_head and (ambiguous := ambiguous_activations(file.graph)):
        layer, activation = next(iter(ambiguous.items()))
        if activation == "NONE":
            consequence = "not taken as a ReLU, so its results may become negative"
        else:
            consequence = f"taken as a {activation} that the converter left out, so it stays"
        notifier.warn(f"the range of {op_label(layer)} starts at 0. That is {consequence}.")
    for name, content in update_positional_metadata(file, build_subgraphs(state), {}).items():
        if content is None:
            notifier.warn(f"the metadata {name} no longer fits the graph, and is left out.")


def _stale_metadata_warnings(state: ModelState, notifier: Notifier) -> None:
    """Report TFLite metadata and appended files that describe the old model."""
    description = state.description
    for name in description.calibration_files:
        notifier.info(f"The score calibration in {name} is for the old weights, and is dropped.")
    if state.edits and description.has_metadata:
        notifier.info(
            "The descriptions and statistics in TFLITE_METADATA still describe the original model."
        )
    if not state.new_head:
        return
    rewritten = set(description.ultralytics_names)
    for output in state.class_names:
        rewritten.update(description.label_files.get(output, {}))
    for name in description.attachments:
        if name in rewritten:
            notifier.info(f"The appended {name} will list the new classes.")
        elif not description.vocabulary and name not in description.calibration_files:
            notifier.warn(f"the appended {name} stays as it is; check that it still applies.")
