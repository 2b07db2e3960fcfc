"""Tokenizers, from a tokenizer.json, a SentencePiece model, or a vocabulary file."""

import json
import re
import string
from array import array
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...circle.dataset_metadata import TokenizerFile
from ...circle.metadata_reader import Vocabulary
from ...errors import DataError, ModelError, import_extra
from ...kernels.arrays import Array, blocks
from ..columns import translate_read_errors

_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|endoftext|>")
_CAPITALIZED_WORD = re.compile("[A-Z][a-z]")
_SPECIAL_PIECE = re.compile(r"<(?!0x).{1,40}>")  # Pieces such as <0x0A> are plain bytes.
_TEXTS_PER_CALL = 256
LIBRARY_BYTES = 24 << 20  # The memory that a tokenizer's library and Jinja never give back.
_BYTES_PER_WORD = 200  # Of a vocabulary that is a Python dictionary.


# MediaPipe and the Task Library lower-case only these letters, and split BERT's input at these
# characters: ASCII's spaces and symbols, all punctuation, and Chinese characters.
_ASCII_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_MEDIAPIPE_SPACES = r"[\t\n\f\r ]+"
_MEDIAPIPE_SINGLES = (
    r"[!-/:-@\[-`{-~\p{P}\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}"
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2CEAF}\x{2F800}-\x{2FA1F}]"
)


class TokenCodec(NamedTuple):
    """Conversions between a text and its ids, which add no special tokens around the text."""

    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    special_tokens: Mapping[str, int]


class Tokenizer(NamedTuple):
    """A tokenizer of any kind. `encode` adds its special tokens, such as [CLS] and [SEP]."""

    encode: Callable[[Sequence[str]], Sequence[Sequence[int]]]
    size: int  # The number of tokens in its vocabulary.
    padding: int  # The id of its padding token.
    num_suffix_tokens: int = 0  # The special tokens after a text, which truncation keeps.
    codec: TokenCodec | None = None  # Language models need it.
    unknown: int | None = None  # The id of words that it does not know, if it has one.

    @property
    def resident_bytes(self) -> int:
        """The memory that stays in use after the texts are encoded."""
        return LIBRARY_BYTES if self.codec else _BYTES_PER_WORD * self.size

    def encode_truncated(self, texts: Sequence[str], max_tokens: int) -> tuple[Array, Array]:
        """Return the texts' ids end to end, each cut to `max_tokens`, and their uncut lengths."""
        all_ids = array("i")
        lengths = array("i")
        for block in blocks(len(texts), _TEXTS_PER_CALL):
            for ids in self.encode(list(map(drop_lone_surrogates, texts[block]))):
                lengths.append(len(ids))
                if len(ids) > max_tokens:
                    suffix = ids[len(ids) - self.num_suffix_tokens :]
                    ids = [*ids[: max(0, max_tokens - self.num_suffix_tokens)], *suffix]
                all_ids.extend(ids[:max_tokens])
        return np.asarray(all_ids), np.asarray(lengths)


def drop_lone_surrogates(text: str) -> str:
    """Remove the halves of emojis that JSON can hold, and that tokenizers cannot encode."""
    return text.encode(errors="ignore").decode()


def read_tokenizer_file(path: Path) -> TokenizerFile:
    """Read the bytes of a tokenizer file, or of the tokenizer.json in a folder."""
    if path.is_dir():
        path = path / "tokenizer.json"
    with translate_read_errors(path):
        return TokenizerFile(path.name, path.read_bytes())


def read_tokenizer(path: Path) -> Tokenizer:
    return parse_tokenizer(read_tokenizer_file(path).content, str(path))


