"""Training and validation splits: recognising them by file names, and drawing them at random."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array
from ..random_streams import Stream
from .base import LeftOut, leave_out_test_split

# The spellings of each split. The first is its standard name.
_TRAIN_NAMES = ("train", "training")
_VALIDATION_NAMES = ("val", "valid", "validation", "dev", "devel", "eval", "evaluation")
_TEST_NAMES = ("test", "testing", "holdout")

STANDARD_SPLITS = (_TRAIN_NAMES[0], _VALIDATION_NAMES[0], _TEST_NAMES[0])
_SPLIT_BY_NAME = {
    name: names[0] for names in (_TRAIN_NAMES, _VALIDATION_NAMES, _TEST_NAMES) for name in names
}
_ANY_NAME = "|".join(_SPLIT_BY_NAME)
# A split's name as a word of a longer name, such as `Training`, `valid_set` or `instances_val2017`.
_SPLIT_WORD = re.compile(
    rf"(?:^|[_ .-])({_ANY_NAME})(?:[_ .-]?(?:set|data|dataset|images|split))?\d*(?=$|[_ .-])"
)
_CAMEL_CASE_GAP = re.compile("(?<=[a-z])(?=[A-Z])")
_SPLIT_LIST_FILE = re.compile(rf"(?:autosplit_)?({_ANY_NAME}|trainval)\.txt")

FilesBySplit = dict[str | None, list[Path]]
"""Paths by the standard name of their split. Those in no split are under None."""


def find_split(*names: str, whole_name: bool = False) -> str | None:
    """Return "train", "val" or "test" for the last of `names` that mentions a split, or None.

    With `whole_name`, a name must consist of the split's word alone.
    """
    for name in reversed(names):
        spaced = _CAMEL_CASE_GAP.sub("_", name).casefold()
        if whole_name and not _SPLIT_WORD.fullmatch(spaced):
            continue
        # In a name such as `dev_data_train`, the last word says the most.
        if words := _SPLIT_WORD.findall(spaced):
            return _SPLIT_BY_NAME[words[-1]]
    return None


def find_listed_split(path: Path) -> str | None:
    """Return the split whose members a file such as `train.txt` lists, or None for other files."""
    match = _SPLIT_LIST_FILE.fullmatch(path.name.casefold())
    return _SPLIT_BY_NAME.get(match[1], match[1]) if match else None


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


class SplitFiles(NamedTuple):
    """The files that train and those that validate."""

    train: Sequence[Path]
    validation: Sequence[Path] = ()
    validates_on_test: bool = False
    left_out: Sequence[LeftOut] = ()
    list_files: Sequence[Path] = ()  # The files that list the splits' members, if any do.


def assign_splits(splits: FilesBySplit) -> SplitFiles:
    """Give each split its role, which is the same in every format.

    The training split trains, or without one the files that are in no split. The validation split
    validates, or without one the test split. If there is only one split, it is the data.
    """
    training = splits.get("train") or splits.get("trainval") or splits.get(None)
    if not training:
        if splits.get("val") and splits.get("test"):
            raise DataError(
                f"there is a validation split ({splits['val'][0]}) and a test split "
                f"({splits['test'][0]}), but no training split. Give one of them as --data"
            )
        return SplitFiles([path for paths in splits.values() for path in paths])
    test = splits.get("test", [])
    if validation := splits.get("val"):
        left_out = leave_out_test_split(test)
        return SplitFiles(training, validation, left_out=left_out)
    return SplitFiles(training, test, validates_on_test=bool(test))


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


def split_groups(
    groups: Array, fraction: float, labels: Array | None, seed: int | None
) -> tuple[Array, Array]:
    """Return the positions for training and for validation, with each group on one side.

    The groups are stratified by the label of their first sample.
    """
    distinct, first, codes = np.unique(groups, return_index=True, return_inverse=True)
    if not 0 < round(len(distinct) * fraction) < len(distinct):
        raise DataError(
            f"the samples are from {len(distinct):,} images, recordings or identities, which stay "
            f"whole, so holding out {fraction:g} of those leaves one side empty"
        )
    group_labels = None if labels is None else labels[first]
    _, held_out = split_positions(len(distinct), fraction, group_labels, seed)
    is_held_out = np.isin(codes, held_out)
    if labels is not None:  # A class that is all in held-out groups could not be learned.
        is_lost = ~np.isin(labels, labels[~is_held_out])
        is_held_out &= ~np.isin(codes, codes[is_lost])
    if not is_held_out.any():
        raise DataError(
            "a split keeps each recording whole, and no class has one to spare. Record each class "
            "several times, or give --validation-data"
        )
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
