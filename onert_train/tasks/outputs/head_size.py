"""Resizing a model's head to the classes in its data, for `--num-classes` and `--add-classes`.

The head is the last layer, which computes the class scores. `loss_at` names a tensor to treat as
the output, in place of the model's own.
"""

import difflib
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...analysis.gradient_flow import find_output_decision
from ...analysis.heads import find_head, find_output_and_num_classes
from ...circle.metadata_reader import default_class_names, has_class_names
from ...data.columns import ClassNameColumn, Column, make_integer_constraint, require_numeric
from ...data.dataset import Dataset
from ...data.labels import (
    ClassIndex,
    encode_labels,
    find_class_names,
    name_numeric_labels,
    parse_class_numbers,
)
from ...data.ports import squeeze_shape
from ...data.sampler import Field
from ...errors import DataError
from ...graph.ops.base import Decision
from ...kernels.arrays import Shape
from ...messages import Notifier
from ...settings import Settings
from ...state import ModelState
from ...transforms import changes
from ..bound_task import assign_targets
from ..inputs.binding import count_time_steps
from ..inputs.time_axis import has_target_per_step
from .class_names import count_classes, format_list, make_label_count_error, match_class_names

MAX_UNUSED_CLASSES = 1000  # How many new classes beyond the number of labels a head may get.
MIN_TYPO_SIMILARITY = 0.85  # A new class name this similar to an old one may be a misspelling.


def resize_head(
    state: ModelState, dataset: Dataset, settings: Settings, notifier: Notifier
) -> tuple[ModelState, int]:
    """Return the model with the head that the settings ask for, and its number of kept classes.

    `--num-classes` replaces the head, and `--add-classes` appends the data's new classes to it.
    The number of kept classes is 0 unless classes were appended.
    """
    if not (settings.num_classes or settings.add_classes):
        return state, 0
    loss_at = next(iter(settings.loss_at), None)
    if settings.num_classes not in (None, "auto"):
        return changes.with_new_head(state, loss_at, int(settings.num_classes), settings.seed), 0

    output, old_count = find_output_and_num_classes(state, loss_at)
    field = Field("target", output)
    targets = assign_targets({field: state.graph.names(output)}, dataset).get(field)
    user_labels = dataset.read_class_names()
    if isinstance(targets, ClassNameColumn) and targets.doubt and not user_labels:
        raise DataError(targets.doubt)
    if targets is not None:
        known_names = user_labels or (state.labels(output) if settings.add_classes else ())
        # With `--add-classes`, a number beyond the model's classes is the index of a new one.
        first_name = MAX_UNUSED_CLASSES + old_count if settings.add_classes else None
        targets = name_numeric_labels(targets, first_name, known_names, settings.ignore_label)
    if targets is None:
        if settings.add_classes or not user_labels:
            raise DataError(
                "the classes cannot be counted without targets; give --data or --target"
            )
        data_count = len(user_labels)
    else:
        scores_shape = _find_scores_shape(state, output, old_count, dataset, targets)
        data_count = _count_target_classes(targets, scores_shape, old_count, settings.ignore_label)

    if settings.add_classes and targets is not None:
        old_names = choose_old_names(user_labels, state, output, old_count)
        names = append_class_names(targets, old_names, old_count, data_count)
        if len(names) == old_count:
            notifier.info("The data has no class that the model lacks, so none is added.")
            return state, 0
        report_new_classes(names, old_count, notifier)
        return changes.with_extended_head(state, loss_at, names), old_count

    new_count = len(user_labels) or data_count
    if new_count < 2:
        raise DataError(
            "the data has a single class, and a head needs two or more; --add-classes appends it "
            "to the model's"
        )
    if old_count == 1 and new_count == 2 and state.graph.states and dataset.kind == "audio":
        notifier.info("The new head has one score for both classes, as a wake word's app expects.")
        return changes.with_new_head(state, loss_at, 1, settings.seed), 0
    notifier.info(f"The new head has {new_count} classes.")
    return changes.with_new_head(state, loss_at, new_count, settings.seed), 0


def _find_scores_shape(
    state: ModelState, output: int, class_count: int, dataset: Dataset, targets: Column
) -> Shape:
    """Return the shape of one sample's class scores, with a time axis if the targets have one."""
    shape = state.report.shapes[output][1:]
    if find_output_decision(state.graph, output) in (Decision.ARGMAX, Decision.ARGMIN):
        # The output holds class indices, so the scores are those of the last layer.
        last_layer, _ = find_head(state.graph, output)
        shape = state.report.shapes[last_layer.outputs[0]][1:]
        if len(targets) > 0 and len(shape) > 1:
            # Scores for each pixel may be resized before the ArgMax, to the size of the targets.
            shape = (*targets.shape[1:], class_count)
    steps = count_time_steps(state, output, dataset)
    if steps and has_target_per_step(targets, shape, steps):
        return (steps, *shape)
    return shape


