"""Builds the metadata in which a saved model stores its class names and preprocessing.

TFLite's standard metadata and label files are used where they can express the information. The
rest goes into a metadata entry of onert-train's own. An "attachment" is a file in the zip archive
that is appended to a TFLite model. `state.description` is the standard metadata that the file had
when it was read, and `state.stored_metadata` is its entry of onert-train's own.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..analysis import yolo
from ..analysis.class_axis import CLASS_INDEX_DECISIONS
from ..analysis.gradient_flow import find_output_decision
from ..analysis.model_info import find_detector
from ..circle import schema, ultralytics
from ..circle.attachments import read_attachments
from ..circle.dataset_metadata import DatasetMetadata, build_dataset_metadata
from ..circle.metadata_reader import default_class_names, has_class_names
from ..circle.metadata_writer import LabelFile, MetadataChanges, build_tflite_metadata
from ..graph.traversal import downstream_of
from ..state import ModelState

_YOLO_STRIDE = 32


class ExtraMetadata(NamedTuple):
    """The metadata entries and attachments to add to a model file, each by name."""

    entries: dict[str, bytes]
    attachments: dict[str, bytes | None]  # None removes one.


def update_label_files(state: ModelState) -> dict[str, bytes]:
    """Return new contents for the label files that the model file already has.

    A model may have one label file per language. A class whose name is unchanged keeps its
    translations.
    """
    description = state.description
    files = {}
    for output, names in state.class_names.items():
        if _can_use_label_file(state, output):
            for file_name, translations in description.label_files.get(output, {}).items():
                lines = _translate(names, description.get_class_names(output), translations)
                files[file_name] = _encode_label_file(lines)
        if description.ultralytics_names:
            files |= ultralytics.replace_class_names(read_attachments(state.file.data), names)
    return files


def build_extra_metadata(state: ModelState) -> ExtraMetadata:
    """Return what the file needs in order to store class names, preprocessing and mask colours."""
    # A score calibration was fitted to the old weights, and has an entry for each old class.
    has_new_scores = state.new_head or state.master_weights
    stale_files = state.description.calibration_files if has_new_scores else []
    has_names = state.class_names or state.keypoint_names
    if not (has_names or state.preprocessing or state.class_colours or stale_files):
        return ExtraMetadata({}, {})
    file = state.file
    description = state.description
    is_tflite = file.identifier == schema.TFLITE
    outputs = {index for entry in file.graph.entries for index in entry.outputs}
    # The class names for onert-train's own entry.
    custom_labels = dict(state.stored_metadata.labels)
    new_label_files = {}
    attachments: dict[str, bytes | None] = dict.fromkeys(stale_files)
    for output, names in state.class_names.items():
        custom_labels.pop(output, None)
        can_use_label_file = _can_use_label_file(state, output)
        if can_use_label_file and description.get_class_names(output):
            continue  # `update_label_files` writes these names.
        if not has_class_names(names) or output not in outputs:
            continue
        if is_tflite and can_use_label_file and output in file.subgraphs[0].outputs:
            file_name = _unused_label_file_name([*description.attachments, *attachments])
            new_label_files[output] = LabelFile(file_name, _holds_class_indices(state, output))
            attachments[file_name] = _encode_label_file(names)
        else:
            custom_labels[output] = list(names)

    preprocessing = {**state.stored_metadata.preprocessing, **state.preprocessing}
    palettes = {**state.stored_metadata.colours, **state.class_colours}
    colours = {output: list(palette) for output, palette in palettes.items() if palette}
    keypoints = {**state.stored_metadata.keypoints, **state.keypoint_names}
    stored = DatasetMetadata(preprocessing, custom_labels, colours, keypoints)
    entries = build_dataset_metadata(file, stored)
    if is_tflite and has_names:
        attachments |= _describe_yolo(state)
    if is_tflite:
        changes = MetadataChanges(
            state.preprocessing, new_label_files, drops_calibration=bool(stale_files)
        )
        entries |= build_tflite_metadata(file, _add_detector_facts(changes, state))
    return ExtraMetadata(entries, attachments)


def _describe_yolo(state: ModelState) -> dict[str, bytes]:
    """Return the metadata without which Ultralytics misreads a pose or an end-to-end YOLO."""
    detector = find_detector(state)
    if not (detector and (detector.is_end_to_end or state.keypoint_names)):
        return {}
    files = read_attachments(state.file.data) | update_label_files(state)
    if detector.is_end_to_end:
        return ultralytics.mark_end_to_end(files)
    if not state.description.ultralytics_names:
        names = state.labels(detector.class_output) or default_class_names(detector.num_classes)
        size = yolo.get_image_size(state.report.shapes[state.graph.inputs[0]])
        files = ultralytics.make_pose_metadata(names, size, _YOLO_STRIDE)
    shape = detector.num_keypoints, yolo.VALUES_PER_KEYPOINT
    return ultralytics.replace_keypoints(files, shape, state.keypoints(detector.class_output))


def _add_detector_facts(changes: MetadataChanges, state: ModelState) -> MetadataChanges:
    """Add what apps need to know of a detector: its number of classes, or its outputs' roles."""
    detector = find_detector(state)
    if detector is None:
        return changes
    if detector.post_process:
        graph = state.graph
        outputs = [
            min(downstream_of(graph, [tensor]).intersection(graph.outputs), default=None)
            for tensor in detector.post_process.outputs
        ]
        return changes._replace(detection_outputs=outputs)
    if state.new_head and state.description.anchor_config:
        return changes._replace(num_detector_classes=detector.num_classes)
    return changes


def _translate(
    names: Sequence[str], old_names: Sequence[str], translations: Sequence[str]
) -> list[str]:
    """Return `names`, with the translation in place of each name that is the same as before."""
    lines = list(names)
    for i, (name, old_name, translation) in enumerate(
        zip(names, old_names, translations, strict=False)
    ):
        if name == old_name:
            lines[i] = translation
    return lines


def _can_use_label_file(state: ModelState, output: int) -> bool:
    """Return whether a standard label file can hold the class names of this output.

    Such a file has one line per element of an axis, or per class index. It does not suit a binary
    classifier with one output value and two class names.
    """
    has_class_axis = len(state.class_names[output]) in state.report.shapes[output]
    return has_class_axis or _holds_class_indices(state, output) or find_detector(state) is not None


def _holds_class_indices(state: ModelState, output: int) -> bool:
    return find_output_decision(state.graph, output) in CLASS_INDEX_DECISIONS


def _unused_label_file_name(existing: Sequence[str]) -> str:
    name = "labels.txt"
    number = 0
    while name in existing:
        number += 1
        name = f"labels_{number}.txt"
    return name


def _encode_label_file(names: Sequence[str]) -> bytes:
    """Return one name per line, in UTF-8. Line breaks within a name become spaces."""
    return "".join(" ".join(name.splitlines()) + "\n" for name in names).encode(errors="replace")
