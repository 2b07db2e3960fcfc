"""Answers of a language model, a token at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ...data.corpus import as_messages
from ...data.dialect import Dialect, read_dialect
from ...errors import DataError, DivergedError
from ...kernels.arrays import Array
from ...settings import Settings, require_number
from ...state import ModelState
from .form import form_of
from .reading import Reader, require_causal

Prompt = str | Sequence[Mapping[str, Any]]
_LEAD = 4  # Tokens ahead of a text, without which a tokenizer may drop its first space.


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float | None = None  # 1 beside `top_k` or `top_p`, and else 0.
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, least in ("max_tokens", 1), ("top_k", 1), ("seed", 0):
            require_number(name, getattr(self, name), partial(_is_whole, least), f"{least} or more")
        require_number("temperature", self.temperature, lambda value: value >= 0, "0 or more")
        require_number("top_p", self.top_p, lambda value: 0 < value <= 1, "above 0 and at most 1")

    def choose(self, logits: Array, rng: np.random.Generator) -> int:
        temperature = (
            float(bool(self.top_k or self.top_p)) if self.temperature is None else self.temperature
        )
        if not np.isfinite(logits.max()):
            raise DivergedError("the model's logits are not finite")
        if not temperature:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k]
        with np.errstate(over="ignore"):
            totals = np.exp(
                (logits[order] - logits.max()).astype(np.float64) / temperature
            ).cumsum()
        totals = totals[: np.searchsorted(totals, (self.top_p or 1) * totals[-1]) + 1]
        return int(order[np.searchsorted(totals, rng.random() * totals[-1])])


def _is_whole(least: int, value: float) -> bool:
    return isinstance(value, Integral) and value >= least


class Speaker:
    """It gives one answer at a time. After each, `ending` says why that was cut off, if it was."""

    def __init__(
        self, state: ModelState, tokenizer: Path | Dialect | None, settings: Settings
    ) -> None:
        self._form, self.ending = form_of(state), ""
        if not isinstance(tokenizer, Dialect):
            tokenizer = read_dialect(state.name, state.bundle, tokenizer, self._form.vocabulary)
        require_causal(state, self._form, settings)
        self.dialect, self._reader = tokenizer, Reader(state, self._form, settings)

    def answer(self, prompt: Prompt, sampling: Sampling, raw: bool = False) -> Iterator[str]:
        """The text in pieces, as it comes. A `raw` prompt does not go through the template."""
        dialect, context = self.dialect, self._form.context
        if raw and not isinstance(prompt, str):
            raise DataError("a raw prompt is a text, and no list of messages")
        try:
            ids = dialect.started(str(prompt)) if raw else dialect.prompt(as_messages(prompt))
        except DataError as error:
            raise DataError(f"the prompt: {error}") from None
        if not ids or len(ids) > context:
            raise DataError(
                f"the prompt has {len(ids):,} tokens, but the model takes 1 to {context:,}"
            )
        lead = ids[-_LEAD:] if raw or not dialect.has_template else []
        return self._spelled(lead, self._tokens(ids, sampling))

    def _tokens(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
        ids, rng, context = list(prompt), np.random.default_rng(sampling.seed), self._form.context
        self.ending = ""
        while len(ids) <= context and len(ids) - len(prompt) < sampling.max_tokens:
            ids.append(sampling.choose(self._reader.logits(np.array(ids)), rng))
            if ids[-1] in self.dialect.stops:
                return
            yield ids[-1]
        is_full = len(ids) > context
        self.ending = (
            f"the model's context of {context:,} tokens is full"
            if is_full
            else "--max-tokens is reached"
        )

    def _spelled(self, lead: list[int], tokens: Iterator[int]) -> Iterator[str]:
        """A letter may take several tokens, so it waits until it is whole."""
        said = text = self.dialect.decode(lead)
        for token in tokens:
            text = self.dialect.decode(lead := [*lead, token])
            if text[len(said) :] and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(said) :]
                said = text
        yield from filter(None, [text[len(said) :]])
