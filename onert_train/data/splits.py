"""Training and validation splits: recognising them by file names, and drawing them at random."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array
from ..random_streams import Stream

# The spellings of each split. The first is its standard name.
_TRAIN_NAMES = ("train",)
_VALIDATION_NAMES = ("val", "valid", "validation")
_TEST_NAMES = ("test",)

HELD_OUT_NAMES = (*_VALIDATION_NAMES, *_TEST_NAMES)
"""The names of splits that may serve for validation, in order of preference."""

SPLIT_NAMES = (*_TRAIN_NAMES, *HELD_OUT_NAMES)
STANDARD_SPLITS = (_TRAIN_NAMES[0], _VALIDATION_NAMES[0], _TEST_NAMES[0])

_STANDARD = "|".join(STANDARD_SPLITS)
_ENDINGS = "|".join(name.removeprefix("val") for name in _VALIDATION_NAMES[1:])
# A split's name as a word of a longer name, such as `Training`, `valid_set` or `instances_val2017`.
_SPLIT_WORD = re.compile(
    rf"(?:^|[_ .-])({_STANDARD})(?:ing|{_ENDINGS})?(?:_?set)?(?:\d{{4}})?(?:$|[_ .-])"
)
_SPLIT_LIST_FILE = re.compile(rf"(?:autosplit_)?({_STANDARD}|trainval)(?:{_ENDINGS})?\.txt")

FilesBySplit = dict[str | None, list[Path]]
"""Paths by the standard name of their split. Those in no split are under None."""


def find_split(*names: str, whole_name: bool = False) -> str | None:
    """Return "train", "val" or "test" for the last of `names` that mentions a split, or None.

    With `whole_name`, a name must consist of the split's word alone.
    """
    search = _SPLIT_WORD.fullmatch if whole_name else _SPLIT_WORD.search
    for name in reversed(names):
        if match := search(name.casefold()):
            return match[1]
    return None


def find_listed_split(path: Path) -> str | None:
    """Return the split whose members a file such as `train.txt` lists, or None for other files."""
    match = _SPLIT_LIST_FILE.fullmatch(path.name.casefold())
    return match[1] if match else None


def group_by_split(
    paths: Sequence[Path], get_names: Callable[[Path], Sequence[str]]
) -> FilesBySplit:
    """Group paths by the split that their names mention.

    A word within a longer name counts only if every path mentions a split. So a class folder
    `train_station` beside `airport` is not taken for the training split.
    """
    whole_name = not all(find_split(*get_names(path)) for path in paths)
    splits: FilesBySplit = {}
    for path in paths:
        splits.setdefault(find_split(*get_names(path), whole_name=whole_name), []).append(path)
    return splits


def get_validation_files(splits: FilesBySplit) -> list[Path]:
    """Return the validation split or, without one, the test split."""
    return splits.get("val") or splits.get("test", [])


def split_positions(
    count: int, fraction: float, labels: Array | None, seed: int | None
) -> tuple[Array, Array]:
    """Return the positions of the training samples and of the validation samples.

    Without a seed, the last samples validate. With one, they are drawn at random, stratified by
    `labels` if those are given.
    """
    num_held_out = round(count * fraction)
    if not 0 < num_held_out < count:
        raise DataError(f"holding out {fraction:g} of {count} samples leaves one side empty")
    if seed is None:
        return np.arange(count - num_held_out), np.arange(count - num_held_out, count)
    order = np.random.default_rng([seed, Stream.VALIDATION_SPLIT]).permutation(count)
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    # Evenly spaced positions in a list sorted by class give each class its share.
    spaced = ((np.arange(num_held_out) + 0.5) * count / num_held_out).astype(np.intp)
    is_held_out = np.zeros(count, bool)
    is_held_out[order[spaced]] = True
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
