"""LiteRT-LM bundles (.litertlm), which hold a language model, its tokenizer and its chat template.

A bundle has a 32-byte prefix (magic, version, end of the header), a flatbuffer header that lists
the sections, and then the sections, each aligned to 16 KB.
"""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import ModelError, import_extra
from .flatbuffer import Chunk, Table, TableSpec, parse, serialize

BUNDLE_SUFFIX = ".litertlm"

_MAGIC = b"LITERTLM"
_MAJOR_VERSION = 1
_HEADER_END_OFFSET = 24  # Where the prefix stores the offset at which the header ends.
_HEADER_START = 32
_SECTION_ALIGNMENT = 16 << 10
_MAX_TOKENIZER_BYTES = 256 << 20
_TOKENIZER_PREFIX_BYTES = 8  # The uncompressed size comes before the zlib stream.

# Kinds of sections.
_MODEL = 3
_SENTENCEPIECE = 4
_LLM_METADATA = 5
_TOKENIZER_JSON = 6
_EXTERNAL_WEIGHTS = 7

_MAIN_MODEL_TYPE = "tf_lite_prefill_decode"
# For each type of embedding model, the input of the main model that it computes.
_EMBEDDER_INPUTS = {
    "tf_lite_embedder": "embeddings",
    "tf_lite_per_layer_embedder": "per_layer_embeddings",
}

# Slots in the header's tables.
_HEADER_SYSTEM = 0
_HEADER_SECTIONS = 1
_SECTION_LIST = 0
_PROPERTIES = 0  # Key-value pairs, of a section or of the system.
_SECTION_START = 1
_SECTION_STOP = 2
_SECTION_KIND = 3
_PAIR_KEY = 0
_PAIR_VALUE = 2
_STRING_TEXT = 0

_STRING_TYPE_CODE = 9


def _get_value_spec(type_code: int) -> TableSpec:
    """Return the spec of a key-value pair's value, which is a string or a number."""
    if type_code == _STRING_TYPE_CODE:
        return TableSpec("StringValue", 1, {_STRING_TEXT: "u1"})
    return TableSpec("Number", 1)


_PAIR_SPEC = TableSpec("Pair", 3, {_PAIR_KEY: "u1", _PAIR_VALUE: _get_value_spec})
_SECTION_SPEC = TableSpec("Section", 4, {_PROPERTIES: [_PAIR_SPEC]}, max_count=1000)
_HEADER_SPEC = TableSpec(
    "Header",
    2,
    {
        _HEADER_SYSTEM: TableSpec("System", 1, {_PROPERTIES: [_PAIR_SPEC]}),
        _HEADER_SECTIONS: TableSpec("Sections", 1, {_SECTION_LIST: [_SECTION_SPEC]}),
    },
)


class Section(NamedTuple):
    """One part of a bundle, and the range of bytes that it occupies."""

    kind: int
    model_type: str
    start: int
    stop: int


SpecialToken = str | Sequence[int]  # A special token, as text or as token ids.


class ChatConfig(NamedTuple):
    """A language model's special tokens and prompt format. Any field may be empty."""

    start_token: SpecialToken = ()
    stop_tokens: Sequence[SpecialToken] = ()
    template: str = ""  # A Jinja chat template.
    role_affixes: dict[str, tuple[str, str]] | None = None  # Or a (prefix, suffix) for each role.


@dataclass(frozen=True, eq=False)
class Bundle:
    """A parsed bundle. `main` is the section of the model that is trained."""

    data: memoryview
    sections: Sequence[Section]
    main: Section

    def get_section_bytes(self, section: Section) -> memoryview:
        """Return the bytes of a section."""
        return self.data[section.start : section.stop]

    def _find_section(self, *kinds: int) -> Section | None:
        return next((section for section in self.sections if section.kind in kinds), None)

    def get_embedding_models(self) -> dict[str, memoryview]:
        """Return the embedding models, by the name of the main model's input that each computes."""
        return {
            _EMBEDDER_INPUTS[section.model_type]: self.get_section_bytes(section)
            for section in self.sections
            if section.kind == _MODEL and section.model_type in _EMBEDDER_INPUTS
        }

    def read_tokenizer(self) -> bytes | None:
        """Return the bundle's tokenizer.json or SentencePiece model, or None if it has neither."""
        section = self._find_section(_TOKENIZER_JSON, _SENTENCEPIECE)
        if not section:
            return None
        if section.kind == _SENTENCEPIECE:
            return bytes(self.get_section_bytes(section))
        compressed = self.get_section_bytes(section)[_TOKENIZER_PREFIX_BYTES:]
        decompressor = zlib.decompressobj()
        try:
            content = decompressor.decompress(compressed, _MAX_TOKENIZER_BYTES)
        except zlib.error as error:
            raise ModelError(f"its tokenizer is damaged ({error})") from None
        if not decompressor.eof:
            raise ModelError("its tokenizer is cut short, or beyond the limit of 256 MB")
        return content

    def read_chat_config(self) -> ChatConfig:
        """Return the special tokens and prompt format from the LlmMetadata protobuf, if any."""
        section = self._find_section(_LLM_METADATA)
        if not section:
            return ChatConfig()
        # `import_extra` imports an optional package, or says that a bundle needs the extra "text".
        proto = import_extra("litert_lm_builder.runtime.proto.llm_metadata_pb2", "text", "A bundle")
        try:
            metadata = proto.LlmMetadata.FromString(bytes(self.get_section_bytes(section)))
        except import_extra("google.protobuf.message", "text", "A bundle").DecodeError:
            raise ModelError(
                "its section with the chat template and stop tokens is damaged"
            ) from None
        affixes = {}
        for role in "user", "model", "system":
            role_template = getattr(metadata.prompt_templates, role)
            affixes[role] = (role_template.prefix, role_template.suffix)
        has_affixes = any(prefix or suffix for prefix, suffix in affixes.values())
        return ChatConfig(
            _read_token(metadata.start_token),
            [_read_token(token) for token in metadata.stop_tokens],
            metadata.jinja_prompt_template,
            affixes if has_affixes else None,
        )


