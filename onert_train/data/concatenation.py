"""Joining the samples of several tables, for a prediction over all of their rows."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from ..errors import DataError
from .base import Splits
from .columns import ArrayColumn, Column
from .media import open_media_files
from .packed_list import PackedList
from .sensors.column import RecordingColumn
from .tabular.numeric_table import reorder_features
from .text.labelled_texts import TextColumn


def concatenate_tables(tables: Sequence[Splits]) -> Splits:
    """Return the inputs of all tables as one column, without targets."""
    columns = [table.train[0] for table in tables]
    first = columns[0]
    origin = f"{first.origin} and others" if len(columns) > 1 else first.origin
    for column in columns:
        if type(column) is not type(first) or column.shape[1:] != first.shape[1:]:
            raise DataError(f"{column.origin} has other columns than {first.origin}")
    paths = [path for column in columns for path in column.paths]
    joined: Column
    if len(columns) == 1:
        joined = first
    elif isinstance(first, TextColumn):
        joined = TextColumn(PackedList(text for column in columns for text in column.texts), origin)
    elif isinstance(first, RecordingColumn):
        recordings = [r for column in columns for r in cast(RecordingColumn, column).recordings]
        joined = RecordingColumn(origin, recordings, first.window)
    elif first.has_values:
        arrays = [reorder_features(first.names, column).read_all() for column in columns]
        joined = ArrayColumn(np.concatenate(arrays), origin)
        joined.names = first.names
    else:
        joined = open_media_files(origin, paths, None)
    joined.paths = paths
    left_out = [entry for table in tables for entry in table.left_out]
    return Splits([joined], no_targets_message=f"{origin} has no targets", left_out=left_out)
