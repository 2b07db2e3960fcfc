"""The interface of text generation, and how the next token is sampled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import DivergedError
from ..kernels.arrays import Array
from ..messages import Notifier
from ..settings import require_number

Prompt = str | Sequence[Mapping[str, Any]]
"""A text, or a list of chat messages."""


@dataclass(frozen=True)
class Sampling:
    """Greedy decoding, or sampling with a temperature, top-k and top-p.

    Top-p is nucleus sampling: Holtzman et al. 2020, "The Curious Case of Neural Text Degeneration".
    """

    max_tokens: int = 256
    temperature: float | None = None  # The default is 1 with `top_k` or `top_p`, and else 0.
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        _require_integer("max_tokens", self.max_tokens, minimum=1)
        _require_integer("top_k", self.top_k, minimum=1)
        _require_integer("seed", self.seed, minimum=0)
        require_number("temperature", self.temperature, lambda value: value >= 0, "0 or more")
        require_number("top_p", self.top_p, lambda value: 0 < value <= 1, "above 0 and at most 1")

    def choose_token(self, logits: Array, rng: np.random.Generator) -> int:
        if not np.isfinite(logits.max()):
            raise DivergedError("the model's logits are not finite")
        temperature = self.temperature
        if temperature is None:
            temperature = 1.0 if self.top_k or self.top_p else 0.0
        if not temperature:
            return int(logits.argmax())
        ranked = np.argsort(-logits, kind="stable")[: self.top_k]
        with np.errstate(over="ignore"):
            shifted = (logits[ranked] - logits.max()).astype(np.float64)
            cumulative = np.exp(shifted / temperature).cumsum()
        nucleus_size = np.searchsorted(cumulative, (self.top_p or 1) * cumulative[-1]) + 1
        cumulative = cumulative[:nucleus_size]
        return int(ranked[np.searchsorted(cumulative, rng.random() * cumulative[-1])])


def _require_integer(name: str, value: int | None, minimum: int) -> None:
    wanted = f"{minimum} or more"
    require_number(name, value, lambda v: isinstance(v, Integral) and v >= minimum, wanted)


class TextGenerator(Protocol):
    """Generates one answer at a time."""

    cutoff_reason: str  # Why the last answer ended before a stop token. Empty if it did not.

    def warn_of_tokenizer(self, notifier: Notifier) -> None:
        """Report problems of the tokenizer or chat template."""

    def generate(self, prompt: Prompt, sampling: Sampling, raw: bool = False) -> Iterator[str]:
        """Yield the answer in pieces. A `raw` prompt is continued without the chat template."""


class GenerationExample(NamedTuple):
    """A prompt from the data, with what the model answers before and after training."""

    prompt: str
    target: str  # Empty for plain text.
    before: str
    after: str


class CheckedAnswer(NamedTuple):
    """A model's answer to one sample, with the one that the data has."""

    position: int  # Among the evaluated samples.
    prompt: str  # For a chat, only the last message before the answer.
    expected: str
    found: str

    @property
    def is_correct(self) -> bool:
        """Whether the answers are equal, apart from spaces around them."""
        return self.expected.strip() == self.found.strip()