def parse_tokenizer(content: bytes, origin: str) -> Tokenizer:
    """Parse a tokenizer.json, a SentencePiece model, or BERT's vocabulary if `origin` is a .txt."""
    try:
        if origin.lower().endswith(".txt"):
            tokens = _split_lines(content)
            is_cased = any(map(_CAPITALIZED_WORD.match, tokens))
            normalizer = {
                "type": "BertNormalizer",
                "lowercase": not is_cased,
                "strip_accents": not is_cased,
                "clean_text": True,
                "handle_chinese_chars": True,
            }
            return _make_wordpiece(tokens, normalizer, {"type": "BertPreTokenizer"})
        if content.lstrip().startswith(b"{"):
            return _make_hugging_face(json.loads(content))
        return _make_sentencepiece(content)
    except (ValueError, RuntimeError, KeyError, TypeError) as error:
        raise DataError(
            f"{origin} is no tokenizer.json, SentencePiece model or BERT vocabulary ({error!s:.80})"
        ) from None


def load_metadata_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """Return the tokenizer in a model's metadata, as MediaPipe and the Task Library run it."""
    try:
        if vocabulary.kind == "sentencepiece":
            return _lower_ascii(_make_sentencepiece(vocabulary.content))
        lines = _split_lines(vocabulary.content)
        if vocabulary.kind == "bert":
            splits = [
                {"type": "Split", "pattern": {"Regex": regex}, "behavior": action, "invert": False}
                for regex, action in (
                    (_MEDIAPIPE_SPACES, "Removed"),
                    (_MEDIAPIPE_SINGLES, "Isolated"),
                )
            ]
            pre_tokenizer = {"type": "Sequence", "pretokenizers": splits}
            return _lower_ascii(_make_wordpiece(lines, None, pre_tokenizer))
        entries = (line.split() for line in lines if line.strip())
        ids = {entry[0]: int(entry[-1]) for entry in entries}
        return _make_regex_tokenizer(ids, vocabulary.pattern)
    except (ValueError, RuntimeError, KeyError, re.error) as error:
        raise ModelError(f"the tokenizer in the model's metadata is damaged ({error})") from None


def _lower_ascii(cased: Tokenizer) -> Tokenizer:
    """Return a tokenizer that first turns the letters A to Z into lower case."""

    def encode(texts: Sequence[str]) -> Sequence[Sequence[int]]:
        return cased.encode([text.translate(_ASCII_LOWER_CASE) for text in texts])

    return cased._replace(encode=encode)


def _split_lines(content: bytes) -> list[str]:
    """Split before decoding, since Unicode's other line breaks are tokens in some vocabularies."""
    return [line.decode("utf-8-sig", "replace") for line in content.splitlines()]


def _make_hugging_face(definition: Mapping[str, Any]) -> Tokenizer:
    """Return the tokenizer that the contents of a tokenizer.json define."""
    library = import_extra("tokenizers", "text", "This tokenizer")
    unpadded = dict(definition, truncation=None, padding=None)
    try:
        tokenizer = library.Tokenizer.from_str(json.dumps(unpadded))
    except Exception as error:  # Before version 1.0, the library raises no finer class.
        raise ValueError(error) from None
    if hasattr(tokenizer, "compile"):  # From version 1.0 on.
        tokenizer = tokenizer.compile()

    ids = definition["model"]["vocab"]
    if not isinstance(ids, dict):  # A Unigram model lists its tokens with their scores.
        ids = {token: index for index, (token, _) in enumerate(ids)}
    special_tokens = {token["content"]: token["id"] for token in definition.get("added_tokens", ())}
    ids = ids | special_tokens
    usual_pad_id = next((ids[token] for token in _PAD_TOKENS if token in ids), 0)
    pad_id = (definition.get("padding") or {}).get("pad_id", usual_pad_id)
    return Tokenizer(
        encode=lambda texts: [list(tokenizer.encode(text).ids) for text in texts],
        size=max(ids.values()) + 1,
        padding=int(pad_id or 0),
        # The tokens that end both "" and "a" are the special ones, such as [SEP].
        num_suffix_tokens=_count_common_suffix(tokenizer.encode("").ids, tokenizer.encode("a").ids),
        codec=TokenCodec(
            encode=lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids),
            decode=lambda ids: str(tokenizer.decode(list(ids), skip_special_tokens=False)),
            special_tokens=special_tokens,
        ),
        unknown=ids.get(definition["model"].get("unk_token"), definition["model"].get("unk_id")),
    )


