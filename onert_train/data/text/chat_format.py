"""A language model's chat format: its tokenizer, chat template, and start and stop tokens.

A *bundle* is a LiteRT-LM file (.litertlm), which packs a model with its tokenizer and template.
`conventions` are the declared start and stop tokens and the template, any of which may be empty.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...circle.bundles import BUNDLE_SUFFIX, Bundle, ChatConfig, SpecialToken, read_bundle
from ...circle.loading import load_model_bytes
from ...errors import DataError, ModelError
from ...kernels.arrays import Array
from ...messages import Notifier
from ..text_files import read_text
from .chat_templates import (
    ChatTemplate,
    make_affix_template,
    make_jinja_template,
    make_plain_template,
)
from .chats import Message, Tools, get_tools
from .sequences import IGNORE_INDEX
from .tokenizer import Tokenizer, drop_lone_surrogates, parse_tokenizer, read_tokenizer

_END_OF_TURN_TOKENS = ("<|im_end|>", "<end_of_turn>", "<|eot_id|>", "<|end|>")
_END_OF_TEXT_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "[SEP]")
_BRACKETED = re.compile(r"[<\[].+[>\]]")

_OPEN_THINKING = "<think>"
_CLOSE_THINKING = "</think>"

# The sizes of a tokenizer and of its model's vocabulary may differ. Gemma's tokenizer has one token
# too many, and vocabularies are padded to round sizes.
MAX_SIZE_DIFFERENCE = 8
VOCABULARY_ALIGNMENT = 8
MIN_USED_FRACTION = 0.9  # A tokenizer that fills less of a padded vocabulary is refused.
USUAL_USED_FRACTION = 0.98  # One that fills less gets a warning.

_COMPARISON_STRIDE = 7  # Two tokenizers are compared at every so many token ids.


class ChatFormat:
    """A converter between texts or chats and the token ids of one language model."""

    start_ids: list[int]  # The tokens that begin every sequence.
    stop_ids: list[int]  # The tokens at any of which generation stops.
    end_ids: list[int]  # The token that ends a plain text, or none.

    def __init__(
        self,
        origin: str,
        tokenizer: Tokenizer,
        conventions: ChatConfig,
        vocabulary_size: int,
        is_for_litert_lm: bool = False,
    ) -> None:
        """`is_for_litert_lm` says to encode chats as that runtime does, and not as transformers.

        LiteRT-LM leaves a template's `bos_token` and `eos_token` empty, and sends the start token
        before every chat, even if the template spells it out too.
        """
        self._is_for_litert_lm = is_for_litert_lm
        assert tokenizer.codec is not None
        self.origin = origin
        self._codec = tokenizer.codec
        self._conventions = conventions
        self._tokenizer_size = tokenizer.size
        self._vocabulary_size = vocabulary_size
        sizes_match = abs(tokenizer.size - vocabulary_size) <= MAX_SIZE_DIFFERENCE
        if not sizes_match and not self._is_padded_vocabulary(MIN_USED_FRACTION):
            raise DataError(
                f"{self._describe_sizes()}; give the --tokenizer that it was trained with"
            )
        self.start_ids = self._find_start_tokens(tokenizer)
        special_tokens = self._codec.special_tokens
        end_ids = [special_tokens[name] for name in _END_OF_TEXT_TOKENS if name in special_tokens]
        self.stop_ids = self._find_stop_tokens() or end_ids
        self.end_ids = ([token for token in end_ids if token in self.stop_ids] or self.stop_ids)[:1]
        self._stop_texts = [
            name
            for name, token in special_tokens.items()
            if token in self.stop_ids and _BRACKETED.fullmatch(name)
        ]

    def _is_padded_vocabulary(self, min_used_fraction: float) -> bool:
        """Return whether padding explains why the model has more tokens than the tokenizer."""
        is_aligned = self._vocabulary_size % VOCABULARY_ALIGNMENT == 0
        return is_aligned and min_used_fraction <= self._tokenizer_size / self._vocabulary_size < 1

    def _describe_sizes(self) -> str:
        return (
            f"{self.origin} has {self._tokenizer_size:,} tokens, but the model knows "
            f"{self._vocabulary_size:,}"
        )

    def _find_start_tokens(self, tokenizer: Tokenizer) -> list[int]:
        """Return the declared start token, or else what the tokenizer puts before every text."""
        declared = self._resolve_token(self._conventions.start_token)
        if self._conventions.start_token or self._is_for_litert_lm:
            return declared
        (empty_text,) = tokenizer.encode([""])
        return list(empty_text[: len(empty_text) - tokenizer.num_suffix_tokens])

    def _find_stop_tokens(self) -> list[int]:
        """Return the declared stop tokens, and the usual end-of-turn tokens in the template."""
        special_tokens = self._codec.special_tokens
        bracketed = {token for name, token in special_tokens.items() if _BRACKETED.fullmatch(name)}
        stops: set[int] = set()
        for stop in self._conventions.stop_tokens:
            ids = self._resolve_token(stop)
            # Exporters also declare stops such as ".<eos>". Of those, keep only the special token.
            stops.update(ids if len(ids) == 1 else bracketed.intersection(ids))
        for name in _END_OF_TURN_TOKENS:
            if name in special_tokens and name in self._conventions.template:
                stops.add(special_tokens[name])
        return sorted(stops)

    def _resolve_token(self, token: SpecialToken) -> list[int]:
        """Return the ids of a start or stop token that is declared as text or as ids."""
        ids = self.encode(token) if isinstance(token, str) else list(token)
        limit = min(self._tokenizer_size, self._vocabulary_size)
        if not all(0 <= token_id < limit for token_id in ids):
            raise DataError(
                f"{self.origin} has the start or stop token {ids}, which the model lacks"
            )
        return ids

    def inspect(self, notifier: Notifier) -> None:
        """Warn if the tokenizer is smaller than the usual padding of a vocabulary explains."""
        is_smaller = self._tokenizer_size < self._vocabulary_size
        if is_smaller and not self._is_padded_vocabulary(USUAL_USED_FRACTION):
            sizes = self._describe_sizes()
            notifier.warn(f"{sizes}. Check that it was trained with this tokenizer.")

    def encode(self, text: str) -> list[int]:
        """Return a text's token ids, without adding a start or end token."""
        ids = self._codec.encode(drop_lone_surrogates(text))
        if max(ids, default=0) >= self._vocabulary_size:
            raise DataError(f"it has the token '{self.decode([max(ids)])}', which the model lacks")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, skipping those that only pad the vocabulary."""
        return self._codec.decode([token for token in ids if token < self._tokenizer_size])

    @property
    def has_template(self) -> bool:
        return bool(self._conventions.template or self._conventions.role_affixes)

    @cached_property
    def _template(self) -> ChatTemplate:
        names = {token: name for name, token in self._codec.special_tokens.items()}
        start_text = "".join(names.get(token, "") for token in self.start_ids)
        end_text = "".join(names.get(token, "") for token in self.end_ids)
        if self._conventions.template:
            variables = ("", "") if self._is_for_litert_lm else (start_text, end_text)
            try:
                return make_jinja_template(self._conventions.template, *variables)
            except ModelError as error:
                raise ModelError(f"{self.origin}: {error}") from None
        if self._conventions.role_affixes:
            return make_affix_template(self._conventions.role_affixes)
        return make_plain_template(end_text)

    def encode_with_start(self, text: str) -> list[int]:
        """Return a text's ids with the start token once, whether or not the text spells it out."""
        ids = self.encode(text)
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def _encode_rendered(self, text: str) -> list[int]:
        """Return the ids that the runtime sends for the beginning of a rendered chat."""
        if self._is_for_litert_lm and self.has_template:
            return self.start_ids + self.encode(text)
        return self.encode_with_start(text)

    def encode_prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """Return the ids of a chat and of the opening of the assistant's next answer."""
        self._require_tools_rendered(messages, tools, "leave them out")
        return self._encode_rendered(self._template(messages, tools, True))

    def _require_tools_rendered(
        self, messages: Sequence[Message], tools: Tools, advice: str
    ) -> None:
        if tools and self._template(messages, tools, False) == self._template(messages, (), False):
            raise DataError(
                "it has tools, but the chat template does not use any. Describe them in a system "
                f"message instead, or {advice}"
            )

    def encode_chat(self, chat: Sequence[Message]) -> Iterator[tuple[Array, Array]]:
        """Yield a chat as input ids and next-token targets, in which only the answers count.

        A chat is one sequence, unless the template rewrites earlier turns when a new one is added.
        """
        if self.has_template:
            self._require_not_rendered(chat)
        tools = get_tools(chat)
        self._require_tools_rendered(chat, tools, "give --ignore-column tools")
        ids: list[int] = []
        is_answer: list[bool] = []
        for turn in range(1, len(chat)):
            if chat[turn]["role"] != "assistant":
                continue
            prompt, answer = self._encode_last_turn(chat[: turn + 1], tools)
            if prompt[: len(ids)] != ids:
                yield _make_training_pair(ids, is_answer)
                is_answer = []
            ids = prompt + answer
            is_answer += [False] * (len(prompt) - len(is_answer)) + [True] * len(answer)
        yield _make_training_pair(ids, is_answer)

    def _require_not_rendered(self, chat: Sequence[Message]) -> None:
        """Refuse a prompt that contains a stop token, a sign that the template was applied."""
        prompts = [message["content"] for message in chat if message["role"] != "assistant"]
        for prompt in prompts:
            for stop in self._stop_texts:
                if stop in prompt:
                    raise DataError(
                        f"it holds {stop}, as if it had been through the template already"
                    )

    def _encode_last_turn(
        self, messages: Sequence[Message], tools: Tools
    ) -> tuple[list[int], list[int]]:
        """Return the ids of the prompt for the last message, and of its answer and stop token."""
        content = messages[-1]["content"]
        prompt_text = self._template(messages[:-1], tools, True)  # With the answer's opening.
        full_text = self._template(messages, tools, False)
        answer_text = _extract_answer(prompt_text, full_text, messages[-1])
        prompt = self._encode_rendered(prompt_text)
        joined = self._encode_rendered(prompt_text + answer_text)
        if joined[: len(prompt)] == prompt:
            answer = joined[len(prompt) :]
        else:  # A token spans the boundary, but at inference the prompt is tokenized alone.
            answer = self.encode(answer_text)
        stop_position = next((i for i, token in enumerate(answer) if token in self.stop_ids), None)
        if stop_position is None:
            return prompt, answer + self.end_ids
        if stop_position == 0 and not content.strip():
            raise DataError("the chat template leaves its answer empty, as some do with tool calls")
        stop_text = self.decode([answer[stop_position]])
        if stop_text and content.partition(stop_text)[2].strip():
            raise DataError(f"its answer continues after {stop_text}, where the model would stop")
        return prompt, answer[: stop_position + 1]


