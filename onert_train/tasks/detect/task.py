"""The object detection task."""

import math
from collections.abc import Sequence
from functools import partial

from ...analysis.detectors import Detector
from ...analysis.model_info import ModelInfo
from ...analysis.yolo import find_yolo_task
from ...circle import ultralytics
from ...data.base import DataKind
from ...data.dataset import Dataset
from ...data.image.boxes import BoxColumn
from ...data.image.column import has_images
from ...errors import DataError, ModelError
from ...settings import Settings
from ...state import ModelState
from ...transforms import changes
from ..base import HeadChange, TaskContext
from ..defaults import TaskDefaults
from ..objective import FedObjective, Feeds
from ..outputs.description import OutputInfo
from ..prediction import AnnotationReader, Postprocessor, PredictionIO
from ..standard import StandardTask
from .heads import adapt_class_heads
from .objective import make_detection_objective
from .prediction import make_box_postprocessor, read_true_boxes

_MAX_DETECTIONS = 100  # A model's limit on detections is never raised beyond this.
_DETECTION_HEADROOM = 1.5  # A raised limit is this times the most objects in a training image.
_OTHER_YOLO_FORMS = {
    ultralytics.BOXES_TASK: "a YOLO of an unknown form",
    ultralytics.ORIENTED_BOXES_TASK: "a YOLO for oriented boxes",
    ultralytics.POSES_TASK: "an end-to-end YOLO for poses",
    ultralytics.MASKS_TASK: "a YOLO for instance masks",
}


class DetectTask(StandardTask):
    """Trains a detector on images with annotated boxes."""

    name = "detect"
    defaults = TaskDefaults(samples_seen=6000, batch_size=8, augment=True, is_dense=True)
    is_per_output = False  # One loss covers two tensors: the boxes and the scores.
    unsupported_options = ("loss", "loss_at", "ignore_label", "state")
    unsupported_reason = "does not go with boxes as targets"

    def choose_data_kind(
        self, model: ModelInfo, settings: Settings, input_kind: DataKind
    ) -> DataKind:
        return "boxes" if settings.task == self.name or model.detector else None

    def matches(self, context: TaskContext) -> bool:
        """Match if the targets are boxes, or if the model is a detector and is given images.

        `check` then explains what is missing unless there are both boxes and a detector.
        """
        if super().matches(context):  # `--task detect`.
            return True
        # Do not read the data in a smoke run, or if the model has an unsupported operator.
        if not context.may_open_data:
            return False
        if isinstance(context.dataset.first_target, BoxColumn):
            return True
        is_detector = _find_detector(context) is not None or _is_other_yolo(context)
        return has_images(context.dataset.inputs) and is_detector

    def check(self, context: TaskContext) -> None:
        _require_boxes_and_detector(context)
        super().check(context)

    def adapt_head(self, context: TaskContext) -> HeadChange:
        """Change the class heads, and with those raise the limit on detections if needed."""
        self.check(context)
        boxes, _ = _require_boxes_and_detector(context)
        context = context.with_state(adapt_class_heads(context, boxes))
        return HeadChange(_increase_detection_limit(context))

    def find_loss_tensors(self, context: TaskContext) -> Sequence[int]:
        _, detector = _require_boxes_and_detector(context)
        return detector.tensors

    def make_objectives(
        self, context: TaskContext, outputs: Sequence[OutputInfo], inputs: Feeds
    ) -> Sequence[FedObjective]:
        """Return the one objective (loss and metrics), paired with the reader of its boxes."""
        boxes, detector = _require_boxes_and_detector(context)
        return [make_detection_objective(context, detector, outputs, boxes, inputs)]

    def matches_prediction(self, context: TaskContext) -> bool:
        return _find_detector(context) is not None

    def find_prediction_tensors(self, context: TaskContext) -> Sequence[int]:
        detector = _find_detector(context)
        return detector.tensors if detector else []

    def make_postprocessor(self, context: TaskContext, io: PredictionIO) -> Postprocessor | None:
        detector = _find_detector(context)
        return make_box_postprocessor(context, detector, io) if detector else None

    def make_annotation_reader(self, dataset: Dataset) -> AnnotationReader | None:
        """Return a function from an image's index to its true boxes, for `--plot`."""
        boxes = dataset.first_target
        if not isinstance(boxes, BoxColumn):
            return None
        return partial(read_true_boxes, boxes, dataset.inputs[0].column.paths)


def _find_detector(context: TaskContext) -> Detector | None:
    """Return the model's detector, unless `--loss-at` attaches the loss to a named tensor."""
    return None if context.settings.loss_at else context.model.detector


def _is_other_yolo(context: TaskContext) -> bool:
    """Return whether the model is a YOLO whose outputs are not decoded, such as one for masks."""
    task = find_yolo_task(context.state)
    is_yolo = task not in (None, ultralytics.CLASSES_TASK)
    return is_yolo and context.model.detector is None and not context.settings.loss_at


def _require_boxes_and_detector(context: TaskContext) -> tuple[BoxColumn, Detector]:
    """Return the dataset's boxes and the model's detector. Raise an error if one is missing."""
    boxes = context.dataset.first_target
    detector = context.model.detector
    if _is_other_yolo(context):
        task = find_yolo_task(context.state)
        form = _OTHER_YOLO_FORMS.get(str(task), f"a YOLO for '{task}'")
        raise ModelError(
            f"{context.state.name} is {form}, whose outputs cannot be trained or measured. Use a "
            "YOLO for boxes, or a YOLOv8 or YOLO11 for poses, that was exported with nms=False"
        )
    if not isinstance(boxes, BoxColumn):
        raise DataError(
            "a detector needs --data with boxes: a folder of images with labels from Pascal VOC, "
            "COCO, YOLO, CVAT, LabelMe or Edge Impulse"
        )
    if not detector and boxes.keypoint_names:
        raise DataError(
            f"{boxes.origin} has keypoints. If {context.state.name} outputs coordinates, give "
            "--task keypoints or --num-keypoints auto"
        )
    if not detector:
        raise DataError(
            f"{boxes.origin} has boxes, but {context.state.name} is no detector of a known form: "
            "an SSD with its post-processing operator, one with MediaPipe's anchors in its "
            "metadata, or a YOLO with one output of decoded boxes and classes. A segmenter needs "
            "masks or polygons"
        )
    return boxes, detector


def _increase_detection_limit(context: TaskContext) -> ModelState:
    """Return the model with a post-processing operator that can report all of an image's objects.

    That changes the shapes of the outputs, so it is done only along with a new head.
    """
    state = context.state
    boxes, detector = _require_boxes_and_detector(context)
    limit = detector.nms.max_detections
    if not detector.post_process or boxes.max_boxes_per_image <= limit or limit >= _MAX_DETECTIONS:
        return state
    problem = f"has {boxes.max_boxes_per_image} objects, but the model gives at most {limit}"
    if not state.has_untrained_head:
        context.notifier.warn(f"an image {problem}; --num-classes auto raises that limit.")
        return state
    rounded_up = 10 * math.ceil(_DETECTION_HEADROOM * boxes.max_boxes_per_image / 10)
    new_limit = min(_MAX_DETECTIONS, rounded_up)
    context.notifier.info(
        f"An image {problem}. The written one gives {new_limit}, so its outputs are that long."
    )
    return changes.with_max_detections(state, detector.post_process, new_limit)


TASK = DetectTask()
