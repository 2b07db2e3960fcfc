"""Tokenizing texts for a model's inputs: token ids, attention mask, segment ids and positions."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from ...circle.dataset_metadata import Preprocessing, TokenizerFile
from ...compiler.bindings import Bindings
from ...data.columns import ArrayColumn, Column
from ...data.dataset import DataOptions
from ...data.ports import Port, squeeze_shape
from ...data.text.labelled_texts import TextColumn
from ...data.text.sequences import TokenRole
from ...data.text.tokenizer import (
    Tokenizer,
    load_metadata_tokenizer,
    parse_tokenizer,
    read_tokenizer_file,
)
from ...errors import DataError
from ...graph.ir import format_shape
from ...kernels.arrays import Array
from ...messages import Notifier
from ...runtime.programs import lower_model
from ...state import ModelState
from .lookup_tables import find_table_sizes

# The first pattern that matches an input's name gives its role, so "token_type_ids" is segments.
_ROLE_PATTERNS: dict[TokenRole, re.Pattern[str]] = {
    "mask": re.compile("mask"),
    "segments": re.compile("segment|type"),
    "positions": re.compile("pos"),
    "ids": re.compile("ids|token|word"),
}

# The length of a dynamic sequence axis is that of the longest text, within these limits. Without
# an attention mask the padding changes the result, so the length is then always the maximum.
MIN_DYNAMIC_LENGTH = 2
MAX_DYNAMIC_LENGTH = 256

MAX_SEGMENT_TYPES = 16  # An embedding table with more rows is taken for the vocabulary's.
MAX_UNUSED_VOCABULARY_SHARE = 0.1  # More unused embedding rows suggest the wrong tokenizer.
MAX_TRUNCATED_SHARE = 0.25  # Truncating more of the texts gives a warning.

_BYTES_PER_TEXT = 48  # Its line, its offset, its lengths, and its label as read.

MAX_UNKNOWN_SHARE = 0.8  # More unknown tokens show that the tokenizer is for other texts.


def assign_token_roles(
    state: ModelState, ports: Mapping[int, Port], get_table_sizes: Callable[[], Mapping[int, int]]
) -> dict[int, TokenRole]:
    """Return what each input of a text model takes, by tensor index.

    The inputs' names decide. If one has no familiar name, the sizes of the embedding tables that
    the inputs index decide instead; only then is `get_table_sizes` called.
    """
    if len(ports) == 1:
        return dict.fromkeys(ports, "ids")
    metadata_names = state.description.io_names
    roles: dict[int, TokenRole] = {}
    for index, port in ports.items():
        if role := _find_role_by_name(f"{metadata_names.get(index, '')} {port.name}"):
            roles[index] = role
    if len(roles) < len(ports):
        table_sizes = get_table_sizes()
        roles = {index: _guess_role_by_table_size(table_sizes.get(index, 0)) for index in ports}

    has_duplicates = len(set(roles.values())) < len(roles)
    if has_duplicates or "ids" not in roles.values():
        names = ", ".join(f"'{port.name}'" for port in ports.values())
        raise DataError(
            f"texts need inputs for ids and perhaps a mask and segments, but the model has {names}"
        )
    return roles


def _find_role_by_name(name: str) -> TokenRole | None:
    for role, pattern in _ROLE_PATTERNS.items():
        if pattern.search(name.casefold()):
            return role
    return None


def _guess_role_by_table_size(row_count: int) -> TokenRole:
    """Return the role of an input that indexes a table of this many rows. 0 means no table."""
    if row_count > MAX_SEGMENT_TYPES:
        return "ids"
    return "segments" if row_count else "mask"


class _MaskColumn(Column):
    """The attention masks of texts that have these numbers of tokens, made on request."""

    dtype = np.dtype(np.bool_)

    def __init__(self, token_counts: Array, length: int, origin: str) -> None:
        self.origin = origin
        self.shape = (len(token_counts), length)
        self._token_counts = token_counts

    def read(self, rows: Array) -> Array:
        mask: Array = np.arange(self.shape[1]) < self._token_counts[rows, None]
        return mask


class _TokenIdColumn(Column):
    """The token ids of a column of texts, stored end to end and padded when they are read.

    `lengths` has each text's number of tokens before it was cut to `max_tokens`.
    """

    dtype = np.dtype(np.int32)

    def __init__(
        self,
        texts: TextColumn,
        ids: Array,
        lengths: Array,
        max_tokens: int,
        input_length: int,
        tokenizer: Tokenizer,
    ) -> None:
        token_counts = np.minimum(lengths, max_tokens)
        self.origin = texts.origin
        self.shape = (len(texts), input_length)
        self.texts = texts.texts
        self.paths = texts.paths
        self.lines = texts.lines
        self.mask = _MaskColumn(token_counts, input_length, texts.origin)
        self.resident_bytes = texts.resident_bytes + ids.nbytes + _BYTES_PER_TEXT * len(texts)
        self.resident_bytes += tokenizer.resident_bytes
        self._ids = ids
        self._starts = np.cumsum(token_counts, dtype=np.int64) - token_counts
        self._lengths = lengths
        self._max_tokens = max_tokens
        self._pad_id = tokenizer.padding

    def read(self, rows: Array) -> Array:
        is_token = self.mask.read(rows)
        offsets = self._starts[rows, None] + np.arange(self.shape[1])
        padded = np.full(is_token.shape, self._pad_id, np.int32)
        padded[is_token] = self._ids[offsets[is_token]]
        return padded

    def inspect(self, notifier: Notifier) -> None:
        truncated = np.count_nonzero(self._lengths > self._max_tokens)
        if not truncated:
            return
        report = notifier.warn if truncated > MAX_TRUNCATED_SHARE * len(self) else notifier.info
        report(
            f"{truncated:,} of {len(self):,} texts in {self.origin} are cut to "
            f"{self._max_tokens} tokens; the longest has {self._lengths.max():,}."
        )


class TextEncoder:
    """Converts a column of texts to one column for each of a text model's inputs.

    An encoder is made for every model, also for images, so it examines the model only on first use.
    """

    def __init__(self, state: ModelState, ports: Mapping[int, Port], options: DataOptions) -> None:
        self._state = state
        self._ports = ports
        self._tokenizer_path = options.tokenizer
        self._given_length = options.sequence_length

    def describe_preprocessing(self) -> Preprocessing:
        """Return the user's tokenizer and length, for the trained model's file to store."""
        return Preprocessing(tokenizer=self._given_tokenizer, sequence_length=self._given_length)

    def encode(
        self, texts: TextColumn, bound_ports: Sequence[Port], notifier: Notifier, is_strict: bool
    ) -> dict[int, Column]:
        """Tokenize, truncate and pad texts, and return each input's column by tensor index.

        `bound_ports` are the inputs with their concrete shapes. For the first dataset there are
        none yet, and its longest text decides the length of a dynamic sequence axis.
        """
        port = self._ids_port
        if len(squeeze_shape(port.shape[1:] or port.shape)) > 1 or port.tensor.quantization:
            raise DataError(
                f"{texts.origin} holds texts, but '{port.name}' is {format_shape(port.shape)}"
            )
        tokenizer = self._load_tokenizer(texts.origin)
        self._check_vocabulary_size(tokenizer, notifier)

        input_length = self._find_input_length(bound_ports)
        max_tokens = self._requested_length or input_length or MAX_DYNAMIC_LENGTH
        if input_length is not None and max_tokens > input_length:
            raise DataError(
                f"--sequence-length is {max_tokens}, but '{port.name}' takes {input_length} tokens"
            )
        ids, lengths = tokenizer.encode_truncated(texts.texts, max_tokens)
        if problem := _describe_unknown_tokens(ids, len(texts), tokenizer, texts.origin):
            if is_strict:
                raise DataError(problem)
            notifier.warn(f"{problem}.")
        if input_length is None:
            max_tokens = max(MIN_DYNAMIC_LENGTH, min(max_tokens, int(lengths.max())))
            input_length = max_tokens
        id_column = _TokenIdColumn(texts, ids, lengths, max_tokens, input_length, tokenizer)

        def repeat(row: Array) -> Column:
            column = ArrayColumn(np.broadcast_to(row, id_column.shape), texts.origin)
            column.resident_bytes = row.nbytes
            return column

        columns = {
            "ids": id_column,
            "mask": id_column.mask,
            "segments": repeat(np.zeros(input_length, np.int8)),
            "positions": repeat(np.arange(input_length, dtype=np.int32)),
        }
        return {index: columns[role] for index, role in self._roles.items()}

    @cached_property
    def _given_tokenizer(self) -> TokenizerFile | None:
        return read_tokenizer_file(self._tokenizer_path) if self._tokenizer_path else None

    @property
    def _stored(self) -> Preprocessing:
        """What an earlier run recorded for the input that takes the token ids."""
        return self._state.input_preprocessing(self._ids_port.index)

    @property
    def _requested_length(self) -> int | None:
        return self._given_length or self._stored.sequence_length

    @cached_property
    def _table_sizes(self) -> dict[int, int]:
        """The number of rows of the embedding table that each input indexes."""
        graph = self._state.graph
        shapes = {index: port.shape for index, port in self._ports.items()}
        program = lower_model(self._state.name, graph, graph.outputs, Bindings(input_shapes=shapes))
        return find_table_sizes(program)

    @cached_property
    def _roles(self) -> dict[int, TokenRole]:
        return assign_token_roles(self._state, self._ports, lambda: self._table_sizes)

    @property
    def _ids_port(self) -> Port:
        """The input that takes the token ids."""
        return next(self._ports[index] for index, role in self._roles.items() if role == "ids")

    def _find_input_length(self, bound_ports: Sequence[Port]) -> int | None:
        """Return how many tokens the model takes, or None if the texts are to decide that."""
        port = self._ids_port
        if not port.tensor.dynamic_axes:
            return max(port.shape[1:] or port.shape)
        for bound_port in bound_ports:
            if bound_port.index == port.index:
                return math.prod(bound_port.sample_shape)
        if "mask" in self._roles.values():
            return self._requested_length
        return self._requested_length or MAX_DYNAMIC_LENGTH

    def _load_tokenizer(self, origin: str) -> Tokenizer:
        """Return the tokenizer from `--tokenizer`, or else the one in the model's file."""
        if file := self._given_tokenizer or self._stored.tokenizer:
            return parse_tokenizer(file.content, str(self._tokenizer_path or file.name))
        if vocabulary := self._state.description.vocabulary:
            return load_metadata_tokenizer(vocabulary)
        raise DataError(f"{origin} holds texts, and the model has no vocabulary; give --tokenizer")

    def _check_vocabulary_size(self, tokenizer: Tokenizer, notifier: Notifier) -> None:
        """Refuse a user's tokenizer that exceeds the embedding table, and warn of a small one."""
        if not self._tokenizer_path:
            return
        row_count = self._table_sizes.get(self._ids_port.index)
        if not row_count:
            return
        mismatch = (
            f"{self._tokenizer_path} has {tokenizer.size:,} tokens, but the model knows "
            f"{row_count:,}"
        )
        if tokenizer.size > row_count:
            raise DataError(f"{mismatch}; give the tokenizer that it was trained with")
        if tokenizer.size < (1 - MAX_UNUSED_VOCABULARY_SHARE) * row_count:
            notifier.warn(f"{mismatch}. Check that it was trained with this tokenizer.")


def _describe_unknown_tokens(
    ids: Array, text_count: int, tokenizer: Tokenizer, origin: str
) -> str | None:
    """Return a message if the tokenizer knows hardly any of the texts' words."""
    if tokenizer.unknown is None:
        return None
    special_count = len(tokenizer.encode([""])[0])  # Such as [CLS] and [SEP].
    unknown_count = np.count_nonzero(ids == tokenizer.unknown)
    token_count = len(ids) - special_count * text_count
    if token_count and unknown_count <= MAX_UNKNOWN_SHARE * token_count:
        return None
    share = unknown_count / token_count if token_count else 1
    return (
        f"{share:.0%} of the words in {origin} are unknown to the tokenizer. Check that the model "
        "is for this language and letter case, and that --text-column names the texts"
    )
