"""Runs a language model forward on one sequence, for generation, prediction or distillation."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...data.feed import BatchIndex
from ...data.sampler import Sampler
from ...data.text.sequences import IGNORE_INDEX, SequenceColumn, count_common_prefix
from ...errors import ModelError
from ...kernels.arrays import Array
from ...machine import count_usable_cores
from ...runtime.executable import Executable
from ...runtime.limits import ResourceLimits
from ...settings import Settings
from ...state import ModelState
from ..objective import target_field
from .lm_head import LogitsTail
from .signature import LanguageSignature

# A KV cache is prefilled in chunks of only these sizes, since each size costs a setup.
_PREFILL_CHUNK_SIZES = (64, 16, 4, 1)
_CAUSALITY_TOLERANCE = 1e-3  # Relative to the range of the logits.


class LogitsRunner:
    """Computes the next-token logits of one sequence at a time.

    A model that was exported with a KV cache (`ports.decoder`) keeps it between calls, so a prefix
    shared with the previous sequence is not computed again. Other models run the whole sequence.
    """

    def __init__(self, state: ModelState, signature: LanguageSignature, settings: Settings) -> None:
        self._signature = signature
        self._has_kv_cache = signature.ports.decoder is not None
        self._cached_ids: Array = np.zeros(0, np.int32)  # The tokens that are in the KV cache.
        ports = signature.make_ports(max_length=1)
        if ports.decoder:
            ports = replace(ports, decoder=ports.decoder._replace(keeps_kv_cache=True))
        limits = ResourceLimits(
            max(_PREFILL_CHUNK_SIZES) if self._has_kv_cache else 1,
            settings.threads or count_usable_cores(),
            settings.backend,
            settings.memory_budget,
            max_workers=1,
        )
        one_token = self._make_sampler(np.zeros(1), np.ones(1))  # An example to compile for.
        self._executable = Executable(state.graph, ports, one_token, limits)
        # Appended to the compiled model, so that it computes logits only at the marked position.
        self._tail = LogitsTail((target_field(signature.logits),), ports.batch_size)

    def estimate_resident_bytes(self) -> int:
        """Return the memory that `iterate_logits` needs."""
        return self._executable.estimate_forward_bytes(self._tail if self._has_kv_cache else None)

    def compute_logits(self, ids: Array, position: int) -> Array:
        """Return the logits for the token that follows `ids[position]`."""
        mask = np.arange(len(ids)) == position
        if self._has_kv_cache:
            ((_, logits),) = self.iterate_logits(ids, mask)
        else:
            sampler = self._make_sampler(ids, mask)
            (logits,) = self._executable.run(sampler, BatchIndex(sampler.rows), self._tail)
        return np.asarray(logits[0])

    def compute_all_logits(self, ids: Array) -> Array:
        """Return the logits at every position, as [length, vocabulary]."""
        chunks = self.iterate_logits(ids, np.ones(len(ids), bool))
        return np.concatenate([logits for _, logits in chunks])

    def iterate_logits(
        self, ids: Array, mask: Array, is_reproducible: bool = False
    ) -> Iterator[tuple[Array, Array]]:
        """Yield the positions where `mask` is true with their logits, a chunk at a time.

        Rounding depends on where the chunks begin. With `is_reproducible`, only whole chunks of
        the cache are reused, so that the logits do not depend on the previous sequence.
        """
        sampler = self._make_sampler(ids, mask)
        selected = np.flatnonzero(mask)
        if not self._has_kv_cache:
            (logits,) = self._executable.run(sampler, BatchIndex(sampler.rows))
            yield selected, logits.reshape(-1, self._signature.vocab_size)[selected]
            return

        ids = ids[: selected[-1] + 1]
        # Reuse the cache at most up to the first position whose logits are needed.
        start = count_common_prefix(ids, self._cached_ids, selected[0])
        if is_reproducible:
            start -= start % max(_PREFILL_CHUNK_SIZES)
        self._cached_ids = ids[:start]  # Only these stay valid if the loop is interrupted.
        for chunk_size in _PREFILL_CHUNK_SIZES:
            while len(ids) - start >= chunk_size:
                positions = np.arange(start, start + chunk_size)
                start += chunk_size
                # Each row of the batch is one position of the sampler's only sequence.
                batch = BatchIndex(np.zeros_like(positions), parts=positions)
                (logits,) = self._executable.run(sampler, batch, self._tail)
                is_selected = mask[positions]
                if is_selected.any():
                    yield positions[is_selected], logits[is_selected]
        self._cached_ids = ids.copy()

    def _make_sampler(self, ids: Array, mask: Array) -> Sampler:
        """Return a sampler of one sequence, whose targets only mark where logits are needed."""
        sequence = ids.astype(np.int32), np.where(mask, 0, IGNORE_INDEX)
        column = SequenceColumn([sequence], "the prompt", lambda _: "the prompt")
        return Sampler(self._signature.make_feeds(column), np.arange(1))


def require_causal(state: ModelState, signature: LanguageSignature, settings: Settings) -> None:
    """Raise an error if the first position's logits depend on the second token.

    Such a model attends to later tokens, and would learn to copy its targets.
    """
    if signature.ports.decoder or signature.context_length < 2:
        return
    runner = LogitsRunner(state, signature, settings)
    max_id = signature.vocab_size - 1
    logits = runner.compute_logits(np.array([max_id // 2, max_id // 3]), position=0)
    other_logits = runner.compute_logits(np.array([max_id // 2, max_id]), position=0)
    if np.abs(logits - other_logits).max() > _CAUSALITY_TOLERANCE * np.ptp(logits):
        raise ModelError(
            f"{state.name} is not causal: like an encoder, it lets a token see those behind it in "
            "the text, so it cannot learn or predict the next token"
        )
