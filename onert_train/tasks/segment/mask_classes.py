"""Maps the pixel values in a dataset's masks to the model's classes.

Masks hold either class indices, or a colour or grey level for each class. `MaskColumn` encodes
each of these as an integer, its *value*.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...circle.metadata_reader import has_class_names
from ...data.image.mask_values import VOID_INDEX, encode_grey, format_mask_value, get_grey_level
from ...data.image.masks import MaskColumn
from ...data.image.shapes import BACKGROUND
from ...data.labels import ClassIndex
from ...errors import DataError
from ..base import TaskContext
from ..outputs.class_names import format_list, make_label_count_error
from ..outputs.description import OutputInfo

NO_COLOUR = -1

_PLACEHOLDER_NAME = re.compile(r"(class|grey) \d+|#[0-9a-f]{6}")  # As `_name_values` makes them.


class MaskClasses(NamedTuple):
    """The model's classes, and how the masks show them."""

    names: Sequence[str]
    colours: Sequence[int]  # Each class's colour, or `NO_COLOUR`.
    class_by_value: Mapping[int, int]


def resolve_mask_classes(
    masks: MaskColumn,
    output: OutputInfo,
    class_count: int,
    ignored_values: Collection[int],
    context: TaskContext,
) -> MaskClasses:
    """Match the masks to the classes: by name, by the colours that the model has, or afresh."""
    _require_one_foreground_value(masks, ignored_values)
    if by_name := _match_by_name(masks, output, class_count, ignored_values, context):
        return by_name
    stored_colours = list(context.state.mask_colours(output.port.index))
    class_by_value = match_by_colour(masks, stored_colours, ignored_values)
    if class_by_value and len(output.class_names) == class_count:
        names = context.class_names or output.class_names
        return MaskClasses(names, stored_colours, class_by_value)

    names, class_by_value = _assign_classes(masks, output, class_count, context)
    colours = [NO_COLOUR] * class_count
    for value, index in class_by_value.items():
        colour = masks.get_colour(value)
        colours[index] = NO_COLOUR if colour is None else colour
    return MaskClasses(names, colours, class_by_value)


def _require_one_foreground_value(masks: MaskColumn, ignored_values: Collection[int]) -> None:
    rows = masks.statistics.find_mixed_foregrounds()
    if rows and encode_grey(VOID_INDEX) not in ignored_values:
        raise DataError(
            f"{masks.paths[rows[0]]} has class indices, but {masks.paths[rows[1]]} has only 0 and "
            "255. Save all masks in one way or, if 255 is the void label, give --ignore-label 255"
        )


def _match_by_name(
    masks: MaskColumn,
    output: OutputInfo,
    class_count: int,
    ignored_values: Collection[int],
    context: TaskContext,
) -> MaskClasses | None:
    """Match the names in the dataset's legend to the user's or the model's, if both have names."""
    names = context.class_names or output.class_names
    is_named = len(names) == class_count and has_class_names(names)
    if not is_named or all(map(_PLACEHOLDER_NAME.fullmatch, names)):
        return None
    present = list_present_values(masks, ignored_values)
    if not any(map(masks.get_class_name, present)):
        return None
    class_by_value = match_by_legend(masks, names, ignored_values)
    if not class_by_value:
        lookup = ClassIndex(names)
        mask_names = [masks.get_class_name(value) or format_mask_value(value) for value in present]
        if context.class_names:  # The user renames the classes, which must not also move them.
            levels = masks.statistics.class_indices
            for position, (value, name) in enumerate(zip(present, mask_names, strict=True)):
                index = get_grey_level(value) if levels else position
                if lookup.find(name) not in (None, index):
                    raise DataError(
                        f"'{name}' is class {index} in the masks of {masks.origin}, but class "
                        f"{lookup.find(name)} in --labels. Keep their order, or all of their names"
                    )
            return None
        unknown = [name for name in mask_names if lookup.find(name) is None]
        raise DataError(
            f"the masks of {masks.origin} have classes that the model lacks "
            f"({format_list(unknown)}); its own are {format_list(names)}. Give --num-classes auto "
            "for a new head"
        )
    colours = list(context.state.mask_colours(output.port.index)) or [NO_COLOUR] * class_count
    for value in present:
        colour = masks.get_colour(value)
        if colour is not None:
            colours = [NO_COLOUR if old == colour else old for old in colours]
            colours[class_by_value[value]] = colour
    listing = format_list(f"{class_by_value[v]} {names[class_by_value[v]]}" for v in present)
    context.notifier.info(f"Classes in the masks: {listing}.")
    return MaskClasses(names, colours, class_by_value)


def list_present_values(masks: MaskColumn, ignored_values: Collection[int]) -> list[int]:
    statistics = masks.statistics
    values = list(map(encode_grey, statistics.class_indices)) or statistics.region_values
    return [value for value in values if value not in ignored_values]


