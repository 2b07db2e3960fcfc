"""From texts to token ids, with a tokenizer's file or with the vocabulary in a model."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..circle.description import Vocabulary
from ..errors import DataError, ModelError, import_extra
from ..kernels.arrays import Array, blocks
from .columns import reading

_PADDING = ("[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|endoftext|>")


class Speller(NamedTuple):
    """Between texts and ids, without the marks that a tokenizer puts around a text."""

    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    marks: Mapping[str, int]  # The special tokens.


class Tokenizer(NamedTuple):
    encode: Callable[[Sequence[str]], Sequence[Sequence[int]]]
    size: int  # Of its vocabulary.
    padding: int
    closing: int = 0  # The marks at a text's end, which stay when it is cut.
    speller: Speller | None = None

    def rows(self, texts: Sequence[str], length: int) -> tuple[Array, Array]:
        """The ids at that length, and each text's own length."""
        ids, lengths = np.full((len(texts), length), self.padding, np.int32), []
        for block in blocks(len(texts), 256):
            whole = list(map(well_formed, texts[block]))
            for row, own in zip(ids[block], self.encode(whole), strict=True):
                lengths.append(len(own))
                if len(own) > length:
                    own = [*own[: max(0, length - self.closing)], *own[len(own) - self.closing :]]
                row[: len(own)] = own[:length]
        return ids, np.array(lengths)


def well_formed(text: str) -> str:
    """Without the halves of emojis that JSON can hold."""
    return text.encode(errors="ignore").decode()


def read_tokenizer(path: Path) -> Tokenizer:
    path = path / "tokenizer.json" if path.is_dir() else path
    with reading(path):
        return tokenizer_of(path.read_bytes(), str(path))


def tokenizer_of(content: bytes, origin: str) -> Tokenizer:
    try:
        if origin.lower().endswith(".txt"):
            words = _lines(content)
            return _word_pieces(words, not any(map(re.compile("[A-Z][a-z]").match, words)), True)
        if content.lstrip().startswith(b"{"):
            return _of_library(json.loads(content))
        return _sentence_pieces(content)
    except (ValueError, RuntimeError, KeyError, TypeError) as error:
        raise DataError(
            f"{origin} is no tokenizer.json, SentencePiece model or BERT vocabulary ({error!s:.80})"
        ) from None


def tokenizer_in(vocabulary: Vocabulary) -> Tokenizer:
    """As MediaPipe and the Task Library run it."""
    try:
        if vocabulary.kind == "sentencepiece":
            pieces = _sentence_pieces(vocabulary.content)
            return pieces._replace(encode=lambda texts: pieces.encode([t.lower() for t in texts]))
        lines = _lines(vocabulary.content)
        if vocabulary.kind == "bert":
            return _word_pieces(lines, True, False)
        pairs = (line.split() for line in lines if line.strip())
        return _words({pair[0]: int(pair[-1]) for pair in pairs}, vocabulary.pattern)
    except (ValueError, RuntimeError, KeyError, re.error) as error:
        raise ModelError(f"the tokenizer in the model's metadata is damaged ({error})") from None


def _lines(content: bytes) -> list[str]:
    """Split as bytes, since Unicode's further line breaks are tokens in some vocabularies."""
    return [line.decode("utf-8-sig", "replace") for line in content.splitlines()]


def _of_library(definition: Mapping[str, Any]) -> Tokenizer:
    """`definition` is what a tokenizer.json holds."""
    library, plain = import_extra("tokenizers", "text", "This tokenizer"), dict(definition)
    stated, plain["truncation"], plain["padding"] = plain.get("padding") or {}, None, None
    try:
        tokenizer = library.Tokenizer.from_str(json.dumps(plain))
    except Exception as error:  # Before 1.0 it raises no finer class.
        raise ValueError(error) from None
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
    words = plain["model"]["vocab"]
    ids = words if isinstance(words, dict) else {word: i for i, (word, _) in enumerate(words)}
    ids = ids | {token["content"]: token["id"] for token in plain.get("added_tokens", ())}
    padding = stated.get("pad_id", next((ids[word] for word in _PADDING if word in ids), 0))
    marks, marked = (list(tokenizer.encode(text).ids) for text in ("", "a"))
    closing = len(list(takewhile(bool, map(eq, marks[::-1], marked[::-1]))))
    speller = Speller(
        lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids),
        lambda ids: str(tokenizer.decode(list(ids), skip_special_tokens=False)),
        {token["content"]: token["id"] for token in plain.get("added_tokens", ())},
    )
    return Tokenizer(
        lambda texts: [list(tokenizer.encode(text).ids) for text in texts],
        max(ids.values()) + 1,
        int(padding or 0),
        closing,
        speller,
    )


def _word_pieces(words: Sequence[str], lowers: bool, strips_accents: bool) -> Tokenizer:
    ids = {word: index for index, word in enumerate(words)}
    _, first, last = ([word, ids[word]] for word in ("[UNK]", "[CLS]", "[SEP]"))
    normalizer = {"lowercase": lowers, "strip_accents": lowers and strips_accents}
    normalizer |= {"clean_text": True, "handle_chinese_chars": True}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "vocab": ids}
    return _of_library(
        {
            "version": "1.0",
            "normalizer": {"type": "BertNormalizer", **normalizer},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "cls": first, "sep": last},
            "model": {"type": "WordPiece", "max_input_chars_per_word": 100, **model},
        }
    )


def _sentence_pieces(content: bytes) -> Tokenizer:
    model = import_extra("sentencepiece", "text", "This tokenizer").SentencePieceProcessor()
    model.load_from_serialized_proto(content)
    first, last = ([model[mark]] * (model[mark] != model.unk_id()) for mark in ("[CLS]", "[SEP]"))
    return Tokenizer(
        lambda texts: [[*first, *model.encode(text), *last] for text in texts],
        len(model),
        max(model.pad_id(), 0),
        len(last),
        _piece_speller(model),
    )


def _piece_speller(model: Any) -> Speller:
    """SentencePiece itself would spell a control token out."""
    pieces = model.id_to_piece(list(range(len(model))))
    marks = {piece: i for i, piece in enumerate(pieces) if re.fullmatch(r"<(?!0x).{1,40}>", piece)}
    controls = [re.escape(piece) for piece, index in marks.items() if model.is_control(index)]
    between = re.compile(f"({'|'.join(controls) or '(?!)'})")

    def encode(text: str) -> list[int]:
        parts = enumerate(between.split(text))
        return [i for n, part in parts for i in ([marks[part]] if n % 2 else model.encode(part))]

    return Speller(encode, lambda ids: str(model.decode(list(ids))), marks)


def _words(ids: Mapping[str, int], pattern: str) -> Tokenizer:
    between, unknown = re.compile(pattern, re.ASCII), ids.get("<UNKNOWN>", 0)
    first = [ids["<START>"]] if "<START>" in ids else []

    def encode(text: str) -> list[int]:
        words = between.split(text)[:: between.groups + 1]
        return first + [ids.get(word, unknown) for word in words if word]

    size = max(ids.values()) + 1
    return Tokenizer(lambda texts: list(map(encode, texts)), size, ids.get("<PAD>", 0))