def _count_common_suffix(first: Sequence[int], second: Sequence[int]) -> int:
    count = 0
    for a, b in zip(reversed(list(first)), reversed(list(second)), strict=False):
        if a != b:
            break
        count += 1
    return count


def _make_wordpiece(
    tokens: Sequence[str], normalizer: Mapping[str, Any] | None, pre_tokenizer: Mapping[str, Any]
) -> Tokenizer:
    """Return BERT's WordPiece tokenizer. The last two arguments are as in a tokenizer.json."""
    ids = {token: index for index, token in enumerate(tokens)}
    if "[UNK]" not in ids:
        raise KeyError("[UNK]")
    definition = {
        "version": "1.0",
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", ids["[CLS]"]],
            "sep": ["[SEP]", ids["[SEP]"]],
        },
        "model": {
            "type": "WordPiece",
            "max_input_chars_per_word": 100,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "vocab": ids,
        },
    }
    return _make_hugging_face(definition)


def _make_sentencepiece(content: bytes) -> Tokenizer:
    """Return a SentencePiece tokenizer, which adds [CLS] and [SEP] if its vocabulary has them."""
    model = import_extra("sentencepiece", "text", "This tokenizer").SentencePieceProcessor()
    model.load_from_serialized_proto(content)
    prefix = [] if model["[CLS]"] == model.unk_id() else [model["[CLS]"]]
    suffix = [] if model["[SEP]"] == model.unk_id() else [model["[SEP]"]]
    return Tokenizer(
        encode=lambda texts: [[*prefix, *model.encode(text), *suffix] for text in texts],
        size=len(model),
        padding=max(model.pad_id(), 0),
        num_suffix_tokens=len(suffix),
        codec=_make_sentencepiece_codec(model),
        unknown=model.unk_id(),
    )


def _make_sentencepiece_codec(model: Any) -> TokenCodec:
    """Return a codec that recognises control tokens, which SentencePiece would split into text."""
    pieces = model.id_to_piece(list(range(len(model))))
    special_tokens = {
        piece: index for index, piece in enumerate(pieces) if _SPECIAL_PIECE.fullmatch(piece)
    }
    controls = [piece for piece, index in special_tokens.items() if model.is_control(index)]
    never_matches = "(?!)"
    control_pattern = re.compile(f"({'|'.join(map(re.escape, controls)) or never_matches})")

    def encode(text: str) -> list[int]:
        ids: list[int] = []
        for position, part in enumerate(control_pattern.split(text)):
            is_control = position % 2 == 1  # `split` alternates between text and matches.
            ids += [special_tokens[part]] if is_control else model.encode(part)
        return ids

    return TokenCodec(encode, lambda ids: str(model.decode(list(ids))), special_tokens)


def _make_regex_tokenizer(ids: Mapping[str, int], delimiter_pattern: str) -> Tokenizer:
    """Return a tokenizer that splits a text at a regular expression and looks each word up."""
    delimiter = re.compile(delimiter_pattern, re.ASCII)
    unknown_id = ids.get("<UNKNOWN>", 0)
    prefix = [ids["<START>"]] if "<START>" in ids else []

    def encode(text: str) -> list[int]:
        words = delimiter.split(text)[:: delimiter.groups + 1]  # Skips the captured groups.
        return prefix + [ids.get(word, unknown_id) for word in words if word]

    return Tokenizer(
        encode=lambda texts: list(map(encode, texts)),
        size=max(ids.values()) + 1,
        padding=ids.get("<PAD>", 0),
        unknown=unknown_id,
    )