def _extract_answer(prompt_text: str, full_text: str, message: Message) -> str:
    """Return the text that a model should generate after the prompt, with the turn's ending.

    `full_text` is the chat with the answer. A template for a reasoning model may open the prompt's
    answer with <think>, and leave that part out of finished turns.
    """
    content = str(message["content"])
    opens_thinking = prompt_text.rstrip().endswith(_OPEN_THINKING)
    if full_text.startswith(prompt_text):
        answer = full_text[len(prompt_text) :]
    else:
        # What follows the last words of the answer is the template's end of a turn.
        last_words = content.rpartition(_CLOSE_THINKING)[2].strip()
        ending = (
            full_text.rpartition(last_words)[2] if last_words and last_words in full_text else ""
        )
        answer = content.rstrip() + ending if ending else content
        opening = prompt_text.rstrip().removesuffix(_OPEN_THINKING)
        if not content.strip() and opens_thinking and full_text.startswith(opening):
            answer = full_text[len(opening) :]  # The answer consists of tool calls.
    if not opens_thinking:
        return answer
    if answer.lstrip().startswith(_OPEN_THINKING):
        answer = answer.lstrip().removeprefix(_OPEN_THINKING)
        if prompt_text.endswith("\n"):
            answer = answer.removeprefix("\n")
    if _CLOSE_THINKING not in answer:
        reasoning = str(message.get("reasoning_content", "")).strip()
        answer = f"{reasoning}\n{_CLOSE_THINKING}\n\n{answer.lstrip()}"
    return answer


