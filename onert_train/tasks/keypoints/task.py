"""The keypoint task."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...analysis.model_info import ModelInfo
from ...circle.metadata_reader import has_class_names
from ...data.base import DataKind
from ...data.dataset import Dataset
from ...data.image.boxes import BoxColumn
from ...data.image.column import ImageColumn, has_images
from ...errors import DataError, SettingsError
from ...settings import Settings
from ...state import ModelState
from ...transforms.changes import list_stored_inputs
from ..base import HeadChange, TaskContext
from ..defaults import TaskDefaults
from ..detect.heads import adapt_class_heads
from ..objective import FedObjective, Feeds
from ..outputs.description import OutputInfo
from ..prediction import AnnotationReader, Postprocessor, PredictionIO
from ..standard import StandardTask
from .base import KeypointModel
from .coordinates import CoordinateModel
from .heatmaps import match_movenet, match_posenet
from .names import COCO_KEYPOINTS, are_same_keypoints, require_keypoints
from .objective import make_keypoint_objective, with_keypoint_names
from .prediction import make_keypoint_postprocessor, read_true_objects
from .yolo import YoloPoseModel


class KeypointTask(StandardTask):
    """Trains a model on images with annotated keypoints."""

    name = "keypoints"
    defaults = TaskDefaults(samples_seen=6000, batch_size=8, augment=True, is_dense=True)
    is_per_output = False
    unsupported_options = ("loss", "loss_at", "ignore_label", "add_classes", "state")
    unsupported_reason = "does not go with keypoints as targets"

    def choose_data_kind(
        self, model: ModelInfo, settings: Settings, input_kind: DataKind
    ) -> DataKind:
        if input_kind or not self._is_for_keypoints(model, settings):
            return None
        return "boxes" if model.detector else "crops"

    def _is_for_keypoints(self, model: ModelInfo, settings: Settings) -> bool:
        """Return whether the user, the model's file or its structure says so."""
        if settings.num_keypoints and settings.task not in (None, self.name):
            raise SettingsError(f"--num-keypoints does not go with --task {settings.task}")
        if settings.task or settings.num_keypoints:
            return settings.task in (None, self.name)
        state = model.state
        if settings.loss_at:
            return False
        if any(map(state.keypoints, state.graph.outputs)):
            return True
        found = _recognize(model)
        # Other models too have outputs of n and 2n channels, so only COCO's count shows a PoseNet.
        is_certain = len(state.graph.outputs) == 1
        return found is not None and (is_certain or found.num_keypoints == len(COCO_KEYPOINTS))

    def matches(self, context: TaskContext) -> bool:
        if context.settings.task or context.settings.num_keypoints:
            return self._is_for_keypoints(context.model, context.settings)
        if not (context.may_open_data and self._is_for_keypoints(context.model, context.settings)):
            return False
        return has_images(context.dataset.inputs)

    def adapt_head(self, context: TaskContext) -> HeadChange:
        """Apply `--num-classes` to a detector, and then `--num-keypoints`."""
        self.check(context)
        boxes = _require_keypoints(context)
        if context.model.detector:
            context = context.with_state(adapt_class_heads(context, boxes))
        elif context.settings.num_classes not in (None, "auto", 1):
            raise SettingsError("--num-classes: this model takes one object, and has no classes")
        if not context.settings.num_keypoints:
            return HeadChange(context.state)
        return HeadChange(_replace_keypoints(context, boxes))

    def find_loss_tensors(self, context: TaskContext) -> Sequence[int]:
        return _find_model(context.model, _require_keypoints(context)).tensors

    def make_objectives(
        self, context: TaskContext, outputs: Sequence[OutputInfo], inputs: Feeds
    ) -> Sequence[FedObjective]:
        boxes = _require_keypoints(context)
        model = _find_model(context.model, boxes)
        return [make_keypoint_objective(context, model, outputs, boxes, inputs)]

    def matches_prediction(self, context: TaskContext) -> bool:
        return self._is_for_keypoints(context.model, context.settings)

    def find_prediction_tensors(self, context: TaskContext) -> Sequence[int]:
        return _find_model(context.model).tensors

    def make_postprocessor(self, context: TaskContext, io: PredictionIO) -> Postprocessor | None:
        # Arrays get only the raw outputs, as from a classifier.
        if not (isinstance(io.feed.column, ImageColumn) or context.settings.task):
            return None
        return make_keypoint_postprocessor(context, _find_model(context.model), io)

    def make_annotation_reader(self, dataset: Dataset) -> AnnotationReader | None:
        boxes = dataset.first_target
        if not (isinstance(boxes, BoxColumn) and boxes.keypoint_names):
            return None
        images = dataset.inputs[0].column
        assert isinstance(images, ImageColumn)
        return partial(read_true_objects, boxes, images)


def _recognize(model: ModelInfo) -> KeypointModel | None:
    """Return the model's keypoints, if its structure shows them."""
    state = model.state
    if model.detector:
        return YoloPoseModel(state, model.detector) if model.detector.num_keypoints else None
    if len(state.graph.inputs) != 1 or state.report.unsupported:
        return None
    return match_movenet(state) or match_posenet(state)


def _find_model(model: ModelInfo, boxes: BoxColumn | None = None) -> KeypointModel:
    model.state.require_runnable(model.state.graph.outputs)
    return _recognize(model) or CoordinateModel(model, len(boxes.keypoint_names) if boxes else 0)


def _require_keypoints(context: TaskContext) -> BoxColumn:
    return require_keypoints(context.dataset.first_target)


def _replace_keypoints(context: TaskContext, boxes: BoxColumn) -> ModelState:
    """Return the model with heads for the data's keypoints."""
    names = list(boxes.keypoint_names)
    if context.settings.num_keypoints not in ("auto", len(names)):
        raise DataError(
            f"--num-keypoints is {context.settings.num_keypoints}, but {boxes.origin} has "
            f"{len(names)} keypoints"
        )
    model = _find_model(context.model, boxes)
    state = context.state
    if model.num_keypoints == len(names):
        context.notifier.info(f"The model has {len(names)} keypoints already, so its heads stay.")
        if not has_class_names(names) or are_same_keypoints(names, state.keypoints(model.output)):
            return state
        return with_keypoint_names(state, model.output, ())  # The data's names take their place.
    context.notifier.info(f"The new heads have {len(names)} keypoints.")
    resized, heads = model.resize(len(names))
    operations = [resized.graph.producers[index] for index in heads]
    resized = replace(
        resized,
        new_head=state.new_head | list_stored_inputs(resized.graph, operations),
        edits={**resized.edits, "num_keypoints": len(names)},
    )
    return with_keypoint_names(resized, model.output, names)


TASK = KeypointTask()
