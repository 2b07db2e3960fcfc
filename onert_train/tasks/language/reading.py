"""A language model that is given one sequence, and says what may come next."""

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
        self._executable = Executable(state.graph, ports, self._source(np.zeros(1)), allowance)
        self._tail = LogitsAt((target_field(form.logits),), ports.batch)

    def _source(self, ids: Array, at: int = -1) -> Source:
        targets = np.full(len(ids), UNCOUNTED)
        targets[at] = 0
        sequences = Sequences(
            [(ids.astype(np.int32), targets)], "the prompt", lambda _: "the prompt"
        )
        return Source(self._form.feeds(sequences), np.arange(1))

    def logits(self, ids: Array, at: int = -1) -> Array:
        """For the token behind that position."""
        source, executable = self._source(ids, at), self._executable
        if not self._form.ports.decoder:
            return np.asarray(executable.run(source, Pick(source.rows), self._tail)[0][0])
        ids = ids[: at % len(ids) + 1]
        done = common_length(ids, self._known, len(ids) - 1)
        self._known = ids[:done]  # In case it is interrupted.
        for size in _LANES:
            while len(ids) - done >= size:
                positions = np.arange(done, done := done + size)
                (results,) = executable.run(
                    source, Pick(0 * positions, parts=positions), self._tail
                )
        self._known = ids.copy()
        return np.asarray(results[-1])

    def all_logits(self, ids: Array) -> Array:
        if self._form.ports.decoder:
            return np.array([self.logits(ids[: at + 1]) for at in range(len(ids))])
        source = self._source(ids)
        (results,) = self._executable.run(source, Pick(source.rows))
        return results.reshape(-1, self._form.vocabulary)[: len(ids)]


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
