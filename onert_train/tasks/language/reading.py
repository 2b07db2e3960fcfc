"""A language model that is given one sequence, and says what may come next."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...data.sequences import UNCOUNTED, Sequences, common_length
from ...data.source import Pick, Source
from ...errors import ModelError
from ...kernels.arrays import Array
from ...machine import usable_cores
from ...runtime.executable import Allowance, Executable
from ...settings import Settings
from ...state import ModelState
from ..objective import target_field
from .form import Form
from .tails import LogitsAt

_LANES = 64, 16, 4, 1  # A prompt runs in pieces of these sizes, since each size costs a binding.


class Reader:
    """With caches, it runs only the tokens that it has not just had."""

    def __init__(self, state: ModelState, form: Form, settings: Settings) -> None:
        self._form, self._known, ports = form, np.zeros(0, np.int32), form.fitted_to(1).ports
        if ports.decoder:
            ports = replace(ports, decoder=ports.decoder._replace(remembers=True))
        rows, threads = _LANES[0] if ports.decoder else 1, settings.threads or usable_cores()
        allowance = Allowance(
            rows, threads, settings.backend, settings.memory_budget, most_workers=1
        )
        self._executable = Executable(
            state.graph, ports, self._source(np.zeros(1), np.ones(1)), allowance
        )
        self._tail = LogitsAt((target_field(form.logits),), ports.batch)

    def _source(self, ids: Array, wanted: Array) -> Source:
        pair = ids.astype(np.int32), np.where(wanted, 0, UNCOUNTED)
        sequences = Sequences([pair], "the prompt", lambda _: "the prompt")
        return Source(self._form.feeds(sequences), np.arange(1))

    def resident_bytes(self) -> int:
        return self._executable.bytes_with(self._tail if self._form.ports.decoder else None)

    def logits(self, ids: Array, at: int = -1) -> Array:
        """For the token behind that position."""
        wanted = np.arange(len(ids)) == at % len(ids)
        if self._form.ports.decoder:
            return np.asarray([z for _, z in self.logits_at(ids, wanted)][-1][0])
        source = self._source(ids, wanted)
        return np.asarray(self._executable.run(source, Pick(source.rows), self._tail)[0][0])

    def logits_at(self, ids: Array, wanted: Array) -> Iterator[tuple[Array, Array]]:
        """The wanted positions with their logits, some at a time."""
        source, places = self._source(ids, wanted), np.flatnonzero(wanted)
        if not self._form.ports.decoder:
            (results,) = self._executable.run(source, Pick(source.rows))
            yield places, results.reshape(-1, self._form.vocabulary)[places]
            return
        ids = ids[: places[-1] + 1]
        done = common_length(ids, self._known, places[0])
        self._known = ids[:done]  # In case it is interrupted.
        for size in _LANES:
            while len(ids) - done >= size:
                positions = np.arange(done, done := done + size)
                pick, own = Pick(0 * positions, parts=positions), wanted[positions]
                (results,) = self._executable.run(source, pick, self._tail)
                if own.any():
                    yield positions[own], results[own]
        self._known = ids.copy()

    def all_logits(self, ids: Array) -> Array:
        return np.concatenate([z for _, z in self.logits_at(ids, np.ones(len(ids), bool))])


def require_causal(state: ModelState, form: Form, settings: Settings) -> None:
    """A model that sees the next token would learn to copy it."""
    if form.ports.decoder or form.context < 2:
        return
    reader, last = Reader(state, form, settings), form.vocabulary - 1
    one, other = (reader.logits(np.array([last // 2, second]), 0) for second in (last // 3, last))
    if np.abs(one - other).max() > 1e-3 * np.ptp(one):
        raise ModelError(
            f"{state.name} lets a token see those behind it, as an encoder does, "
            "so it cannot learn or give the next one"
        )
