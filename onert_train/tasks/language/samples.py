"""From texts, chats or arrays of ids to the sequences that a language model learns from."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from ...data.columns import Column, whole
from ...data.corpus import Corpus, corpus_of
from ...data.dialect import Dialect
from ...data.given import Data, contents_of, expect, request_of
from ...data.sequences import UNCOUNTED, Sequences
from ...data.texts import TextColumn
from ...errors import DataError
from ...graph.ir import show
from ...kernels.arrays import Array, blocks
from .form import Form

_USUAL_LENGTH, _SMOKE_LENGTH = 256, 16
_ENCODED_AT_ONCE = 1 << 16  # Letters. Tokenizers take a hundred times their text in memory.
_LIBRARY_BYTES = 24 << 20  # What a tokenizer and Jinja leave behind.
_WORD_ENDS = re.compile(r"(?<=\w) (?=\w)|(?<=\S\n)(?=\w)")

Pairs = list[tuple[Array, Array]]


def corpus_in(data: Data) -> Corpus | None:
    contents = contents_of(data)
    first = contents.inputs[0].column if contents.inputs else None
    if not isinstance(first, TextColumn):
        return first if isinstance(first, Corpus) else None
    if not contents.targets:
        return corpus_of(first.texts, first.origin)
    answers = contents.targets[0].column
    if answers.shape != first.shape:
        raise DataError(
            f"{first.origin} has {len(first)} prompts and needs an answer for each, but "
            f"{answers.origin} has the shape {show(answers.shape)}"
        )
    pairs = zip(first.texts, answers.whole().tolist(), strict=True)
    return corpus_of(({"prompt": p, "completion": c} for p, c in pairs), first.origin)


def sequences_of(
    data: Data, form: Form, dialect: Callable[[], Dialect], wanted: int | None, ignored: int | None
) -> Sequences:
    """`wanted` is the length of plain text's sequences, and the most that a chat may have."""
    expect(data, "language")
    wanted = request_of(data).sequence_length or wanted
    if (wanted or 0) > form.context:
        raise DataError(
            f"--sequence-length is {wanted:,}, but the model takes {form.context:,} tokens"
        )
    if corpus := corpus_in(data):
        return _of_corpus(corpus, dialect(), form, wanted)
    contents = contents_of(data)
    if len(contents.inputs) != 1 or contents.targets[1:] or contents.fetch:
        raise DataError("a language model learns from texts, chats, or one array of token ids")
    targets = contents.targets[0].column if contents.targets else None
    return _of_arrays(contents.inputs[0].column, targets, form, ignored)


def _of_corpus(corpus: Corpus, dialect: Dialect, form: Form, wanted: int | None) -> Sequences:
    pairs, places, texts, most = Pairs(), list[str](), list[Array](), wanted or form.context
    owners = list[int]()
    for number, (place, item) in enumerate(corpus.items.items()):
        try:
            if isinstance(item, str):
                texts.append(_document(item, dialect))
                continue
            for ids, targets in dialect.sequences(item):
                if len(ids) > most:
                    limit = "--sequence-length is" if wanted else "the model's context has"
                    raise DataError(
                        f"the chat has {len(ids) + 1:,} tokens, but {limit} {most:,}. "
                        "Shorten it or leave it out"
                        + ", or export the model with a longer context"
                        * (not wanted)
                    )
                pairs.append((ids, targets))
                places.append(place)
                owners.append(number)
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
    length, chats = wanted or min(_USUAL_LENGTH, form.context), len(pairs)
    pairs += _packed(np.concatenate(texts), dialect.start, length) if texts else []
    if not pairs:
        raise DataError(f"{corpus.origin} is too short to learn from")
    places += [f"{corpus.origin}, sequence {n + 1}" for n in range(len(pairs) - chats)]
    sequences = Sequences(pairs, corpus.origin, places.__getitem__)
    sequences.owners = None if texts else np.array(owners)
    sequences.has_answers = bool(chats)
    sequences.resident_bytes += _LIBRARY_BYTES
    sequences.paths, counted = corpus.paths, f"{sequences.counts.sum():,}"
    sequences.notes = [
        f"{corpus.origin} has {len(sequences.ids):,} tokens; {counted} are in answers."
        if chats
        else f"{corpus.origin} has {counted} tokens, in sequences of {length:,}."
    ]
    if chats and not dialect.has_template:
        sequences.notes.append(
            f"{dialect.origin} comes with no chat template, so each answer follows its prompt at "
            "once. An instruction-tuned model needs its own; give its folder or bundle."
        )
    return sequences