def _make_training_pair(ids: Sequence[int], is_answer: Sequence[bool]) -> tuple[Array, Array]:
    """Return input ids, and as their targets the next tokens that belong to an answer."""
    if not any(is_answer[1:]):
        raise DataError("its answer has no tokens")
    return np.array(ids[:-1], np.int32), np.where(is_answer, ids, IGNORE_INDEX)[1:].astype(np.int32)


def read_chat_format(
    model_name: str, bundle: Bundle | None, tokenizer_path: Path | None, vocabulary_size: int
) -> ChatFormat:
    """Load a model's chat format from its LiteRT-LM bundle, or else from `--tokenizer`.

    `tokenizer_path` is a tokenizer file, a folder that `transformers` saved, or another bundle.
    """
    conventions, embedded_tokenizer = _unpack_bundle(model_name, bundle)
    if embedded_tokenizer:
        origin = f"the tokenizer of {model_name}"
        tokenizer = parse_tokenizer(embedded_tokenizer, origin)
        chat_format = ChatFormat(origin, tokenizer, conventions, vocabulary_size, True)
        if tokenizer_path:
            _require_same_tokenizer(chat_format, tokenizer_path, vocabulary_size)
        return chat_format
    if not tokenizer_path:
        raise DataError(f"{model_name} has no tokenizer; give --tokenizer")
    if tokenizer_path.suffix.lower() == BUNDLE_SUFFIX:
        other_bundle = _load_bundle(tokenizer_path)
        return read_chat_format(str(tokenizer_path), other_bundle, None, vocabulary_size)
    folder = tokenizer_path if tokenizer_path.is_dir() else tokenizer_path.parent
    saved_conventions = _read_tokenizer_config(folder)
    is_from_bundle = any(conventions)
    if not is_from_bundle:
        conventions = saved_conventions
    return ChatFormat(
        str(tokenizer_path),
        read_tokenizer(tokenizer_path),
        conventions,
        vocabulary_size,
        is_from_bundle,
    )


