"""A teacher's likeliest tokens at each position that counts, as further targets."""

from collections.abc import Callable, Sequence

import numpy as np

from ...data.sequences import UNCOUNTED, Sequences
from ...data.source import Feed, Field, Pick
from ...errors import DataError
from ...kernels.arrays import Array, Shape
from ...settings import Settings
from ...state import ModelState
from .form import form_of
from .reading import Reader, require_causal

FIELDS = Field("target", -1), Field("target", -2)
"""The tokens, and their probabilities."""

_KEPT = 16  # All others count as one.


class Tutor:
    def __init__(self, teacher: ModelState, vocabulary: int, settings: Settings) -> None:
        self.teacher, self.form = teacher, form_of(teacher)
        if self.form.vocabulary != vocabulary:
            raise DataError(
                f"the teacher knows {self.form.vocabulary:,} tokens and the model {vocabulary:,}, "
                "but both must have one tokenizer"
            )
        require_causal(teacher, self.form, settings)
        self.reader = Reader(teacher, self.form, settings)

    def feeds(self, sequences: Sequences, shape: Shape) -> dict[Field, Feed]:
        if sequences.longest > self.form.context:
            raise DataError(
                f"the teacher takes {self.form.context:,} tokens, but {sequences.origin} has "
                f"{sequences.longest:,} in a sequence; give --sequence-length"
            )
        notes = _Notes(self, sequences)
        return {field: _NoteFeed(notes, part, shape) for part, field in enumerate(FIELDS)}


class _Notes:
    """A sequence passes the teacher once, when it is first needed."""

    def __init__(self, tutor: Tutor, sequences: Sequences) -> None:
        self.tutor, self.sequences = tutor, sequences
        shape = len(sequences.ids), min(_KEPT, tutor.form.vocabulary)
        self.parts = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        self._missing = np.ones(len(sequences), bool)

    def take(self, rows: Array) -> None:
        (tokens, shares), count = self.parts, self.parts[0].shape[1]
        due = [row for row in np.unique(rows).tolist() if row >= 0 and self._missing[row]]
        for row in due:
            ids, targets = self.sequences.of_row(row)
            for positions, z in self.tutor.reader.logits_at(ids, targets != UNCOUNTED):
                cells, powers = (
                    self.sequences.starts[row] + positions,
                    np.exp(z - z.max(1)[:, None]),
                )
                tokens[cells] = best = np.argpartition(-z, count - 1)[:, :count]
                shares[cells] = np.take_along_axis(powers, best, 1) / powers.sum(1)[:, None]
            self._missing[row] = False
        if due and not self._missing.any():
            self.tutor.teacher.release_file()


class _NoteFeed(Feed):
    column: Sequences
    reads_ahead = True

    def __init__(self, notes: _Notes, part: int, shape: Shape) -> None:
        self._notes, self._values = notes, notes.parts[part]
        self.column, self.dtype = notes.sequences, self._values.dtype
        self.shape, self.resident_bytes = (*shape, self._values.shape[1]), self._values.nbytes
        self.resident_bytes += 0 if part else notes.tutor.reader.resident_bytes()

    def ahead(self, pick: Pick, keeps: bool) -> Sequence[Callable[[], None]]:
        self._notes.take(pick.rows)
        return ()

    def fill(self, pick: Pick, out: Array) -> None:
        by_position = out.reshape(len(out), -1, self.shape[-1])
        by_position[...] = self._values[self.column.cells(pick, by_position.shape[1])[0]]

    def digest(self) -> str:
        return self._notes.tutor.teacher.digest()
