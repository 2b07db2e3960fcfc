"""Keeps copies of training files out of the validation data, whose metrics they would inflate."""

import hashlib
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from ..messages import Notifier
from .columns import FilesColumn, translate_read_errors
from .sampler import Sampler


def drop_leaked_files(training: Sampler, validation: Sampler, notifier: Notifier) -> Sampler:
    """Return the validation samples without those whose file equals a training sample's."""
    training_files = _list_input_files(training)
    validation_files = _list_input_files(validation)
    if not (training_files and validation_files):
        return validation
    # Only files of equal size are read and hashed.
    by_size = defaultdict[int, list[Path]](list)
    for path in training_files:
        by_size[_get_size(path)].append(path)

    @cache
    def index_by_hash(size: int) -> dict[bytes, Path]:
        return {_hash_file(path): path for path in by_size[size]}

    copies: dict[int, Path] = {}
    for position, path in enumerate(validation_files):
        candidates = index_by_hash(_get_size(path))
        if candidates and (original := candidates.get(_hash_file(path))):
            copies[position] = original
    if not copies:
        return validation
    if len(copies) == len(validation):
        notifier.warn("all validation files are training files too, so they test nothing new.")
        return validation
    position, original = next(iter(copies.items()))
    notifier.warn(
        f"{len(copies):,} of {len(validation):,} validation files are copies of training files, "
        f"and are left out of validation. For example, {validation_files[position]} is {original}."
    )
    return validation.subset(np.setdiff1d(np.arange(len(validation)), list(copies)))


def _list_input_files(sampler: Sampler) -> list[Path]:
    """Return each sample's file, or nothing unless a file is its only input."""
    feeds = [feed for feed in sampler.inputs if not feed.is_constant]
    if len(feeds) != 1 or not (isinstance(feeds[0].column, FilesColumn) and feeds[0].column.paths):
        return []
    return [feeds[0].column.paths[row] for row in sampler.rows.tolist()]


def _get_size(path: Path) -> int:
    with translate_read_errors(path):
        return path.stat().st_size


def _hash_file(path: Path) -> bytes:
    with translate_read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
