"""Reads an output's targets, and gathers the facts that tell whether they are classes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.heads import ends_in_features
from ...circle.metadata_reader import has_class_names
from ...data import synthetic
from ...data.arrays.feed import ArrayFeed
from ...data.audio.background import is_background_class
from ...data.audio.waveforms import AudioColumn
from ...data.columns import Column
from ...data.labels import (
    ClassIndex,
    encode_labels,
    find_class_names,
    name_numeric_labels,
    order_by_class,
)
from ...data.targets import (
    ClassAxis,
    LabelFeed,
    TargetStatistics,
    compute_target_statistics,
    find_class_axis,
    get_default_class_axis,
    make_target_feed,
)
from ...errors import DataError
from ..base import TaskContext
from ..losses.builtin import choose_activation
from ..outputs.activations import OutputActivation
from ..outputs.class_names import assign_class_names, format_list, make_label_count_error
from ..outputs.description import OutputInfo

# Class indices stand for one-hot vectors.
_ONE_HOT_STATISTICS = TargetStatistics(in_unit_range=True, is_binary=True, sums_to_one=True)


# An output of this many plain numbers or more, of which the labels use no more than this share, is
# as likely an embedding or a reconstruction as it is class scores.
_MIN_EMBEDDING_SIZE = 32
_MAX_USED_SHARE = 0.25


class TargetInfo(NamedTuple):
    """An output's targets, read as possible class labels."""

    origin: str  # Where they come from, for messages.
    feed: ArrayFeed
    classes: ClassAxis
    statistics: TargetStatistics
    class_names: Sequence[str]  # The names of all classes if the targets are names, or else empty.


def describe_targets(output: OutputInfo, context: TaskContext) -> TargetInfo:
    """Read an output's targets. A smoke run gets random ones."""
    port = output.port
    ignore_label = context.settings.ignore_label
    class_axis = _get_head_class_axis(output)
    column = output.targets
    if column is None:
        class_axis = class_axis or get_default_class_axis(port.step_shape)
        column = _make_random_targets(output, class_axis, context)
    score_count = math.prod(port.step_shape)
    if score_count > 1 or output.head.activation:
        known_names = context.class_names or output.class_names
        column = name_numeric_labels(column, max(score_count, 2), known_names, ignore_label)
    _require_classifier(column, output, context)
    names = _resolve_class_names(column, output, class_axis, context)
    lookup = ClassIndex(column.names)
    if column.names and (missing := [name for name in names if lookup.find(name) is None]):
        context.notifier.warn(
            f"{column.origin} has no column for {format_list(missing)}, so no sample has that."
        )
    column = order_by_class(column, names)
    feed = make_target_feed(encode_labels(column, names), port, class_axis, ignore_label)
    if isinstance(feed, LabelFeed):
        return TargetInfo(column.origin, feed, feed.classes, _ONE_HOT_STATISTICS, names)

    class_axis = class_axis or get_default_class_axis(port.step_shape)
    statistics = column.statistics if isinstance(column, synthetic.RandomColumn) else None
    if statistics is None:
        statistics = compute_target_statistics(feed.column, class_axis, ignore_label)
    return TargetInfo(column.origin, feed, class_axis, statistics, names)


def _require_classifier(column: Column, output: OutputInfo, context: TaskContext) -> None:
    """Refuse one label per sample for an output that nothing shows to be class scores."""
    size = math.prod(output.port.sample_shape)
    has_evidence = output.head.activation or output.class_names or context.state.new_head
    is_declared = context.settings.task or output.loss or context.class_names
    has_one_label = column.has_values and math.prod(column.shape[1:]) == 1
    if has_evidence or is_declared or size == 1 or not has_one_label or context.synthetic_samples:
        return
    used_count = len(np.unique(column.read_all()))
    is_features = ends_in_features(context.state, output.port.index)
    uses_few = size >= _MIN_EMBEDDING_SIZE and used_count <= _MAX_USED_SHARE * size
    has_spare_outputs = used_count < size if is_features else uses_few
    shows_all_classes = len(column) >= 2 * used_count
    if (has_spare_outputs and shows_all_classes) or (is_features and find_class_names(column)):
        raise DataError(
            f"{column.origin} has {used_count:,} classes, but nothing shows that the {size:,} "
            f"numbers of '{output.port.name}' are class scores; they may be an embedding or a "
            "reconstruction. Give --num-classes auto for a new head, or else the --task"
        )


def get_known_class_names(output: OutputInfo, count: int, context: TaskContext) -> Sequence[str]:
    """Return the names from `--labels`, or else the model's, if there are `count` of them."""
    if len(context.class_names) == count:
        return context.class_names
    if len(output.class_names) == count:
        return output.class_names
    return ()


def get_default_activation(classes: ClassAxis) -> OutputActivation:
    """Return a softmax for several scores, and a sigmoid for a single one."""
    return "softmax" if classes.size > 1 else "logistic"


def _get_head_class_axis(output: OutputInfo) -> ClassAxis | None:
    """Return the axis along which the model's final Softmax or ArgMax works, if there is one.

    It is None too if that axis runs across samples. `inner` is the size of all later axes.
    """
    classes = output.head.class_axis
    if classes and math.prod(output.port.sample_shape) % (classes.size * classes.inner) == 0:
        return classes
    return None


def _make_random_targets(output: OutputInfo, classes: ClassAxis, context: TaskContext) -> Column:
    """Return random targets that suit the output's activation and the user's loss."""
    count = context.synthetic_samples
    seed = context.settings.seed
    activation = output.head.activation
    if isinstance(output.loss, str):
        activation = choose_activation(output.loss, activation or get_default_activation(classes))
    if activation == "softmax":
        return synthetic.make_random_labels(output.port, count, seed, classes)
    return synthetic.make_random_targets(output.port, count, seed, is_binary=bool(activation))


def _resolve_class_names(
    column: Column, output: OutputInfo, class_axis: ClassAxis | None, context: TaskContext
) -> list[str]:
    """Return the names of all the output's classes if the targets are names, or else nothing."""
    if column.names:  # A table with a column per class.
        known_names = get_known_class_names(output, math.prod(output.port.sample_shape), context)
        return list(known_names if has_class_names(known_names) else column.names)
    if not find_class_names(column):
        return []
    classes = find_class_axis(output.port.sample_shape, column.shape[1:], class_axis)
    count = classes.size if classes else 2
    known_names = get_known_class_names(output, count, context)
    if context.class_names and not known_names:
        raise make_label_count_error(context.class_names, [count])
    has_audio = isinstance(context.dataset.inputs[0].column, AudioColumn)
    if has_audio and math.prod(output.port.sample_shape) == 1 and not known_names:
        # The one score is the wake word's, whichever name comes first.
        names = find_class_names(column)
        if len(names) == 2 and sum(map(is_background_class, names)) == 1:
            known_names = sorted(names, key=is_background_class, reverse=True)
    are_from_user = len(context.class_names) == count
    return assign_class_names(column, known_names, count, are_from_user, context.notifier)