def _count_target_classes(
    targets: Column, scores_shape: Shape, old_count: int, ignored_label: int | None
) -> int:
    """Return the number of classes in targets that are names, one-hot vectors or class indices.

    `scores_shape` is the shape of one sample's scores for the model's `old_count` classes.
    """
    if data_names := find_class_names(targets):
        return count_classes(data_names)
    targets = require_numeric(encode_labels(targets, ()))
    values_per_sample = math.prod(targets.shape[1:])
    positions = math.prod(scores_shape) // old_count  # Such as pixels or time steps.
    position_axes = 0 if positions == 1 else 1
    if values_per_sample > positions and len(squeeze_shape(targets.shape[1:])) > position_axes:
        return values_per_sample // positions  # The targets have a value for each class.

    # Values far above the number of labels are not class indices, and a head for them might not
    # fit in memory.
    max_label = old_count + MAX_UNUSED_CLASSES + len(targets) * values_per_sample
    hint = "; or give --num-classes a number"
    targets.validate(
        make_integer_constraint(0, max_label, "class labels", hint=hint, exempt=ignored_label)
    )
    highest_label = max(
        int(np.max(chunk[chunk != ignored_label], initial=0)) for _, chunk in targets.chunks()
    )
    return highest_label + 1


def choose_old_names(
    user_labels: Sequence[str], state: ModelState, output: int, old_count: int
) -> list[str]:
    """Return the names of the model's classes: the user's, those in its file, or their indices."""
    if user_labels:
        if len(user_labels) < old_count:
            raise make_label_count_error(user_labels, [old_count])
        return list(user_labels)
    file_labels = state.labels(output)
    return list(file_labels) if len(file_labels) == old_count else default_class_names(old_count)


def append_class_names(
    targets: Column, old_names: Sequence[str], old_count: int, data_count: int
) -> list[str]:
    """Return the old class names, followed by those of the classes that only the targets have.

    `old_count` and `data_count` are the numbers of classes in the model and in the targets.
    """
    data_names = find_class_names(targets)
    if not data_names:  # The targets are class indices or one-hot vectors.
        return _pad_with_indices(old_names, data_count)

    numbers = parse_class_numbers(data_names)
    if numbers and max(numbers) < len(old_names) + len(data_names):
        # The names begin with numbers that may be class indices, such as "3 lily".
        names = _pad_with_indices(old_names, max(numbers) + 1)
        indices = match_class_names(data_names, names)
        if len(indices) == len(data_names):
            _require_consistent_numbers(targets, indices, names, old_count)
            return names

    if not has_class_names(old_names) and len(data_names) >= old_count:
        raise DataError(
            f"the model has no names for its {old_count} classes, so nothing says which of "
            f"{format_list(data_names)} are new. Name the old ones in order with --labels FILE"
        )
    matched = match_class_names(data_names, old_names)
    return [*old_names, *(name for name in data_names if name not in matched)]


def _pad_with_indices(names: Sequence[str], count: int) -> list[str]:
    """Extend class names to at least `count`, naming each further class by its index."""
    return [*names, *default_class_names(count)[len(names) :]]


def _require_consistent_numbers(
    targets: Column, indices: Mapping[str, int], names: Sequence[str], old_count: int
) -> None:
    """Refuse a numbered name in the data whose number belongs to a class with another name."""
    lookup = ClassIndex(names)
    for name, index in indices.items():
        if lookup.find(name) is None and names[index] != str(index):
            raise DataError(
                f"{targets.origin} has the class '{name}', but class {index} of the model "
                f"is '{names[index]}'; give a new class a number from {old_count}, or none"
            )


def report_new_classes(names: Sequence[str], old_count: int, notifier: Notifier) -> None:
    """List the appended classes, and warn of those that look like a misspelled old one."""
    entries = (f"{index} {names[index]}" for index in range(old_count, len(names)))
    notifier.info(f"New classes: {format_list(entries)}.")
    for name in names[old_count:]:
        if name[-1].isdigit():  # Names such as "type 1" and "type 2" are similar on purpose.
            continue
        similar = difflib.get_close_matches(
            name, names[:old_count], n=1, cutoff=MIN_TYPO_SIMILARITY
        )
        if similar:
            notifier.warn(f"the new class '{name}' may be the old '{similar[0]}', misspelled.")
