"""Turns texts, chats or arrays of token ids into sequences with next-token targets."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ...data.columns import Column, make_integer_constraint
from ...data.dataset import Dataset
from ...data.text.chat_format import ChatFormat
from ...data.text.corpus import Corpus, make_corpus
from ...data.text.labelled_texts import TextColumn
from ...data.text.sequences import IGNORE_INDEX, SequenceColumn
from ...data.text.tokenizer import LIBRARY_BYTES
from ...errors import DataError
from ...graph.ir import format_shape
from ...kernels.arrays import Array, blocks
from ...random_streams import Stream
from .signature import LanguageSignature

_DEFAULT_SEQUENCE_LENGTH = 256
_SMOKE_SEQUENCE_LENGTH = 16
_MIN_TARGET_ID = -100  # PyTorch's `ignore_index`. No negative target counts in the loss.
# Text is tokenized in chunks, because a tokenizer needs a hundred times the text's size in memory.
_CHUNK_CHARACTERS = 1 << 16
_CHUNK_BOUNDARY = re.compile(r"(?<=\w) (?=\w)|(?<=\S\n)(?=\w)")  # No token spans such a place.

_TokenSequence = tuple[Array, Array]
"""The input ids of one sequence, and the target at each position."""


def find_corpus(dataset: Dataset) -> Corpus | None:
    """Return the dataset's texts and chats, or None if its input is not text.

    A column of texts with a column of targets is read as prompts and their completions.
    """
    inputs = dataset.inputs[0].column if dataset.inputs else None
    if not isinstance(inputs, TextColumn):
        return inputs if isinstance(inputs, Corpus) else None
    if not dataset.targets:
        return make_corpus(inputs.texts, inputs.origin)
    answers = dataset.targets[0].column
    if answers.shape != inputs.shape:
        raise DataError(
            f"{inputs.origin} has {len(inputs)} prompts and needs an answer for each, but "
            f"{answers.origin} has the shape {format_shape(answers.shape)}"
        )
    pairs = zip(inputs.texts, answers.read_all().tolist(), strict=True)
    records = ({"prompt": prompt, "completion": answer} for prompt, answer in pairs)
    return make_corpus(records, inputs.origin)


def tokenize_dataset(
    dataset: Dataset,
    signature: LanguageSignature,
    load_chat_format: Callable[[], ChatFormat],
    sequence_length: int | None,
    ignore_label: int | None,
) -> SequenceColumn:
    """Return the dataset as token sequences. The tokenizer is loaded only if there is text.

    `sequence_length` is the length to which plain text is packed, and the limit for a chat. The
    dataset's own option takes precedence.
    """
    sequence_length = dataset.options.sequence_length or sequence_length
    if sequence_length and sequence_length > signature.context_length:
        raise DataError(
            f"--sequence-length is {sequence_length:,}, "
            f"but the model takes {signature.context_length:,} tokens"
        )
    if corpus := find_corpus(dataset):
        chat_format = load_chat_format()
        return _tokenize_corpus(corpus, chat_format, signature.context_length, sequence_length)
    if len(dataset.inputs) != 1 or len(dataset.targets) > 1 or dataset.fetch:
        raise DataError("a language model learns from texts, chats, or one array of token ids")
    targets = dataset.targets[0].column if dataset.targets else None
    return _read_id_sequences(dataset.inputs[0].column, targets, signature, ignore_label)


def _tokenize_corpus(
    corpus: Corpus, chat_format: ChatFormat, context_length: int, sequence_length: int | None
) -> SequenceColumn:
    """Return the sequences of the chats, followed by the plain texts packed to one length."""
    chat_rows = array("q")  # For each sequence that is from a chat, that chat's row.
    text_ids = array("i")
    packed_length = sequence_length or min(_DEFAULT_SEQUENCE_LENGTH, context_length)

    def iterate_sequences() -> Iterator[_TokenSequence]:
        for row, document in enumerate(corpus.documents):
            try:
                if isinstance(document, str):
                    text_ids.frombytes(_tokenize_text(document, chat_format).tobytes())
                    continue
                for ids, targets in chat_format.encode_chat(document):
                    _require_chat_fits(len(ids), context_length, sequence_length)
                    chat_rows.append(row)
                    yield ids, targets
            except DataError as error:
                raise DataError(f"{corpus.locate(row)}: {error}") from None
        yield from _pack_sequences(np.asarray(text_ids), chat_format.start_ids, packed_length)

    locate = partial(_locate_sequence, corpus, chat_rows)
    column = SequenceColumn(iterate_sequences(), corpus.origin, locate)
    column.sample_rows = None if text_ids else np.asarray(chat_rows)
    column.has_answers = bool(chat_rows)
    # Plain text is tokenized into one stream first, which is then cut into sequences.
    stream_bytes = text_ids.itemsize * len(text_ids)
    column.resident_bytes += LIBRARY_BYTES + corpus.resident_bytes + stream_bytes
    column.paths = corpus.paths
    column.notes = _describe_tokenization(column, chat_format, packed_length)
    return column


def _locate_sequence(corpus: Corpus, chat_rows: Sequence[int], row: int) -> str:
    if row < len(chat_rows):
        return corpus.locate(chat_rows[row])
    return f"{corpus.origin}, sequence {row - len(chat_rows) + 1}"


def _require_chat_fits(num_inputs: int, context_length: int, sequence_length: int | None) -> None:
    if num_inputs <= (sequence_length or context_length):
        return
    problem = f"the chat has {num_inputs + 1:,} tokens"  # The last token is only a target.
    if sequence_length:
        raise DataError(
            f"{problem}, but --sequence-length is {sequence_length:,}. Shorten it or leave it out"
        )
    raise DataError(
        f"{problem}, but the model's context has {context_length:,}. Shorten it or leave it out, "
        "or export the model with a longer context"
    )


def _describe_tokenization(
    column: SequenceColumn, chat_format: ChatFormat, packed_length: int
) -> list[str]:
    """Return messages that give the token counts, and say if chats had no template."""
    num_targets = column.target_counts.sum()
    if not column.has_answers:
        return [f"{column.origin} has {num_targets:,} tokens, in sequences of {packed_length:,}."]
    notes = [f"{column.origin} has {len(column.ids):,} tokens; {num_targets:,} are in answers."]
    if not chat_format.has_template:
        notes.append(
            f"{chat_format.origin} comes with no chat template, so each answer follows its prompt "
            "at once. An instruction-tuned model needs its own; give its folder or bundle."
        )
    return notes


def _tokenize_text(text: str, chat_format: ChatFormat) -> Array:
    """Return the ids of a plain text, without a start token and with a stop token at the end."""
    chunks = []
    start = 0
    while start < len(text):
        boundary = _CHUNK_BOUNDARY.search(text, start + _CHUNK_CHARACTERS)
        stop = boundary.start() if boundary else len(text)
        chunks.append(np.array(chat_format.encode(text[start:stop]), np.int32))
        start = stop
    ids = np.concatenate(chunks)
    num_start_ids = len(chat_format.start_ids)
    if ids[:num_start_ids].tolist() == chat_format.start_ids:
        ids = ids[num_start_ids:]
    if np.isin(ids[-1:], chat_format.stop_ids).any():
        return ids
    return np.append(ids, np.array(chat_format.end_ids, np.int32))


def _pack_sequences(ids: Array, start_ids: Sequence[int], length: int) -> Iterator[_TokenSequence]:
    """Cut a stream of tokens into sequences of `length` inputs. The last one may be shorter.

    Each begins with the start token, as every prompt does at inference time. What follows that
    token is arbitrary, so it is no target.
    """
    prefix = np.array(start_ids[: length - 1], np.int32)
    for block in blocks(max(0, len(ids) - 1), length - len(prefix)):
        tokens = np.concatenate([prefix, ids[block.start : block.stop + 1]])
        is_prefix = np.arange(len(tokens) - 1) < len(prefix)
        yield tokens[:-1], np.where(is_prefix, IGNORE_INDEX, tokens[1:])


def _read_id_sequences(
    inputs: Column, targets: Column | None, signature: LanguageSignature, ignore_label: int | None
) -> SequenceColumn:
    """Return the sequences in an array of token ids, each cut after its last target that counts.

    Without `targets`, each token's target is the next token. Negative targets and `ignore_label`
    do not count.
    """
    ids = _read_id_array(inputs, signature, 0, ignore_label)
    if targets is None:
        next_ids = ids[:, 1:]
        ids = ids[:, :-1]
    else:
        next_ids = _read_id_array(targets, signature, _MIN_TARGET_ID, ignore_label)
        if next_ids.shape != ids.shape:
            raise DataError(
                f"{targets.origin} must have the shape of the ids, {format_shape(ids.shape)}"
            )
    next_ids = np.where(
        (next_ids < 0) | (next_ids == ignore_label), IGNORE_INDEX, next_ids.astype(np.int64)
    )
    lengths = [len(np.trim_zeros(row != IGNORE_INDEX, "b")) for row in next_ids]
    # Hugging Face's labels are unshifted, so this mistake is easy to make.
    if targets and (next_ids == ids)[next_ids >= 0].all() and np.ptp(ids):
        raise DataError(
            f"{targets.origin} repeats the inputs, but each target must be the token that follows"
        )
    if not all(lengths):
        raise DataError(f"{inputs.locate(lengths.index(0))} has no next token that counts")
    if max(lengths) > signature.context_length:
        raise DataError(
            f"{inputs.origin} has {max(lengths):,} tokens a row, "
            f"but the model takes {signature.context_length:,}"
        )
    ids = ids.clip(0, signature.vocab_size - 1).astype(np.int32)  # `ignore_label` may be outside.
    sequences = ((ids[row, :length], next_ids[row, :length]) for row, length in enumerate(lengths))
    column = SequenceColumn(sequences, inputs.origin, inputs.locate)
    column.has_answers = targets is not None
    return column


def _read_id_array(
    column: Column, signature: LanguageSignature, min_id: int = 0, ignore_label: int | None = None
) -> Array:
    """Return a column's token ids. Each must be in the vocabulary, or else be `ignore_label`."""
    if not column.has_values or column.dtype.kind not in "iuf" or len(column.shape) != 2:
        raise DataError(
            f"{column.origin} is {column.dtype} {format_shape(column.shape)}, but token ids are "
            "one array of whole numbers [samples, length]"
        )
    max_id = signature.vocab_size - 1
    constraint = make_integer_constraint(min_id, max_id, "token ids", exempt=ignore_label)
    return column.validate(constraint).read_all()


def make_random_sequences(
    signature: LanguageSignature, count: int, seed: int, sequence_length: int | None
) -> SequenceColumn:
    """Return sequences of random tokens for a smoke run."""
    length = min(sequence_length or _SMOKE_SEQUENCE_LENGTH, signature.context_length)
    rng = np.random.default_rng([seed, Stream.SYNTHETIC_INPUTS])
    ids = rng.integers(0, signature.vocab_size, (count, length + 1))
    sequences = [(row[:-1], row[1:]) for row in ids]
    return SequenceColumn(sequences, "the synthetic samples", "synthetic sample {}".format)


def read_token_ids(dataset: Dataset, signature: LanguageSignature) -> Array:
    """Return the token ids that `predict` runs the model on, as [samples, length]."""
    if not dataset.inputs:
        raise DataError("a language model predicts from prompts or from token ids")
    ids = _read_id_array(dataset.inputs[0].column, signature)
    if ids.shape[1] > signature.context_length:
        raise DataError(
            f"a row has {ids.shape[1]:,} tokens, but the model takes {signature.context_length:,}"
        )
    return ids.astype(np.int32)
