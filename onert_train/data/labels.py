"""Class names: reading them from a labels file or a column, and mapping them to class indices.

A `Column` holds the label of every sample. A `ClassNameColumn` holds labels that are names even
if they look like numbers, such as the names of folders.
"""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array
from .columns import ArrayColumn, CategoricalColumn, ClassNameColumn, Column, find_first_row
from .text_files import read_lines, require_decoded

_NUMBERED_NAME = re.compile(r"([0-9]{1,9})(?:[\s_.,:;)-]+(.*))?", re.S)

_INTEGER = re.compile(r"-?[0-9]{1,18}")


def _split_number(name: str) -> tuple[int | None, str]:
    """Split a leading number off a name: "3 lily" gives (3, "lily"), and "lily" (None, "lily")."""
    match = _NUMBERED_NAME.fullmatch(name)
    return (int(match[1]), match[2] or "") if match else (None, name)


def parse_class_numbers(names: Sequence[str]) -> dict[int, str]:
    """Return {number: rest of the name} if each name begins with a class number, or else {}.

    The numbers of "1 euro" and "2 euro" are not class numbers, since the rests are the same.
    """
    numbered = {number: rest for number, rest in map(_split_number, names) if number is not None}
    rests = [rest for rest in numbered.values() if rest]
    if len(numbered) == len(names) and len(set(rests)) == len(rests):
        return numbered
    return {}


def read_labels(path: Path) -> list[str]:
    """Read a file with one class name per line, and return the names in class order.

    Lines may begin with their class index, counted from 0 or, if there are no gaps, from 1.
    """
    names = [require_decoded(name, path, line) for line, name in read_lines(path).items()]
    if not names:
        raise DataError(f"{path} has no class names")
    numbered = {
        number: rest for number, rest in map(_split_number, names) if number is not None and rest
    }
    if len(numbered) < len(names):
        return names
    if sorted(numbered) == list(range(1, len(names) + 1)):
        return [numbered[number] for number in sorted(numbered)]
    # Gaps are named by their index. With more gaps than names, the numbers are not class indices.
    if 0 in numbered and max(numbered) < 2 * len(names):
        return [numbered.get(index, str(index)) for index in range(max(numbered) + 1)]
    return names


def _normalize(name: str) -> str:
    """Return a name in a form that ignores letter case, underscores and extra spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


class ClassIndex:
    """A lookup from a class name to its index, which ignores letter case and a leading number."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        # False if a class is named by a bare number that is not its index.
        self.numbers_are_indices = True
        self._by_exact_name: dict[str, int] = {}
        by_full_name: dict[str, int] = {}
        by_name_without_number: dict[str, int] = {}
        for index, name in enumerate(names):
            self._by_exact_name.setdefault(name, index)
            by_full_name.setdefault(_normalize(name), index)
            number, rest = _split_number(name)
            if number == index and rest:
                by_name_without_number.setdefault(_normalize(rest), index)
            if number not in (None, index) and not rest:
                self.numbers_are_indices = False
        self._by_normalized_name = by_name_without_number | by_full_name

    def find(self, name: str) -> int | None:
        """Return the index of the class with this name, or None."""
        index = self._by_exact_name.get(name, self._by_normalized_name.get(_normalize(name)))
        if index is not None:
            return index
        number, rest = _split_number(name)
        if number is None:
            return None
        may_be_index = number < len(self._names) and self.numbers_are_indices
        if may_be_index and _normalize(rest) in ("", _normalize(self._names[number])):
            return number
        return self._by_normalized_name.get(_normalize(rest))


def find_class_names(column: Column) -> list[str]:
    """Return the sorted distinct names in a column of labels, or [] if the labels are numbers.

    Text labels that all spell numbers count as numbers, except in a `ClassNameColumn`.
    """
    if column.dtype.kind not in "US":
        return []
    names: list[str] = factorize_labels(column)[0].tolist()
    if not isinstance(column, ClassNameColumn):
        if _are_numbers(names):
            return []
        _require_consistent_spelling(column, names)
    if all(map(_INTEGER.fullmatch, names)):
        return sorted(names, key=int)
    if parse_class_numbers(names):
        return sorted(names, key=lambda name: _split_number(name)[0] or 0)
    return names