def _document(text: str, dialect: Dialect) -> Array:
    """With a stop token and no start token. It is cut where no token reaches over."""
    parts, start = [], 0
    while start < len(text):
        cut = _WORD_ENDS.search(text, start + _ENCODED_AT_ONCE)
        stop = cut.start() if cut else len(text)
        parts.append(np.array(dialect.encode(text[start:stop]), np.int32))
        start = stop
    ids, lead, ending = np.concatenate(parts), len(dialect.start), np.array(dialect.end, np.int32)
    ids = ids[lead:] if ids[:lead].tolist() == dialect.start else ids
    return ids if np.isin(ids[-1:], dialect.stops).any() else np.append(ids, ending)


def _packed(ids: Array, start: Sequence[int], length: int) -> Pairs:
    """Each begins with the start token, as any text does that the model will see."""
    lead, pairs = np.array(start[: length - 1], np.int32), Pairs()
    for block in blocks(len(ids) - 1, length - len(lead)):
        own = np.concatenate([lead, ids[block.start : block.stop + 1]])
        pairs.append((own[:-1], np.where(np.arange(len(own) - 1) < len(lead), UNCOUNTED, own[1:])))
    return pairs


def _checked_ids(column: Column, form: Form, least: int = 0, exempt: int | None = None) -> Array:
    if not column.has_values or column.dtype.kind not in "iuf" or len(column.shape) != 2:
        raise DataError(
            f"{column.origin} is {column.dtype} {show(column.shape)}, but token ids are one array "
            "of whole numbers [samples, length]"
        )
    return column.checked(whole(least, form.vocabulary - 1, "token ids", exempt=exempt)).whole()


def _of_arrays(
    inputs: Column, targets: Column | None, form: Form, ignored: int | None
) -> Sequences:
    """Without targets, each token's is the next one. Negative ones do not count."""
    ids = _checked_ids(inputs, form, 0, ignored)
    if targets is None:
        ids, following = ids[:, :-1], ids[:, 1:]
    elif (following := _checked_ids(targets, form, -100, ignored)).shape != ids.shape:
        raise DataError(f"{targets.origin} must have the shape of the ids, {show(ids.shape)}")
    following = np.where(
        (following < 0) | (following == ignored), UNCOUNTED, following.astype(np.int64)
    )
    ends = [len(np.trim_zeros(row - UNCOUNTED, "b")) for row in following]
    if targets and (following == ids)[following >= 0].all() and np.ptp(ids):
        raise DataError(
            f"{targets.origin} repeats the inputs, but each target must be the token that follows"
        )
    if not all(ends):
        raise DataError(f"{inputs.locate(ends.index(0))} has no next token that counts")
    if max(ends) > form.context:
        raise DataError(
            f"{inputs.origin} has {max(ends):,} tokens a row, but the model takes {form.context:,}"
        )
    rows = zip(ids.clip(0, form.vocabulary - 1).astype(np.int32), following, ends, strict=True)
    sequences = Sequences([(x[:end], y[:end]) for x, y, end in rows], inputs.origin, inputs.locate)
    sequences.has_answers = targets is not None
    return sequences


def drawn_sequences(form: Form, count: int, seed: int, wanted: int | None) -> Sequences:
    length = min(wanted or _SMOKE_LENGTH, form.context)
    ids = np.random.default_rng([seed, 3]).integers(0, form.vocabulary, (count, length + 1))
    return Sequences(
        [(row[:-1], row[1:]) for row in ids], "the synthetic samples", "synthetic sample {}".format
    )


def token_ids(data: Data, form: Form) -> Array:
    columns = [column for _, column in contents_of(data).inputs]
    if corpus_in(data) or not columns:
        raise DataError("a language model predicts from token ids; for texts there is `generate`")
    ids = _checked_ids(columns[0], form)
    if ids.shape[1] > form.context:
        raise DataError(f"a row has {ids.shape[1]:,} tokens, but the model takes {form.context:,}")
    return ids.astype(np.int32)