def match_by_legend(
    masks: MaskColumn, class_names: Sequence[str], ignored_values: Collection[int]
) -> dict[int, int]:
    """Return each mask value's class by its name in the legend, or nothing if any is unknown."""
    present = list_present_values(masks, ignored_values)
    lookup = ClassIndex(class_names)
    class_by_value = {}
    # The validation data may have further class indices.
    others = _encode_indices(VOID_INDEX) if masks.statistics.class_indices else []
    for value in {*present, *others}:
        name = masks.get_class_name(value)
        index = lookup.find(name) if name else None
        if index is not None:
            class_by_value[value] = index
    # Legends often omit the background, or call it by another name than the model does.
    if class_by_value and (masks.get_class_name(0) or BACKGROUND).casefold() == BACKGROUND:
        class_by_value.setdefault(0, 0)
    return class_by_value if class_by_value.keys() >= set(present) else {}


def match_by_colour(
    masks: MaskColumn, class_colours: Sequence[int], ignored_values: Collection[int]
) -> dict[int, int]:
    """Return each mask value's class by its colour, or nothing if any colour is unknown.

    Going by colour makes the order of a file's palette irrelevant.
    """
    class_by_value = {}
    for value in list_present_values(masks, ignored_values):
        colour = masks.get_colour(value)
        if colour not in class_colours:
            return {}
        class_by_value[value] = class_colours.index(colour)
    return class_by_value


def find_class_values(masks: MaskColumn, ignore_label: int | None) -> tuple[list[int], bool]:
    """Return the mask value of each class in the data, and whether the values are class indices."""
    indices = [index for index in masks.statistics.class_indices if index != ignore_label]
    if indices:
        return _encode_indices(max(indices) + 1), True
    ignored_value = None if ignore_label is None else encode_grey(ignore_label)
    return [value for value in masks.statistics.region_values if value != ignored_value], False


def _assign_classes(
    masks: MaskColumn, output: OutputInfo, class_count: int, context: TaskContext
) -> tuple[Sequence[str], dict[int, int]]:
    """Return the class names and each mask value's class, and report them to the user.

    Class indices map to themselves. Colours map by name if all their names are known, or else in
    order.
    """
    values, are_indices = find_class_values(masks, context.settings.ignore_label)
    mask_names = _name_values(masks, values, are_indices)
    known_names = _get_known_names(output, class_count, context)
    named_classes = [
        index for index in map(ClassIndex(known_names).find, mask_names) if index is not None
    ]
    are_all_named = len(named_classes) == len(values)
    can_assign = are_indices or are_all_named or len(values) == class_count
    if len(values) > class_count or not can_assign:
        raise DataError(
            f"the masks of {masks.origin} have {len(values)} classes ({format_list(mask_names)}), "
            f"but the model has {class_count}; give --num-classes auto for a new head"
        )

    if are_indices:
        values = _encode_indices(class_count)
        names = known_names or _name_values(masks, values, are_indices)
        present = [index for index in masks.statistics.class_indices if index < class_count]
        listing = format_list(f"{index} {names[index]}" for index in present)
        context.notifier.info(f"The masks hold class indices, with 255 as void: {listing}.")
        return names, {value: index for index, value in enumerate(values)}

    names = known_names or mask_names
    classes = named_classes if are_all_named else list(range(class_count))
    class_by_value = dict(zip(values, classes, strict=True))
    listing = format_list(
        _format_class(index, names[index], value) for value, index in class_by_value.items()
    )
    context.notifier.info(f"Classes in the masks: {listing}.")
    return names, class_by_value


def _get_known_names(output: OutputInfo, class_count: int, context: TaskContext) -> Sequence[str]:
    """Return the class names from `--labels` or the model, or nothing if they are unusable."""
    if context.class_names and len(context.class_names) != class_count:
        raise make_label_count_error(context.class_names, [class_count])
    names = context.class_names or output.class_names
    return names if len(names) == class_count and has_class_names(names) else ()


def _name_values(masks: MaskColumn, values: Sequence[int], are_indices: bool) -> list[str]:
    """Return each value's name in the dataset's legend, or else a name made from the value."""
    names = []
    for index, value in enumerate(values):
        fallback = f"class {index}" if are_indices else format_mask_value(value)
        names.append(masks.get_class_name(value) or fallback)
    return names


def _encode_indices(class_count: int) -> list[int]:
    """Return the mask values of the first `class_count` class indices."""
    return [encode_grey(index) for index in range(class_count)]


def _format_class(index: int, name: str, value: int) -> str:
    """Return a class's index and name, followed by its mask value unless that is the name."""
    value_text = format_mask_value(value)
    return f"{index} {name}" if name == value_text else f"{index} {name} ({value_text})"
