"""How a language model is talked to: its tokenizer, chat template, and start and stop tokens."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..circle.bundles import SUFFIX, Bundle, Conventions, Token, read_bundle
from ..circle.source import read_source
from ..errors import DataError, ModelError
from ..kernels.arrays import Array
from .cells import read_text
from .columns import Notify
from .sequences import UNCOUNTED
from .templates import Message, Render, affix_template, jinja_template, no_template
from .tokenizing import Tokenizer, read_tokenizer, tokenizer_of, well_formed

_USUAL_STOPS = ("<|im_end|>", "<end_of_turn>", "<|eot_id|>", "<|end|>")  # Of a turn.
_USUAL_ENDS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "[SEP]")
_TAG = re.compile(r"[<\[].+[>\]]")
# Vocabularies are padded to round sizes, and Gemma's tokenizer has a token too many.
_SPARE_TOKENS, _LEAST_SHARE, _USUAL_SHARE, _ROUND = 8, 0.9, 0.98, 8


class Dialect:
    def __init__(
        self, origin: str, tokenizer: Tokenizer, conventions: Conventions, vocabulary: int
    ) -> None:
        assert tokenizer.speller is not None
        self.origin, self._speller, self._conventions = origin, tokenizer.speller, conventions
        self._size, self._vocabulary = tokenizer.size, vocabulary
        may_be_padded = vocabulary % _ROUND == 0 and _LEAST_SHARE <= tokenizer.size / vocabulary < 1
        if abs(tokenizer.size - vocabulary) > _SPARE_TOKENS and not may_be_padded:
            raise DataError(f"{self._sizes}; give the --tokenizer that it was trained with")
        self.start, marks = self._ids(conventions.start), self._speller.marks
        if not conventions.start:
            (marked,) = tokenizer.encode([""])
            self.start = list(marked[: len(marked) - tokenizer.closing])
        stated = [self._ids(stop) for stop in conventions.stops]
        # Exporters also state a stop token with each punctuation mark that may stand ahead of it.
        tags = {index for name, index in marks.items() if _TAG.fullmatch(name)}
        stops = [index for ids in stated for index in ids if len(ids) == 1 or index in tags]
        stops += [
            marks[name] for name in _USUAL_STOPS if name in marks and name in conventions.template
        ]
        ends = [marks[name] for name in _USUAL_ENDS if name in marks]
        self.stops = sorted(set(stops)) or ends
        self._stop_tags = [name for name, index in marks.items() if index in tags & {*self.stops}]
        self.end = [*(index for index in ends if index in self.stops), *self.stops][
            :1
        ]  # Of a text.

    @property
    def _sizes(self) -> str:
        return f"{self.origin} has {self._size:,} tokens, but the model knows {self._vocabulary:,}"

    def inspect(self, notify: Notify) -> None:
        is_padded = self._vocabulary % _ROUND == 0 and self._size >= _USUAL_SHARE * self._vocabulary
        if self._size < self._vocabulary and not is_padded:
            notify(f"Warning: {self._sizes}. Check that it was trained with this tokenizer.")

    def _ids(self, token: Token) -> list[int]:
        ids = self.encode(token) if isinstance(token, str) else list(token)
        if not all(0 <= index < min(self._size, self._vocabulary) for index in ids):
            raise DataError(
                f"{self.origin} has the start or stop token {ids}, which the model lacks"
            )
        return ids

    def encode(self, text: str) -> list[int]:
        ids = self._speller.encode(well_formed(text))
        if max(ids, default=0) >= self._vocabulary:
            raise DataError(f"it has the token '{self.decode([max(ids)])}', which the model lacks")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._speller.decode([index for index in ids if index < self._size])

    @property
    def has_template(self) -> bool:
        return bool(self._conventions.template or self._conventions.affixes)

    @cached_property
    def _render(self) -> Render:
        names = {index: name for name, index in self._speller.marks.items()}
        start, end = ("".join(names.get(i, "") for i in ids) for ids in (self.start, self.end))
        _, _, template, affixes = self._conventions
        try:
            if template:
                return jinja_template(template, start, end)
        except ModelError as error:
            raise ModelError(f"{self.origin}: {error}") from None
        return affix_template(affixes) if affixes else no_template(end)

    def started(self, text: str) -> list[int]:
        """With one start token, whether or not the text has it."""
        ids = self.encode(text)
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        return self.started(self._render(messages, True))

    def _answer(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """What the model is given for the last message, and what it should then say."""
        opening, whole = self._render(messages[:-1], True), self._render(messages, False)
        text, prompt = messages[-1]["content"], self.started(opening)
        answer = whole.removeprefix(opening) if whole.startswith(opening) else text
        joined = self.started(opening + answer)
        ids = joined[len(prompt) :] if joined[: len(prompt)] == prompt else self.encode(answer)
        end = next((i for i, index in enumerate(ids) if index in self.stops), None)
        if end is None:
            return prompt, ids + self.end
        if not (end or text.strip()):
            raise DataError("the chat template leaves its answer empty, as some do with tool calls")
        if (stop := self.decode(ids[end : end + 1])) and text.partition(stop)[2].strip():
            raise DataError(f"its answer goes on behind {stop}, where the model would stop")
        return prompt, ids[: end + 1]

    def sequences(self, chat: Sequence[Message]) -> Iterator[tuple[Array, Array]]:
        """Ids and their targets. There are several if the template rewrites earlier answers."""
        ids, counts = list[int](), list[bool]()
        for message in (m for m in chat if m["role"] != "assistant" and self.has_template):
            for stop in (own for own in self._stop_tags if own in message["content"]):
                raise DataError(f"it holds {stop}, as if it had been through the template already")
        for turn in (n for n, message in enumerate(chat) if n and message["role"] == "assistant"):
            prompt, answer = self._answer(chat[: turn + 1])
            if prompt[: len(ids)] != ids:
                yield _shifted(ids, counts)
                counts = []
            ids = prompt + answer
            counts += [False] * (len(prompt) - len(counts)) + [True] * len(answer)
        yield _shifted(ids, counts)


def _shifted(ids: Sequence[int], counts: Sequence[bool]) -> tuple[Array, Array]:
    if not any(counts[1:]):
        raise DataError("its answer has no tokens")
    return np.array(ids[:-1], np.int32), np.where(counts, ids, UNCOUNTED)[1:].astype(np.int32)


def read_dialect(model: str, bundle: Bundle | None, file: Path | None, vocabulary: int) -> Dialect:
    """From the model's bundle, or from a tokenizer's file or another bundle."""
    given = file if bundle else None
    try:
        if file and file.suffix.lower() == SUFFIX and not (bundle and bundle.tokenizer()):
            model, bundle, file, given = str(file), None, None, None
            bundle = read_bundle(read_source(Path(model))[1])
        own = bundle.conventions() if bundle else Conventions()
        content = bundle.tokenizer() if bundle else None
    except ModelError as error:
        raise ModelError(f"{model}: {error}") from None
    if file and not content:
        beside = _conventions_in(file if file.is_dir() else file.parent)
        return Dialect(str(file), read_tokenizer(file), own if any(own) else beside, vocabulary)
    if not content:
        raise DataError(f"{model} has no tokenizer; give --tokenizer")
    origin = f"the tokenizer of {model}"
    dialect = Dialect(origin, tokenizer_of(content, origin), own, vocabulary)
    if given:
        other, some = read_dialect(model, None, given, vocabulary), range(0, vocabulary, 7)
        if other.decode(some) != dialect.decode(some):
            raise DataError(f"{given} differs from {origin}, which the runtime uses; leave it out")
    return dialect


def _conventions_in(folder: Path) -> Conventions:
    """As `transformers` saves them beside a tokenizer."""
    path, template = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    try:
        config = json.loads(read_text(path)) if path.is_file() else {}

        def token(name: str) -> Any:
            stated = config.get(name) or ""
            return stated["content"] if isinstance(stated, dict) else stated

        source = read_text(template) if template.is_file() else config.get("chat_template") or ""
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}["default"]
        start = token("bos_token") if config.get("add_bos_token") or "bos_token" in source else ()
        return Conventions(start, list(filter(None, [token("eos_token")])), source)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is damaged ({error!r:.80})") from None