def name_numeric_labels(
    column: Column, class_count: int | None, known_names: Sequence[str], ignore_label: int | None
) -> Column:
    """Return a table's integer labels as class names if they cannot be indices, such as -1 or 2020.

    They are names too if the model's classes are named by such numbers. `class_count` is the
    model's, or None for a head that is yet to be made. Other columns are returned as they are.
    """
    is_in_memory = isinstance(column, ArrayColumn | CategoricalColumn)
    if not is_in_memory or isinstance(column, ClassNameColumn):
        return column
    is_text = column.dtype.kind in "US"
    if len(column.shape) != 1 or not (is_text or column.lines is not None):
        return column
    if is_text and find_class_names(column):
        return column
    numbers = _parse_numbers(column) if is_text else column.read_all().astype(np.float64)
    is_whole = (abs(numbers) < 1e15).all() and (numbers == np.rint(numbers)).all()
    if not is_whole or not len(numbers) or ignore_label in numbers:
        return column
    distinct = np.unique(numbers)
    has_numbers_as_names = bool(known_names) and all(map(_INTEGER.fullmatch, known_names))
    is_named_so = has_numbers_as_names and list(map(int, known_names)) != [*range(len(known_names))]
    first_non_index = len(distinct) + 1 if class_count is None else class_count
    if is_named_so or distinct[0] < 0 or distinct[0] >= first_non_index:
        return ClassNameColumn(numbers.astype(np.int64).astype(str), column.origin, column.lines)
    return column


def encode_labels(column: Column, names: Sequence[str]) -> Column:
    """Convert text labels to their indices among `names`, or to the numbers that they spell."""
    if column.dtype.kind not in "US":
        return column
    labels, codes = factorize_labels(column)
    if not find_class_names(column) and not set(labels.tolist()) <= set(names):
        return ArrayColumn(_parse_numbers(column), column.origin, column.lines)
    matches = map(ClassIndex(names).find, labels.tolist())
    indices = np.array([-1 if index is None else index for index in matches], np.int64)[codes]
    is_unknown = indices < 0
    if is_unknown.any():
        raise DataError(
            f"{column.locate(find_first_row(is_unknown))} has the class "
            f"'{labels[codes[is_unknown][0]]}', which the training data does not have"
        )
    return ArrayColumn(indices, column.origin, column.lines)


def replace_labels(
    column: Column, names: Sequence[str], placeholder: str
) -> tuple[Column, dict[str, Array]]:
    """Return text labels without these names, and the rows that had each of them.

    They are replaced by another label of the column, or by `placeholder` if it has no other.
    """
    labels, codes = factorize_labels(column)
    is_replaced = np.isin(labels, names)
    rows = {str(labels[i]): np.flatnonzero(codes == i) for i in np.flatnonzero(is_replaced)}
    labels = np.where(is_replaced, next(iter(labels[~is_replaced]), placeholder), labels)
    column_type = ClassNameColumn if isinstance(column, ClassNameColumn) else ArrayColumn
    return column_type(labels[codes], column.origin, column.lines), rows


def order_by_class(column: Column, class_names: Sequence[str]) -> Column:
    """Return a table with a column per class in the order of `class_names`.

    A class that the table lacks is 0 for all samples. Other columns are returned as they are.
    """
    if not (column.names and class_names) or list(column.names) == list(class_names):
        return column
    lookup = ClassIndex(class_names)
    values = np.zeros((len(column), len(class_names)), column.dtype)
    for name, labels in zip(column.names, column.read_all().T, strict=True):
        index = lookup.find(name)
        if index is not None:
            values[:, index] = labels
        elif labels.any():
            raise DataError(
                f"{column.origin} has the class '{name}', which the model lacks; give "
                "--num-classes auto for a new head"
            )
    ordered = ArrayColumn(values, column.origin, column.lines)
    ordered.names = class_names
    ordered.paths = column.paths
    return ordered


def factorize_labels(column: Column) -> tuple[Array, Array]:
    """Return a column's sorted distinct labels, and each of its labels as an index among them.

    They are stripped and in Unicode NFC, unless they are exact class names.
    """
    codes: Array
    if isinstance(column, CategoricalColumn):
        labels, codes = column.categories, column.codes
    else:
        values = column.read_all()
        labels, codes = np.unique(values, return_inverse=True)
        codes = codes.reshape(values.shape)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if not isinstance(column, ClassNameColumn):
        cleaned = [unicodedata.normalize("NFC", label.strip()) for label in labels.tolist()]
        labels = np.array(cleaned, str)
    labels, merged = np.unique(labels, return_inverse=True)
    return labels, merged[codes]


def _parse_numbers(column: Column) -> Array:
    labels, codes = factorize_labels(column)
    return np.asarray(labels.astype(np.float64)[codes])


def _are_numbers(names: Sequence[str]) -> bool:
    try:
        np.array(names).astype(np.float64)
    except ValueError:
        return False
    return True


def _require_consistent_spelling(column: Column, names: Sequence[str]) -> None:
    """Refuse "Cat" beside "cat" as a typing error. Single letters may differ in case alone."""
    spellings: dict[str, str] = {}
    for name in names:
        if len(name) <= 1:
            continue
        normalized = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        other = spellings.setdefault(normalized, name)
        if other != name:
            row = find_first_row(factorize_labels(column)[1] == list(names).index(other))
            raise DataError(
                f"{column.locate(row)} has the class '{other}', and others have '{name}'; spell "
                "each class one way"
            )
