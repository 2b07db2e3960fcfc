"""The detection objective: one loss over a detector's boxes and scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...analysis.detectors import Detector, find_head_and_decode_operators
from ...circle.metadata_reader import default_class_names, has_class_names
from ...data.columns import Column
from ...data.feed import Feed
from ...data.image.boxes import CLASS, CORNERS, BoxColumn, BoxFeed
from ...data.image.column import find_image_layout
from ...data.image.feed import get_framing
from ...data.labels import encode_labels, find_class_names
from ...data.sampler import Sampler
from ...errors import DataError
from ...kernels.arrays import Array, Shape
from ...state import ModelState
from ..base import TaskContext
from ..losses.base import Loss
from ..metrics.base import ErrorAnalyzer
from ..objective import FedObjective, Feeds, Objective, target_field
from ..outputs.activations import OutputActivation
from ..outputs.class_names import (
    assign_class_names,
    format_list,
    make_label_count_error,
    match_class_names,
)
from ..outputs.description import OutputInfo
from ..probe import Probe
from .decoding import BoxDecoder
from .distillation import DetectionDistillationLoss, find_class_channels
from .geometry import pairwise_intersection
from .loss import DetectionLoss
from .metrics import DEFAULT_MIN_SCORE, AveragePrecision, DetectionErrorAnalyzer
from .objectness import ObjectnessDecoder

_MIN_GENERAL_CLASSES = 20
# Distillation holds unlabelled old classes only in images that show them, so the larger factor on
# the learning rate needs a share of such images for each class.
_CAUTIOUS_LR_FACTOR = 0.1
_REHEARSED_LR_FACTOR = 0.3
_MIN_SEEN_SHARE = 0.1
_PROBE_SAMPLES = 64
_MIN_MARGIN = 0.3  # By which a class must lead the next, to count as found without a label.


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectionObjective(Objective):
    """The detection loss and average precision, with annotated boxes as targets."""

    decoder: BoxDecoder
    average_precision: AveragePrecision
    class_output: int
    absent_classes: Sequence[int]  # Those without a box in the first dataset.
    keeps_absent: bool  # Whether they are the old classes of `--add-classes`.
    has_objects: bool  # Whether the first dataset has any box.
    min_score: float  # For the list of mistakes.

    @property
    def may_forget(self) -> bool:
        return self.keeps_absent or not self.has_objects

    @property
    def trains_only_heads(self) -> bool:
        """Whether the data has no objects, or the model has features for nearly any object."""
        is_general = len(self.absent_classes) >= _MIN_GENERAL_CLASSES
        return (self.keeps_absent and is_general) or not self.has_objects

    def choose_lr_factor(self, probe: Probe) -> float:
        """Be cautious with unlabelled old classes, and warn if nothing holds them in place."""
        if not self.may_forget:
            return 1.0
        if self.trains_only_heads:
            return _CAUTIOUS_LR_FACTOR
        found = [self._detect_absent_classes(*s) for s in probe.iterate_outputs(_PROBE_SAMPLES)]
        unseen = [name for name in found[0] if np.mean([f[name] for f in found]) < _MIN_SEEN_SHARE]
        if not unseen:
            return _REHEARSED_LR_FACTOR
        probe.notifier.warn(
            f"the training images hardly show the old classes {format_list(unseen)}, so the model "
            "may forget them. Add a few dozen images that do; those need only an empty label file."
        )
        return _CAUTIOUS_LR_FACTOR

    def _detect_absent_classes(self, outputs: Sequence[Array], target: Array) -> dict[str, bool]:
        """Return by name whether one sample's outputs show each class that has no labels."""
        scores = self.decoder.read_scores(outputs, are_logits=True)
        runner_up, best = np.sort(scores, axis=1)[:, -2:].T
        anchors = np.flatnonzero(best - runner_up >= _MIN_MARGIN)
        boxes, _ = self.decoder.decode_boxes(outputs[0], anchors)
        # A labelled object is of a new class, whatever the model takes it for.
        overlaps = pairwise_intersection(boxes, target[target[:, CLASS] >= 0][:, CORNERS])
        found = scores[anchors[~overlaps.any(axis=1)]].argmax(axis=1)
        return {self.class_names[index]: index in found for index in self.absent_classes}

    def make_distillation_loss(self) -> Loss | None:
        if not self.keeps_absent:
            return None
        assert isinstance(self.loss, DetectionLoss)
        return DetectionDistillationLoss(self.loss, self.decoder, self.absent_classes)

    @property
    def takes_min_score(self) -> bool:
        return True

    @property
    def label_output(self) -> int:
        return self.class_output

    def find_absent_classes(self, sampler: Sampler) -> list[int]:
        return list(self.absent_classes)

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        """Return the reader of the true boxes, with their class names turned into indices."""
        if not isinstance(column, BoxColumn):
            raise DataError(f"{column.origin} has no boxes")
        classes = encode_labels(column.labels, self.class_names).read_all()
        return BoxFeed(column, classes, get_framing(inputs.values()))

    def annotate(self, state: ModelState) -> ModelState:
        """Return the model with the class names to save in its file."""
        return state.with_metadata({self.class_output: self.class_names}, {}, {})

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        return [DetectionErrorAnalyzer(self.average_precision, self.class_names, self.min_score)]