def _read_token(message: Any) -> SpecialToken:
    """Return the text or the ids that a token's protobuf message holds."""
    return str(message.token_str) or list(message.token_ids.ids)


def is_bundle(data: bytes | memoryview) -> bool:
    return bytes(data[: len(_MAGIC)]) == _MAGIC


def _parse_header(data: memoryview) -> tuple[Table, list[Table]]:
    """Return the header's root table and the table of each section."""
    if len(data) < _HEADER_START:
        raise ModelError("its header lies outside the file")
    (end,) = struct.unpack_from("<Q", data, _HEADER_END_OFFSET)
    root = parse(data[_HEADER_START:end], _HEADER_SPEC)
    return root, root.table_or_empty(_HEADER_SECTIONS).tables(_SECTION_LIST)


def _read_section(table: Table) -> Section:
    properties = {
        pair.text(_PAIR_KEY): pair.table_or_empty(_PAIR_VALUE).text(_STRING_TEXT)
        for pair in table.tables(_PROPERTIES)
    }
    return Section(
        kind=table.get(_SECTION_KIND, "B"),
        model_type=properties.get("model_type", _MAIN_MODEL_TYPE).lower(),
        start=table.get(_SECTION_START, "Q"),
        stop=table.get(_SECTION_STOP, "Q"),
    )


def _check_section_bounds(sections: Sequence[Section], file_size: int) -> None:
    """Raise `ModelError` if sections overlap or reach beyond the end of the file."""
    previous_stop = _HEADER_START
    for section in sorted(sections, key=lambda section: section.start):
        location = f"a section lies at bytes {section.start:,} to {section.stop:,}"
        if section.start < previous_stop or section.stop < section.start:
            raise ModelError(f"{location}, which overlap another")
        if section.stop > file_size:
            raise ModelError(f"{location}, which are beyond its {file_size:,}")
        previous_stop = section.stop


def read_bundle(data: memoryview) -> Bundle:
    """Parse a bundle's header. Raise `ModelError` if the bundle is damaged or not supported."""
    try:
        _, tables = _parse_header(data)
        sections = [_read_section(table) for table in tables]
        _check_section_bounds(sections, len(data))
    except ModelError as error:
        raise ModelError(f"the bundle is damaged or cut short: {error}") from None
    (version,) = struct.unpack_from("<I", data, len(_MAGIC))
    if version != _MAJOR_VERSION:
        raise ModelError(f"the bundle has format {version}, and only {_MAJOR_VERSION} is supported")
    main_sections = [section for section in sections if section.model_type == _MAIN_MODEL_TYPE]
    if any(section.kind == _EXTERNAL_WEIGHTS for section in main_sections):
        raise ModelError(
            "the bundle keeps its weights apart from its model, which is not supported"
        )
    main = next((section for section in main_sections if section.kind == _MODEL), None)
    if not main:
        raise ModelError(f"the bundle has no model of the type {_MAIN_MODEL_TYPE}")
    return Bundle(data, sections, main)


def replace_bundle_model(bundle: Bundle, model: Sequence[Chunk]) -> list[Chunk]:
    """Return the bundle's bytes with `model` as its main model, moving later sections if needed."""
    data = bundle.data
    main = bundle.main
    new_stop = main.start + sum(map(len, model))
    if new_stop == main.stop:
        return [data[: main.start], *model, data[main.stop :]]

    later_starts = [section.start for section in bundle.sections if section.start >= main.stop]
    next_start = min(later_starts, default=len(data))
    padding = -new_stop % _SECTION_ALIGNMENT if next_start < len(data) else 0
    root, tables = _parse_header(data)
    for table, section in zip(tables, bundle.sections, strict=True):
        shift = new_stop + padding - next_start if section.start >= main.stop else 0
        table.set(_SECTION_START, "Q", section.start + shift)
        table.set(_SECTION_STOP, "Q", new_stop if section is main else section.stop + shift)

    header = b"".join(serialize(root, b""))
    prefix = bytes(data[:_HEADER_END_OFFSET]) + struct.pack("<Q", _HEADER_START + len(header))
    first_start = min(section.start for section in bundle.sections)
    if len(prefix) + len(header) > first_start:
        raise ModelError("the bundle's header has no room for the new size of its model")
    return [
        (prefix + header).ljust(first_start, b"\0"),
        data[first_start : main.start],
        *model,
        bytes(padding),
        data[next_start:],
    ]
