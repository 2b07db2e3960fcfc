"""Top-k distillation: the teacher's likeliest tokens and their probabilities as further targets.

The teacher's whole distribution at every position would not fit in memory. The loss treats all
tokens outside the top k as one class.

A feed supplies one target of the loss, batch by batch. A batch's `rows` are sequence indices.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ...analysis.model_info import ModelInfo
from ...data.feed import BatchIndex, Feed
from ...data.sampler import Field
from ...data.text.sequences import IGNORE_INDEX, SequenceColumn
from ...errors import DataError
from ...kernels.arrays import Array, Shape
from ...settings import Settings
from ...state import ModelState
from .runner import LogitsRunner, require_causal
from .signature import LanguageSignature, find_language_signature

_TOP_K = 16


class TopKTeacherLogits:
    """Runs a teacher language model, which must have the student's vocabulary, to make targets."""

    def __init__(self, teacher: ModelInfo, student: LanguageSignature, settings: Settings) -> None:
        signature = find_language_signature(teacher)
        if signature.vocab_size != student.vocab_size:
            raise DataError(
                f"the teacher knows {signature.vocab_size:,} tokens and the model "
                f"{student.vocab_size:,}, but both must have one tokenizer"
            )
        require_causal(teacher.state, signature, settings)
        self.fields = (
            Field("target", student.logits.index, "teacher's tokens"),
            Field("target", student.logits.index, "teacher's probabilities"),
        )
        self._teacher = teacher.state
        self._signature = signature
        self._runner = LogitsRunner(teacher.state, signature, settings)

    def make_feeds(self, sequences: SequenceColumn, target_shape: Shape) -> dict[Field, Feed]:
        """Return the feeds of `fields`. Each adds an axis of size k to `target_shape`."""
        context_length = self._signature.context_length
        if sequences.max_length > context_length:
            raise DataError(
                f"the teacher takes {context_length:,} tokens, but {sequences.origin} has "
                f"{sequences.max_length:,} in a sequence; give --sequence-length"
            )
        k = min(_TOP_K, self._signature.vocab_size)
        cache = _TopKCache(self._teacher, self._runner, sequences, k)
        token_feed = _TopKFeed(cache, cache.tokens, target_shape)
        token_feed.resident_bytes += self._runner.estimate_resident_bytes()  # Counted only once.
        probability_feed = _TopKFeed(cache, cache.probabilities, target_shape)
        return dict(zip(self.fields, [token_feed, probability_feed], strict=True))


class _TopKCache:
    """The teacher's top-k tokens and probabilities, each as [all tokens of the dataset, k].

    Each sequence goes through the teacher once, when it is first needed.
    """

    def __init__(
        self, teacher: ModelState, runner: LogitsRunner, sequences: SequenceColumn, k: int
    ) -> None:
        self.teacher = teacher
        self.sequences = sequences
        self.tokens = np.zeros((len(sequences.ids), k), np.int32)
        self.probabilities = np.zeros((len(sequences.ids), k), np.float32)
        self._runner = runner
        self._k = k
        self._is_missing = np.ones(len(sequences), bool)

    def compute_missing(self, sequence_indices: Array) -> None:
        """Run the teacher on those sequences that it has not seen. Negative indices are padding."""
        missing = [
            index
            for index in np.unique(sequence_indices).tolist()
            if index >= 0 and self._is_missing[index]
        ]
        for index in missing:
            self._compute_sequence(index)
            self._is_missing[index] = False
        if missing and not self._is_missing.any():
            self.teacher.release_mapped_pages()  # The teacher's weights are no longer needed.

    def _compute_sequence(self, index: int) -> None:
        ids, targets = self.sequences.get_sequence(index)
        # A resumed run meets the sequences in another order, and must get the same targets.
        chunks = self._runner.iterate_logits(ids, targets != IGNORE_INDEX, is_reproducible=True)
        for positions, logits in chunks:
            offsets = self.sequences.starts[index] + positions
            exps = np.exp(logits - logits.max(1)[:, None])
            top_k = np.argpartition(-logits, self._k - 1)[:, : self._k]
            self.tokens[offsets] = top_k
            self.probabilities[offsets] = np.take_along_axis(exps, top_k, 1) / exps.sum(1)[:, None]


class _TopKFeed(Feed):
    """Feeds one of a `_TopKCache`'s two arrays to the loss."""

    column: SequenceColumn
    prefetches = True

    def __init__(self, cache: _TopKCache, values: Array, target_shape: Shape) -> None:
        self._cache = cache
        self._values = values
        self.column = cache.sequences
        self.dtype = values.dtype
        self.shape = (*target_shape, values.shape[1])
        self.resident_bytes = values.nbytes

    def plan_prefetch(self, batch: BatchIndex, cache: bool) -> Sequence[Callable[[], None]]:
        """Run the teacher now and return no jobs, because the teacher has threads of its own."""
        self._cache.compute_missing(batch.rows)
        return ()

    def fill(self, batch: BatchIndex, out: Array) -> None:
        by_position = out.reshape(len(out), -1, self.shape[-1])
        offsets, _, _ = self.column.locate_tokens(batch, by_position.shape[1])
        by_position[...] = self._values[offsets]

    def digest(self) -> str:
        return self._cache.teacher.digest()
