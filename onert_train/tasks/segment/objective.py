"""The segmentation objective, for targets that are mask images or arrays.

An objective is a loss with its targets and metrics. A feed converts a column (one input or target
of all samples) to batches. A mask value is a pixel's colour or grey level as one integer, and
`VOID` is the class of pixels that the loss ignores.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...data.columns import Column
from ...data.feed import Feed
from ...data.image.feed import get_framing
from ...data.image.mask_values import VOID, encode_grey
from ...data.image.masks import MaskColumn, MaskFeed
from ...data.sampler import Sampler
from ...errors import DataError, SettingsError
from ...graph.ir import format_shape
from ...kernels.arrays import Shape
from ...state import ModelState
from ..base import TaskContext
from ..classify.objective import DEFAULT_LOSS_BY_ACTIVATION, ClassificationObjective, make_accuracy
from ..classify.targets import get_default_activation
from ..classify.task import ClassifyTask
from ..losses.builtin import BuiltInLoss, choose_activation
from ..losses.labels import LabelEncoding
from ..metrics.base import ErrorAnalyzer, Metric
from ..objective import FedObjective, Feeds, target_field
from ..outputs.description import OutputInfo
from .added_classes import AddedClassLoss
from .layout import MaskLayout, find_mask_layout
from .mask_classes import (
    NO_COLOUR,
    list_present_values,
    match_by_colour,
    match_by_legend,
    resolve_mask_classes,
)
from .metrics import MeanIoU, WorstClassAnalyzer


@dataclass(frozen=True, eq=False, kw_only=True)
class SegmentationObjective(ClassificationObjective):
    """Classification of each pixel, measured by the IoU."""

    mean_iou: MeanIoU

    # The other fields are empty if the targets are arrays, and not mask images.
    mask_size: Shape = ()  # The height and width that masks are resized to.
    colours: Sequence[int] = ()  # Each class's colour in the masks, or `NO_COLOUR`.
    # The class of each mask value in the first dataset.
    class_by_value: Mapping[int, int] = field(default_factory=dict)
    ignored_values: Sequence[int] = ()  # The mask value of `--ignore-label`.

    @property
    def trains_only_heads(self) -> bool:
        """Whether the masks lack old classes, whose features training would then erase."""
        return isinstance(self.loss, AddedClassLoss)

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        if isinstance(column, MaskColumn) != bool(self.mask_size):
            expected = "masks" if self.mask_size else "arrays"
            raise DataError(f"{column.origin} must have {expected} too")
        if not isinstance(column, MaskColumn):
            return super().make_feed(column, inputs)
        # Another dataset may have the same names or colours in another order.
        matched = (
            match_by_legend(column, self.class_names, self.ignored_values)
            or match_by_colour(column, self.colours, self.ignored_values)
            or self.class_by_value
        )
        class_by_value = {**matched, **dict.fromkeys(self.ignored_values, VOID)}
        has_indices = bool(column.statistics.class_indices)
        lookup = column.make_class_lookup(class_by_value, exact=has_indices)
        dtype = np.int64 if self.encoding.classes.size > 1 else np.float32
        return MaskFeed(column, lookup, self.mask_size, dtype, get_framing(inputs.values()))

    def find_absent_classes(self, sampler: Sampler) -> list[int]:
        feed = sampler.feeds[self.fields[0]]
        if not isinstance(feed, MaskFeed):
            return []
        return sorted(set(range(self.class_count)).difference(feed.classes.tolist()))

    def annotate(self, state: ModelState) -> ModelState:
        """Return the model with the class names and mask colours to save in its file."""
        state = super().annotate(state)
        if not self.colours:
            return state
        return state.with_metadata({}, {}, {self.ports[0].index: self.colours})

    def make_report_metrics(self, top_k: int) -> Sequence[Metric]:
        """Return no metrics: a classifier's top-k accuracy and confusion matrix are left out."""
        return ()

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        return [WorstClassAnalyzer(self.mean_iou, self.class_names)]


def make_mask_objective(
    context: TaskContext, output: OutputInfo, masks: MaskColumn, inputs: Feeds
) -> FedObjective:
    """Return the objective for an output whose targets are mask images."""
    port = output.port
    input_shape = next(iter(inputs.values())).shape
    layout = find_mask_layout(port.sample_shape, output.head.class_axis, input_shape)
    if layout is None:
        raise DataError(
            f"{masks.origin} has masks, but the output '{port.name}' is {format_shape(port.shape)}"
        )
    ignore_label = context.settings.ignore_label
    ignored_values = [] if ignore_label is None else [encode_grey(ignore_label)]
    class_count = max(layout.classes.size, 2)
    classes = resolve_mask_classes(masks, output, class_count, ignored_values, context)
    has_colours = any(colour != NO_COLOUR for colour in classes.colours)

    loss = _choose_mask_loss(output, layout)
    if context.state.new_head and context.state.has_added_classes:
        present = [
            classes.class_by_value.get(v) for v in list_present_values(masks, ignored_values)
        ]
        if absent := [index for index in range(1, class_count) if index not in present]:
            loss = AddedClassLoss(loss.name, loss.encoding, loss.activation, absent_classes=absent)
    accuracy = make_accuracy(loss)
    mean_iou = MeanIoU(accuracy)
    objective = SegmentationObjective(
        name=port.name,
        ports=[port],
        fields=[target_field(port)],
        loss=loss,
        metrics=[accuracy, mean_iou],
        class_names=tuple(classes.names),
        encoding=loss.encoding,
        accuracy=accuracy,
        mean_iou=mean_iou,
        mask_size=layout.size,
        colours=classes.colours if has_colours else (),
        class_by_value=classes.class_by_value,
        ignored_values=ignored_values,
    )
    return objective, {target_field(port): objective.make_feed(masks, inputs)}


def _choose_mask_loss(output: OutputInfo, layout: MaskLayout) -> BuiltInLoss:
    """Return the loss that the user named, or else the cross-entropy. It ignores void pixels."""
    classes = layout.classes
    preferred = output.head.activation or get_default_activation(classes)
    name = output.loss if isinstance(output.loss, str) else DEFAULT_LOSS_BY_ACTIVATION[preferred]
    activation = choose_activation(name, preferred)
    if activation == "softmax" and classes.size == 1:
        raise SettingsError(f"'{output.port.name}' has one channel, so the loss {name} is always 0")
    encoding = LabelEncoding(classes, is_exclusive=classes.size > 1, ignore_label=VOID)
    return BuiltInLoss(name, encoding, activation)


def make_array_objective(output: OutputInfo, context: TaskContext) -> FedObjective:
    """Return the objective for targets that are arrays: a classifier's, with the IoU added."""
    ((classification, feeds),) = ClassifyTask().make_objectives(context, [output], {})
    assert isinstance(classification, ClassificationObjective)
    accuracy = classification.accuracy
    encoding = classification.encoding
    if not accuracy or not (encoding.is_exclusive or encoding.classes.size == 1):
        raise DataError("--task segment needs one class for each pixel")
    mean_iou = MeanIoU(accuracy)
    objective = SegmentationObjective(
        name=output.port.name,
        ports=[output.port],
        fields=classification.fields,
        loss=classification.loss,
        metrics=[accuracy, mean_iou],
        class_names=classification.class_names,
        encoding=encoding,
        accuracy=accuracy,
        mean_iou=mean_iou,
    )
    return objective, feeds
