"""The segmentation task."""

from collections.abc import Sequence

from ...analysis.heads import find_output_and_num_classes
from ...analysis.model_info import ModelInfo
from ...data.base import DataKind
from ...data.dataset import Dataset
from ...data.image.column import find_image_layout
from ...data.image.masks import MaskColumn
from ...data.ports import squeeze_shape
from ...errors import DataError, SettingsError
from ...machine import format_size
from ...runtime.memory import estimate_process_bytes
from ...settings import Settings
from ...transforms import changes
from ..base import HeadChange, TaskContext
from ..defaults import TaskDefaults
from ..objective import FedObjective, Feeds
from ..outputs.description import OutputInfo
from ..prediction import AnnotationReader, Postprocessor, PredictionIO
from ..standard import StandardTask
from .added_classes import add_mask_classes
from .mask_classes import find_class_values
from .objective import make_array_objective, make_mask_objective
from .prediction import make_mask_postprocessor

_MIN_MASK_SIDE = 4  # A shorter output axis does not count as a height or a width.


class SegmentTask(StandardTask):
    """Semantic segmentation, from mask images or from arrays with a class for each pixel."""

    name = "segment"
    defaults = TaskDefaults(
        samples_seen=3000, batch_size=8, augment=True, is_dense=True, allows_low_resolution=True
    )
    predicts_classes = True
    is_per_output = False  # It trains one output, and shares the model with no other task.

    def choose_data_kind(
        self, model: ModelInfo, settings: Settings, input_kind: DataKind
    ) -> DataKind:
        """Return "masks" if the files should be read as images with masks, or else None.

        An `input_kind` is "text" or "audio", and such a model has no image to segment.
        """
        if input_kind or settings.task not in (None, self.name):
            return None
        if settings.task or _looks_like_segmenter(model, settings):
            return "masks"
        return None

    def matches(self, context: TaskContext) -> bool:
        """Match under `--task segment`, or if the data can be read and its targets are masks."""
        if super().matches(context):
            return True
        return context.may_open_data and isinstance(context.dataset.first_target, MaskColumn)

    def adapt_head(self, context: TaskContext) -> HeadChange:
        """Apply `--num-classes` or `--add-classes`, with the classes of any mask images."""
        state = context.state
        settings = context.settings
        masks = context.dataset.first_target
        if settings.add_classes and not isinstance(masks, MaskColumn):
            raise SettingsError("--add-classes needs the masks as image files or polygons")
        if not (settings.num_classes or settings.add_classes) or not isinstance(masks, MaskColumn):
            return super().adapt_head(context)
        # `loss_at` names the tensor whose layer is replaced. `%12` is the name of tensor 12.
        loss_at = next(iter(settings.loss_at), None)
        if loss_at is None and len(state.graph.outputs) > 1:
            loss_at = f"%{self.find_loss_tensors(context)[0]}"
        count = settings.num_classes
        if not count:
            _require_memory_for_masks(context)
            return HeadChange(add_mask_classes(context, masks, loss_at))
        if count == "auto":
            _require_memory_for_masks(context)
            values, _ = find_class_values(masks, settings.ignore_label)
            count = len(context.dataset.read_class_names() or values)
            if count < 2:
                raise DataError(f"the masks of {masks.origin} have a single class")
            _, channels = find_output_and_num_classes(state, loss_at)
            if channels == 1 and count == 2:
                context.notifier.info(
                    "The model's one channel can tell the two classes apart, so its head stays."
                )
                return HeadChange(state)
            context.notifier.info(f"The new head has {count} classes.")
        return HeadChange(changes.with_new_head(state, loss_at, int(count), settings.seed))

    def find_loss_tensors(self, context: TaskContext) -> Sequence[int]:
        """Return the output with the most axes, which is the mask."""
        shapes = context.state.report.shapes
        outputs = context.state.find_loss_tensors(context.settings.loss_at)
        return [max(outputs, key=lambda index: len(squeeze_shape(shapes.get(index, ()))))]

    def make_objectives(
        self, context: TaskContext, outputs: Sequence[OutputInfo], inputs: Feeds
    ) -> Sequence[FedObjective]:
        """Return the one objective (loss and metrics), paired with the reader of its targets."""
        (output,) = outputs
        if not isinstance(output.targets, MaskColumn):
            return [make_array_objective(output, context)]
        _require_memory_for_masks(context)
        return [make_mask_objective(context, output, output.targets, inputs)]

    def matches_prediction(self, context: TaskContext) -> bool:
        """Let the output's shape decide between classes and masks, unless another task is named."""
        return context.named_task is None or context.named_task.predicts_classes

    def make_postprocessor(self, context: TaskContext, io: PredictionIO) -> Postprocessor | None:
        return make_mask_postprocessor(context, io)

    def make_annotation_reader(self, dataset: Dataset) -> AnnotationReader | None:
        """Return a reader that gives no annotations, or None if the dataset has no masks.

        Having a reader makes `--plot` draw the predictions on these images. It gives nothing,
        because the true mask would hide the predicted one.
        """
        if not isinstance(dataset.first_target, MaskColumn):
            return None
        return lambda row: []


def _require_memory_for_masks(context: TaskContext) -> None:
    """Refuse a budget that one mask would exceed. Masks are read before the memory is planned."""
    budget = context.settings.memory_budget
    if not budget:
        return
    for dataset in filter(None, [context.dataset, context.dataset.validation]):
        masks = dataset.first_target
        if not isinstance(masks, MaskColumn):
            continue
        resident_bytes = sum(column.resident_bytes for _, column in dataset.inputs)
        needed = estimate_process_bytes(1, (), len(masks)) + resident_bytes + masks.decoding_bytes
        if needed > budget:
            raise SettingsError(
                f"--memory-budget {format_size(budget)} is too small: reading the largest mask of "
                f"{masks.origin} alone needs {format_size(needed)}. Scale the masks down, or save "
                "them as grey images"
            )


def _looks_like_segmenter(model: ModelInfo, settings: Settings) -> bool:
    """Return whether the model takes an image, and has an output with a height and a width."""
    shapes = model.state.report.shapes
    for index in model.state.find_loss_tensors(settings.loss_at):
        long_axes = [size for size in shapes.get(index, ()) if size >= _MIN_MASK_SIDE]
        if len(long_axes) >= 2:
            return find_image_layout(model.input_sample_shape) is not None
    return False


TASK = SegmentTask()