def make_detection_objective(
    context: TaskContext,
    detector: Detector,
    outputs: Sequence[OutputInfo],
    boxes: BoxColumn,
    inputs: Feeds,
) -> FedObjective:
    """Return the objective for `outputs`, which are the detector's boxes and its scores."""
    box_output, score_output, *_ = outputs
    image_shape = next(iter(inputs.values())).shape
    context.notifier.info(
        f"The model is {detector.kind}, and the labels have the {boxes.format_name} format."
    )
    decoder = make_decoder(context.state, detector, image_shape, score_output.head.activation)
    head_operators, frozen_operators = find_head_and_decode_operators(context.state.graph, detector)
    field = target_field(box_output.port)
    names = match_detector_classes(context, detector, boxes)
    average_precision = AveragePrecision(decoder, len(names))
    absent_classes = find_absent_classes(context, detector, boxes, names)
    keeps_absent = bool(absent_classes and context.state.new_head)
    objective = DetectionObjective(
        name="detections",
        ports=[output.port for output in outputs],
        fields=[field],
        loss=DetectionLoss(decoder, absent_classes, keeps_absent),
        keeps_absent=keeps_absent,
        has_objects=len(boxes.boxes) > 0,
        evaluation_metrics=[average_precision],
        class_names=tuple(names),
        absent_classes=absent_classes,
        head_operators=head_operators,
        frozen_operators=frozen_operators,
        frozen_channels=find_class_channels(context.state, detector, absent_classes)
        if keeps_absent
        else {},
        decoder=decoder,
        average_precision=average_precision,
        class_output=detector.class_output,
        min_score=DEFAULT_MIN_SCORE if context.min_score is None else context.min_score,
    )
    return objective, {field: objective.make_feed(boxes, inputs)}


def make_decoder(
    state: ModelState, detector: Detector, image_shape: Shape, activation: OutputActivation | None
) -> BoxDecoder:
    """Return a detector's decoder. Without an `activation`, the model's scores are logits."""
    layout = find_image_layout(image_shape)
    input_size = layout[0][:2] if layout else (1, 1)
    quantization = state.graph.tensors[detector.scores].quantization
    score_scale = float(quantization.scale[0]) if quantization and activation else 0
    decoder_type = ObjectnessDecoder if detector.objectness else BoxDecoder
    return decoder_type(detector, activation or "logistic", input_size, score_scale)


def find_absent_classes(
    context: TaskContext, detector: Detector, boxes: BoxColumn, names: Sequence[str]
) -> list[int]:
    """Return the classes that the detector has learned, and of which the data has no box."""
    state = context.state
    if state.new_head and "num_classes" in state.edits and not state.has_added_classes:
        return []
    present = encode_labels(boxes.labels, names).read_all()
    return list(np.setdiff1d(np.arange(detector.num_classes), present).tolist())


def match_detector_classes(context: TaskContext, detector: Detector, boxes: BoxColumn) -> list[str]:
    """Return the names of the detector's classes, which must include all of the dataset's."""
    count = detector.num_classes
    user_names = context.class_names
    if user_names and len(user_names) != count:
        raise make_label_count_error(user_names, [count])
    model_names = context.state.labels(detector.class_output)
    if not has_class_names(model_names) and len(boxes.classes) == count:
        model_names = list(boxes.classes)
    known_names = user_names or model_names[:count]
    dataset_names = find_class_names(boxes.labels)
    matched = match_class_names(dataset_names, known_names or default_class_names(count))
    unknown = [name for name in dataset_names if name not in matched]
    if unknown and matched and context.purpose == "compare" and has_class_names(known_names):
        context.notifier.info(f"{context.state.name} lacks the classes {format_list(unknown)}.")
        return [*known_names, *unknown]
    if not dataset_names:
        return list(known_names or default_class_names(count))
    if unknown and len(dataset_names) != count and not user_names:
        raise DataError(
            f"{boxes.origin} has classes that the model lacks ({format_list(unknown)}); give "
            f"--num-classes auto for new heads or --add-classes to keep the old ones, or "
            f"name the model's {count} with --labels FILE"
        )
    return assign_class_names(boxes.labels, known_names, count, bool(user_names), context.notifier)
