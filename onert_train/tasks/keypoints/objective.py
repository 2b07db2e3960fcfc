"""The objective of keypoint estimation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...circle.metadata_reader import default_class_names, has_class_names
from ...data.columns import Column
from ...data.feed import Feed
from ...data.image.boxes import BoxColumn
from ...data.image.feed import get_framing
from ...data.labels import encode_labels
from ...data.sampler import Sampler
from ...state import ModelState
from ..base import TaskContext
from ..detect.objective import find_absent_classes, match_detector_classes
from ..metrics.base import ErrorAnalyzer
from ..objective import FedObjective, Feeds, Objective, target_field
from ..outputs.class_names import format_list
from ..outputs.description import OutputInfo
from .base import KeypointModel
from .feed import KeypointFeed
from .metrics import CorrectKeypoints, KeypointAveragePrecision, KeypointErrorAnalyzer
from .names import (
    COCO_KEYPOINTS,
    are_same_keypoints,
    find_flip_indices,
    match_keypoints,
    require_keypoints,
)
from .yolo import YoloPoseModel


@dataclass(frozen=True, eq=False, kw_only=True)
class KeypointObjective(Objective):
    """A keypoint model's loss, PCK and OKS mAP. Only a detector has `class_names`."""

    pck: CorrectKeypoints
    output: int
    keypoint_names: Sequence[str]
    flip_indices: Sequence[int]
    absent_classes: Sequence[int]

    @property
    def label_output(self) -> int:
        return self.output

    @property
    def no_flip_reason(self) -> str | None:
        if self.flip_indices:
            return None
        return "neither `flip_idx` nor the keypoints' names say which are left and right"

    def find_absent_classes(self, sampler: Sampler) -> list[int]:
        return list(self.absent_classes)

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        column = require_keypoints(column)
        classes = np.zeros(len(column.boxes))
        if self.class_names:
            classes = encode_labels(column.labels, self.class_names).read_all()
        order = match_keypoints(column, self.keypoint_names)
        return KeypointFeed(column, classes, get_framing(inputs.values()), order, self.flip_indices)

    def annotate(self, state: ModelState) -> ModelState:
        if self.class_names:
            state = state.with_metadata({self.output: self.class_names}, {}, {})
        return with_keypoint_names(state, self.output, self.keypoint_names)

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        return [KeypointErrorAnalyzer(self.pck, self.keypoint_names)]


def with_keypoint_names(state: ModelState, output: int, names: Sequence[str]) -> ModelState:
    return replace(state, keypoint_names={**state.keypoint_names, output: list(names)})


def choose_keypoint_names(model: KeypointModel, data_names: Sequence[str] = ()) -> Sequence[str]:
    """Return the names in the model's file, or else the data's, COCO's or the indices."""
    stored = model.state.keypoints(model.output)
    if has_class_names(stored):
        return stored
    if are_same_keypoints(data_names, COCO_KEYPOINTS) and model.num_keypoints == len(data_names):
        return COCO_KEYPOINTS  # Published models have this order, whatever the data's is.
    if len(data_names) == model.num_keypoints:
        return data_names
    return default_class_names(model.num_keypoints)


def make_keypoint_objective(
    context: TaskContext,
    model: KeypointModel,
    outputs: Sequence[OutputInfo],
    boxes: BoxColumn,
    inputs: Feeds,
) -> FedObjective:
    """Return the objective for `outputs`, which are the model's `tensors`."""
    context.notifier.info(
        f"The model is {model.kind}, and the labels have the {boxes.format_name} format."
    )
    names = choose_keypoint_names(model, boxes.keypoint_names)
    order = match_keypoints(boxes, names)
    if has_class_names(names):
        listing = format_list(f"{index} {name}" for index, name in enumerate(names))
        is_known = names is COCO_KEYPOINTS or has_class_names(model.state.keypoints(model.output))
        if is_known:
            context.notifier.info(f"Keypoints: {listing}.")
        else:
            context.notifier.warn(
                f"the model does not name its keypoints, so they are taken to be {listing}. If its "
                "order differs, name LabelMe's points by their indices."
            )
    flip_indices = find_flip_indices(names)
    if boxes.flip_indices:
        flip_indices = [order.index(boxes.flip_indices[index]) for index in order]
    class_names: Sequence[str] = ()
    absent_classes: list[int] = []
    if isinstance(model, YoloPoseModel):
        class_names = tuple(match_detector_classes(context, model.detector, boxes))
        absent_classes = find_absent_classes(context, model.detector, boxes, class_names)
    pck = CorrectKeypoints(model)
    field = target_field(outputs[0].port)
    objective = KeypointObjective(
        name="keypoints",
        ports=[output.port for output in outputs],
        fields=[field],
        loss=model.make_loss(absent_classes),
        evaluation_metrics=[pck, KeypointAveragePrecision(model, len(class_names) or 1)],
        class_names=class_names,
        head_operators=[head.index for head in model.heads],
        frozen_operators=[operation.index for operation in model.decoding],
        pck=pck,
        output=model.output,
        keypoint_names=names,
        flip_indices=flip_indices,
        absent_classes=absent_classes,
    )
    return objective, {field: objective.make_feed(boxes, inputs)}
