"""Which of an output's classes each name in the data stands for."""

from collections.abc import Iterable, Sequence
from itertools import islice

from ..circle.description import has_names, placeholders
from ..data.columns import Column, Notify
from ..data.names import Index, class_names, numbers_in
from ..errors import DataError
from ..state import ModelState

_MOST_LISTED = 20


def listing(names: Iterable[object]) -> str:
    first = list(islice(names, _MOST_LISTED + 1))
    return ", ".join(map(str, first[:_MOST_LISTED])) + ", ..." * (len(first) > _MOST_LISTED)


def unfitting_labels(labels: Sequence[str], counts: Iterable[int]) -> DataError:
    has = " and ".join(map(str, counts)) or "no"
    return DataError(
        f"--labels has {len(labels)} names ({listing(labels)}), but the model has {has} classes. "
        "Give one name a line, or --num-classes auto for a new head"
    )


def with_added_classes(labels: list[str], state: ModelState) -> list[str]:
    """The user's names need not go on to the classes that `--add-classes` has appended."""
    own = (list(names) for names in state.class_names.values() if labels)
    return next((names for names in own if names[: len(labels)] == labels), labels)


def classes_needed(found: Sequence[str]) -> int:
    """Numbers in names are indices, unless they are as sparse as years or sizes."""
    count = max(numbers_in(found), default=0) + 1
    return count if len(found) < count <= 2 * len(found) + 1 else len(found)


def places_of(found: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The index of each name that is known, or that has a number which says it."""
    index, numbered = Index(names), numbers_in(found)
    places = {name: place for name in found if (place := index.find(name)) is not None}
    if len(set(places.values())) < len(places):  # Such as the folders `a` and `A`.
        places = {name: place for name, place in places.items() if names[place] == name}
    if len(places) == len(found) or not numbered:
        return places
    if index.numbers_are_indices and max(numbered) < len(names):
        by_number = dict(zip(found, numbered, strict=True))
        if places.items() <= by_number.items():
            return by_number
    return {name: place for name, place in places.items() if not names[place].isdigit()}


def name_classes(
    column: Column, labels: Sequence[str], count: int, are_given: bool, notify: Notify
) -> list[str]:
    """The names of `count` classes by index, among which `as_numbers` finds all of the column's.

    `labels` are the names so far. If they `are_given` by the user, none of them changes.
    """
    found, before = class_names(column), [*labels, *placeholders(count)[len(labels) :]]
    places, names, index = places_of(found, before), list(before), Index(before)
    if unknown := [name for name in found if name not in places or index.find(name) is None]:
        _require_certainty(column, found, places, before, unknown[0] if are_given else None)
    free, words = iter(sorted(set(range(count)) - set(places.values()))), numbers_in(found)
    for name in unknown:
        if name in places:  # By its number, which is no part of the name.
            names[places[name]] = words[places[name]]
        else:
            places[name] = next(free)
            names[places[name]] = name
    by_index = sorted(set(places.values()))
    notify(f"Classes: {listing(f'{i} {names[i]}' if names[i] != str(i) else i for i in by_index)}.")
    if not labels and any(names[places[name]] == name for name in unknown):
        notify("The model has no class names, so that order is a guess; --labels gives its own.")
    if renamed := [i for i in by_index if before[i] not in (names[i], str(i))]:
        pairs = listing(f"'{before[i]}' as '{names[i]}'" for i in renamed)
        notify(f"Warning: the model has other names for its classes; the run takes {pairs}.")
    return names


def _require_certainty(
    column: Column,
    found: Sequence[str],
    places: dict[str, int],
    names: Sequence[str],
    unlisted: str | None,
) -> None:
    """A name without a place gets one only if the data has all of the classes."""
    if unlisted is not None:
        raise DataError(
            f"{column.origin} has the class '{unlisted}', but --labels has {listing(names)}"
        )
    if len(found) > len(names):
        raise DataError(
            f"{column.origin} has {len(found)} classes, but the model has room for {len(names)}; "
            f"use --num-classes {len(found)} for a new head, or --add-classes to keep the old one"
        )
    if len(places) < len(found) < len(names):
        strangers = listing(f"'{name}'" for name in found if name not in places)
        own = f" ({listing(names)})" if has_names(names) and len(names) <= _MOST_LISTED else ""
        raise DataError(
            f"{column.origin} has {len(found)} of the model's {len(names)} classes{own}, and "
            f"nothing says which is {strangers}. Give "
            + "--num-classes auto for a new head, " * (len(found) > 1)
            + "--add-classes to keep the old ones too, or --labels FILE with all names in order"
        )