def _load_bundle(path: Path) -> Bundle | None:
    try:
        return read_bundle(load_model_bytes(path)[1])
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def _unpack_bundle(name: str, bundle: Bundle | None) -> tuple[ChatConfig, bytes | None]:
    """Return a bundle's special tokens and template, and its tokenizer file if it has one."""
    if not bundle:
        return ChatConfig(), None
    try:
        return bundle.read_chat_config(), bundle.read_tokenizer()
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None


def _require_same_tokenizer(chat_format: ChatFormat, path: Path, vocabulary_size: int) -> None:
    """Refuse a `--tokenizer` that differs from the one in the model's bundle."""
    other = read_chat_format(str(path), None, path, vocabulary_size)
    ids = range(0, vocabulary_size, _COMPARISON_STRIDE)
    if other.decode(ids) != chat_format.decode(ids):
        raise DataError(
            f"{path} differs from {chat_format.origin}, which the runtime uses; leave it out"
        )


def _read_tokenizer_config(folder: Path) -> ChatConfig:
    """Read the special tokens and chat template that `transformers` saves beside a tokenizer."""
    config_path = folder / "tokenizer_config.json"
    template_path = folder / "chat_template.jinja"
    try:
        config = json.loads(read_text(config_path)) if config_path.is_file() else {}
        if template_path.is_file():
            template = read_text(template_path)
        else:
            template = config.get("chat_template") or ""
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}["default"]
        uses_start_token = config.get("add_bos_token") or "bos_token" in template
        start = _get_token_text(config, "bos_token") if uses_start_token else ()
        end = _get_token_text(config, "eos_token")
        return ChatConfig(start, [end] if end else [], template)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{config_path} is damaged ({error!r:.80})") from None


def _get_token_text(config: Mapping[str, Any], key: str) -> Any:
    """Return a special token, which is saved as a string or as an object with a "content"."""
    token = config.get(key) or ""
    return token["content"] if isinstance(token, dict) else token
