"""Matching the class names in a dataset to the class indices of a model's output."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from ...circle.metadata_reader import default_class_names, has_class_names
from ...data.columns import Column
from ...data.labels import ClassIndex, find_class_names, parse_class_numbers
from ...errors import DataError
from ...messages import Notifier
from ...state import ModelState

MAX_LISTED_NAMES = 20


def format_list(names: Iterable[object]) -> str:
    """Join names with commas for a message. A long list is cut short with "..."."""
    first_names = list(islice(names, MAX_LISTED_NAMES + 1))
    text = ", ".join(map(str, first_names[:MAX_LISTED_NAMES]))
    if len(first_names) > MAX_LISTED_NAMES:
        text += ", ..."
    return text


def make_label_count_error(labels: Sequence[str], class_counts: Iterable[int]) -> DataError:
    """Return the error for a `--labels` file whose length fits none of the model's outputs."""
    counts = " and ".join(map(str, class_counts)) or "no"
    return DataError(
        f"--labels has {len(labels)} names ({format_list(labels)}), but the model has {counts} "
        "classes. Give one name a line, or --num-classes auto for a new head"
    )


def extend_with_added_classes(labels: list[str], state: ModelState) -> list[str]:
    """Return the model's class names if they begin with the user's `labels`, or else `labels`.

    The user's list therefore need not include the classes that `--add-classes` has appended.
    """
    if not labels:
        return labels
    for model_names in state.class_names.values():
        if list(model_names[: len(labels)]) == labels:
            return list(model_names)
    return labels


def count_classes(data_names: Sequence[str]) -> int:
    """Return how many classes a head needs for the distinct class names in the data.

    Numbered names, such as "0 cat" and "3 dog", are indices and may leave gaps. If the gaps would
    outnumber the classes by more than one, as with years or sizes, the numbers are only names.
    """
    count_by_number = max(parse_class_numbers(data_names), default=0) + 1
    if len(data_names) < count_by_number <= 2 * len(data_names) + 1:
        return count_by_number
    return len(data_names)


def match_class_names(data_names: Sequence[str], model_names: Sequence[str]) -> dict[str, int]:
    """Return the class index of each of `data_names` that can be matched to one of `model_names`.

    Names are matched by their text. If some remain and all begin with a number, the numbers are
    the indices, unless that contradicts a match by text.
    """
    lookup = ClassIndex(model_names)
    indices = {name: index for name in data_names if (index := lookup.find(name)) is not None}
    if len(set(indices.values())) < len(indices):
        # Several names match one class, as the folders `a` and `A` do. Only exact matches count.
        indices = {name: index for name, index in indices.items() if model_names[index] == name}

    numbers = list(parse_class_numbers(data_names))
    if len(indices) == len(data_names) or not numbers:
        return indices
    if lookup.numbers_are_indices and max(numbers) < len(model_names):
        indices_by_number = dict(zip(data_names, numbers, strict=True))
        if all(indices_by_number[name] == index for name, index in indices.items()):
            return indices_by_number
    # The numbers are not indices, so a match with a class that has only a number is an accident.
    return {name: index for name, index in indices.items() if not model_names[index].isdigit()}


def assign_class_names(
    column: Column, labels: Sequence[str], count: int, labels_from_user: bool, notifier: Notifier
) -> list[str]:
    """Return the names of `count` classes in index order, including every name in the column.

    `labels` are the names so far. Names in the column that match none of them take the classes
    without a name, in order.
    """
    data_names = find_class_names(column)
    old_names = [*labels, *default_class_names(count)[len(labels) :]]
    indices = match_class_names(data_names, old_names)
    lookup = ClassIndex(old_names)
    new_names = [name for name in data_names if name not in indices or lookup.find(name) is None]
    if new_names and labels_from_user:
        raise DataError(
            f"{column.origin} has the class '{new_names[0]}', but --labels has "
            f"{format_list(old_names)}"
        )
    if not labels_from_user:
        _require_no_own_numbering(column, data_names, old_names)
    if new_names:
        _require_unambiguous_classes(column, data_names, indices, old_names)

    names = list(old_names)
    free_indices = iter(sorted(set(range(count)) - set(indices.values())))
    names_by_number = parse_class_numbers(data_names)
    for name in new_names:
        if name in indices:  # It was matched by its number, which is dropped from the name.
            names[indices[name]] = names_by_number[indices[name]]
        else:
            indices[name] = next(free_indices)
            names[indices[name]] = name

    _require_no_renaming(column, old_names, names)
    is_order_guessed = not labels and any(names[indices[name]] == name for name in new_names)
    _report_classes(sorted(set(indices.values())), names, is_order_guessed, notifier)
    return names


def _require_no_own_numbering(
    column: Column, data_names: Sequence[str], model_names: Sequence[str]
) -> None:
    """Refuse the names 0, 1, 2 and so on for the first few of a model's many named classes."""
    count = len(data_names)
    numberings = ({str(first + i) for i in range(count)} for first in (0, 1))
    is_few = 1 < count < len(model_names) / 2
    if is_few and set(data_names) in numberings and set(model_names).isdisjoint(data_names):
        raise DataError(
            f"{column.origin} has the classes {format_list(data_names)}, but the model's are "
            f"{format_list(model_names)}. Give --num-classes auto for a new head, or use the "
            "model's names"
        )


def _require_unambiguous_classes(
    column: Column,
    data_names: Sequence[str],
    indices: Mapping[str, int],
    model_names: Sequence[str],
) -> None:
    """Refuse data with too many classes, or with unmatched names and only some of the classes."""
    data_count, model_count = len(data_names), len(model_names)
    if data_count > model_count:
        unknown = format_list(f"'{name}'" for name in data_names if name not in indices)
        lacking = f" and lacks {unknown}" if indices else ""
        raise DataError(
            f"{column.origin} has {data_count} classes, but the model has room for {model_count}"
            f"{lacking}; "
            f"use --num-classes {data_count} for a new head, or --add-classes to keep the old one"
        )
    if len(indices) < data_count < model_count:
        unmatched = format_list(f"'{name}'" for name in data_names if name not in indices)
        listing = ""
        if has_class_names(model_names) and model_count <= MAX_LISTED_NAMES:
            listing = f" ({format_list(model_names)})"
        advice = "--add-classes to keep the old ones too, or --labels FILE with all names in order"
        if data_count > 1:
            advice = f"--num-classes auto for a new head, {advice}"
        raise DataError(
            f"{column.origin} has {data_count} classes. The model has {model_count}{listing}, and "
            f"none of them is named {unmatched}. Give {advice}"
        )


def _require_no_renaming(column: Column, old_names: Sequence[str], names: Sequence[str]) -> None:
    """Refuse names in the data that would take over classes which have other names."""
    renamed = [i for i, old in enumerate(old_names) if old not in (names[i], str(i))]
    if renamed:
        raise DataError(
            f"{column.origin} has classes that the model lacks "
            f"({format_list(names[i] for i in renamed)}); its own are {format_list(old_names)}. "
            "Give --num-classes auto for a new head, --add-classes to keep the old ones too, or "
            "--labels FILE to rename them"
        )


def _report_classes(
    used_indices: Sequence[int], names: Sequence[str], is_order_guessed: bool, notifier: Notifier
) -> None:
    """List the classes that the data uses."""
    entries = (str(i) if names[i] == str(i) else f"{i} {names[i]}" for i in used_indices)
    notifier.info(f"Classes: {format_list(entries)}.")
    if is_order_guessed:
        notifier.info(
            "The model has no class names, so they are in sorted order; --labels sets another."
        )
