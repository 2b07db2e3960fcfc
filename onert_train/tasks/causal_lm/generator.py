"""Autoregressive text generation, streamed as the tokens are sampled."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...analysis.model_info import ModelInfo
from ...data.text.chat_format import ChatFormat, read_chat_format
from ...data.text.chats import get_tools, parse_messages
from ...errors import DataError
from ...messages import Notifier
from ...settings import Settings
from ..generation import Prompt, Sampling
from .runner import LogitsRunner, require_causal
from .signature import find_language_signature

# A continuation is decoded after this many of the prompt's tokens. Decoded alone, it could lose
# its leading space.
_DECODE_PREFIX_TOKENS = 4


class Generator:
    """The `TextGenerator` of a causal language model."""

    def __init__(
        self, model: ModelInfo, tokenizer: Path | ChatFormat | None, settings: Settings
    ) -> None:
        """Without a `tokenizer`, the one packed with the model (its bundle) is used."""
        state = model.state
        signature = find_language_signature(model)
        if not isinstance(tokenizer, ChatFormat):
            tokenizer = read_chat_format(state.name, state.bundle, tokenizer, signature.vocab_size)
        require_causal(state, signature, settings)
        self.cutoff_reason = ""
        self._chat_format = tokenizer
        self._context_length = signature.context_length
        self._runner = LogitsRunner(state, signature, settings)

    def warn_of_tokenizer(self, notifier: Notifier) -> None:
        self._chat_format.inspect(notifier)

    def generate(self, prompt: Prompt, sampling: Sampling, raw: bool = False) -> Iterator[str]:
        """Yield the answer in pieces. A `raw` prompt is continued without the chat template."""
        ids = self._encode_prompt(prompt, raw)
        continues_text = raw or not self._chat_format.has_template
        prefix = ids[-_DECODE_PREFIX_TOKENS:] if continues_text else []
        return self._decode_stream(prefix, self._sample_tokens(ids, sampling))

    def _encode_prompt(self, prompt: Prompt, raw: bool) -> list[int]:
        """Return the prompt's token ids, which must fit in the model's context."""
        if raw and not isinstance(prompt, str):
            raise DataError("a raw prompt must be a text, not a list of messages")
        try:
            if raw:
                ids = self._chat_format.encode_with_start(str(prompt))
            else:
                ids = self._chat_format.encode_prompt(parse_messages(prompt), get_tools(prompt))
        except DataError as error:
            raise DataError(f"the prompt: {error}") from None
        if not ids or len(ids) > self._context_length:
            raise DataError(
                f"the prompt has {len(ids):,} tokens, "
                f"but the model takes 1 to {self._context_length:,}"
            )
        return ids

    def _sample_tokens(self, prompt_ids: Sequence[int], sampling: Sampling) -> Iterator[int]:
        """Yield new tokens until a stop token, or until a limit that `cutoff_reason` then names."""
        ids = list(prompt_ids)
        rng = np.random.default_rng(sampling.seed)
        self.cutoff_reason = ""
        while len(ids) <= self._context_length and len(ids) - len(prompt_ids) < sampling.max_tokens:
            logits = self._runner.compute_logits(np.array(ids), len(ids) - 1)
            token = sampling.choose_token(logits, rng)
            if token in self._chat_format.stop_ids:
                return
            ids.append(token)
            yield token
        if len(ids) > self._context_length:
            self.cutoff_reason = f"the model's context of {self._context_length:,} tokens is full"
        else:
            self.cutoff_reason = "--max-tokens is reached"

    def _decode_stream(self, prefix: Sequence[int], tokens: Iterator[int]) -> Iterator[str]:
        """Yield the text that `tokens` add after `prefix`.

        A character may span several tokens, so text is held back while its last one is incomplete.
        """
        ids = list(prefix)
        text = self._chat_format.decode(ids)
        num_emitted = len(text)
        for token in tokens:
            ids.append(token)
            text = self._chat_format.decode(ids)
            if len(text) > num_emitted and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[num_emitted:]
                num_emitted = len(text)
        if len(text) > num_emitted:
            yield text[num_emitted:]
